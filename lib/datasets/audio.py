"""Segments of sound files."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lib import media
from lib.datasets.base import FileDataset, Item, list_split
from lib.schemas.codec import CodecConfig


def random_segment(
    path: str, rate: int, channels: int, length: int, rng: np.random.Generator
) -> Tensor:
    """[channels, length], or all of a shorter file. Only that part is decoded."""
    spare = int(media.sound_info(path).seconds * rate) - length
    start = int(rng.integers(max(spare, 0) + 1))
    return torch.from_numpy(media.read_sound(path, rate, channels, start, length))


class TrainSegments(FileDataset):
    """wave [channels, samples], filled up with silence; and the number of codebooks it gets."""

    def __init__(self, cfg: CodecConfig, min_length: int) -> None:
        self.cfg = cfg
        super().__init__(list_split(cfg.data, "train", media.AUDIO_SUFFIXES), min_length)

    def load(self, index: int, rng: np.random.Generator) -> Item:
        model, length = self.cfg.model, self.cfg.segment_samples
        wave = random_segment(self.path(index), model.sample_rate, model.channels, length, rng)
        fewest = 1 if rng.random() < self.cfg.quantizer.dropout else model.codebooks
        codebooks = torch.tensor(rng.integers(fewest, model.codebooks + 1))
        return {"wave": F.pad(wave, (0, length - wave.shape[1])), "codebooks": codebooks}


class ValSounds(FileDataset):
    """wave [channels, samples]: each file from its start, up to data.val_seconds."""

    def __init__(self, cfg: CodecConfig) -> None:
        self.cfg = cfg
        super().__init__(list_split(cfg.data, "val", media.AUDIO_SUFFIXES))

    def load(self, index: int, rng: np.random.Generator) -> Item:
        rate, channels = self.cfg.model.sample_rate, self.cfg.model.channels
        length = max(round(self.cfg.data.val_seconds * rate), 1)
        return {
            "wave": torch.from_numpy(media.read_sound(self.path(index), rate, channels, 0, length))
        }
