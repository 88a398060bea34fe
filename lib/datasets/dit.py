"""Captioned clips, as pixels and tokens or as cached latents and embeddings."""

import itertools
import os
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F

from .. import media
from ..errors import BadFile
from ..models.dit.encoders import Encoders
from ..schemas.dit import DiTConfig
from .base import FileDataset, Item, evenly_spaced
from .captions import read_captions
from .latent_cache import LatentCache


def _is_still(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in media.IMAGE_SUFFIXES


class CaptionedClips(FileDataset):
    """An item is
    frames, tokens          uint8 [T, H, W, 3] and [tokens]; or, once `cache` is set,
    moments, text           [T, 2C, h, w] and [tokens, channels]
    mask                    bool [tokens]
    noise, posterior_noise  [C, T, h, w]
    quantile, dropped       where its timestep falls, in (0, 1), and whether its caption is dropped

    Its draws come from its seed, so the ranks that share a clip agree on them. Each of those
    ranks gives its `part`, (number, count), and gets only those frames.
    """

    def __init__(
        self,
        cfg: DiTConfig,
        split: str,
        encoders: Encoders,
        min_length: int = 1,
        part: tuple[int, int] = (0, 1),
    ) -> None:
        self.cfg = cfg
        self.encoders = encoders
        self.flip = cfg.data.flip and split == "train"
        self.cache: LatentCache | None = None
        self.length = cfg.data.num_frames // part[1]
        self.offset = part[0] * self.length
        rows = [
            r for path in cfg.data.sources(split)[1] for r in read_captions(path, cfg.data.root)
        ]
        self.captions = [caption for _, caption in rows]
        super().__init__([path for path, _ in rows], min_length)

    def rows(self, indices: list[int] | range) -> list[tuple[str, str]]:
        return [(self.path(index), self.captions[index]) for index in indices]

    def _count(self, path: str) -> int:
        """How many frames the file gives at data.frame_interval."""
        if _is_still(path):
            return 1
        data = self.cfg.data
        count = media.count_frames(path, media.frame_rate(path)) // data.frame_interval
        return min(count, data.max_frames or count)

    def frames(self, path: str, start: int = 0) -> Iterator[np.ndarray]:
        data = self.cfg.data
        if _is_still(path):
            return iter([media.read_image(path, (data.height, data.width))])
        fps = media.frame_rate(path) / data.frame_interval
        frames = media.read_frames(path, fps, start, (data.height, data.width), crop=True)
        return itertools.islice(frames, self._count(path) - start)

    def load(self, index: int, rng: np.random.Generator) -> Item:
        path = self.path(index)
        caption = self.captions[index]
        wanted = self.cfg.data.num_frames
        cached = self.cache.moments(path) if self.cache else None
        count = cached.get_shape()[0] if cached else self._count(path)
        if count < wanted and not _is_still(path):
            raise BadFile(
                path, f"gives {count} frames at data.frame_interval, and {wanted} are needed"
            )
        start = int(rng.integers(max(count - wanted, 0) + 1))
        flipped = self.flip and rng.random() < 0.5
        length = min(count, wanted)
        tokens, mask = self.encoders.tokenize(caption)
        own = slice(self.offset, self.offset + self.length)

        if self.cache and cached:
            moments = cached[start : start + length][:, int(flipped)].expand(wanted, -1, -1, -1)
            text = self.cache.text(caption)
            item = {"moments": moments[own], "text": F.pad(text, (0, 0, 0, len(mask) - len(text)))}
        else:
            # All the clip's frames, so that ranks that share it also agree on a bad file.
            decoded = list(itertools.islice(self.frames(path, start), length))
            if len(decoded) < length:
                raise BadFile(path, "ends before its header says; it may be cut short")
            frames = torch.from_numpy(np.stack(decoded)).expand(wanted, -1, -1, -1)[own]
            item = {"frames": frames.flip(2) if flipped else frames, "tokens": tokens}
        noise = torch.from_numpy(rng.standard_normal((2, *self.encoders.sizes.latent), np.float32))
        item = {name: tensor.contiguous() for name, tensor in item.items()}  # to be pinned
        return item | {
            "mask": mask,
            "noise": noise[0, :, own],
            "posterior_noise": noise[1, :, own],
            "quantile": torch.tensor(rng.uniform(1e-6, 1 - 1e-6)),
            "dropped": torch.tensor(rng.random() < self.cfg.diffusion.caption_dropout),
        }


def use_cache(cfg: DiTConfig, train_set: CaptionedClips, val_set: CaptionedClips) -> None:
    """Brings the cache up to date, and has both sets read from it. A collective."""
    cache = LatentCache(cfg, train_set.encoders)
    rows = train_set.rows(range(len(train_set.paths)))
    rows += val_set.rows(evenly_spaced(len(val_set.paths), cfg.data.num_val_samples))
    cache.build(rows, train_set.frames)
    train_set.cache = val_set.cache = cache
