"""Segments of audio files."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import media
from ..schemas.codec import CodecConfig
from .base import FileDataset, Item
from .splits import list_split

VECTORS_PER_CODE = 8  # for k-means


def random_segment(
    path: str, rate: int, channels: int, length: int, rng: np.random.Generator
) -> Tensor:
    """[channels, length], or all of a shorter file. Only that part is decoded."""
    spare = int(media.audio_info(path).seconds * rate) - length
    start = int(rng.integers(max(spare, 0) + 1))
    return torch.from_numpy(media.read_audio(path, rate, channels, start, length, exact=False))


class TrainSegments(FileDataset):
    """wave [channels, samples], filled up with silence."""

    def __init__(self, cfg: CodecConfig, min_length: int) -> None:
        self.cfg = cfg
        super().__init__(list_split(cfg.data, "train", media.AUDIO_SUFFIXES), min_length)

    def load(self, index: int, rng: np.random.Generator) -> Item:
        model = self.cfg.model
        length = self.cfg.segment_samples
        wave = random_segment(self.path(index), model.sample_rate, model.channels, length, rng)
        return {"wave": F.pad(wave, (0, length - wave.shape[1]))}

    def kmeans_segments(self) -> list[Tensor]:
        """Enough waves to start the codebooks from. A collective."""
        frames = math.ceil(self.cfg.segment_samples / self.cfg.model.hop)
        count = math.ceil(VECTORS_PER_CODE * self.cfg.model.codebook_size / frames)
        return [item["wave"] for item in self.fixed_items(count)]


class ValAudio(FileDataset):
    """wave [channels, samples]: each file from its start, up to data.val_seconds."""

    def __init__(self, cfg: CodecConfig) -> None:
        self.cfg = cfg
        super().__init__(list_split(cfg.data, "val", media.AUDIO_SUFFIXES))

    def load(self, index: int, rng: np.random.Generator) -> Item:
        rate = self.cfg.model.sample_rate
        channels = self.cfg.model.channels
        length = max(round(self.cfg.data.val_seconds * rate), 1)
        return {
            "wave": torch.from_numpy(media.read_audio(self.path(index), rate, channels, 0, length))
        }
