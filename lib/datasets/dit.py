"""Captioned clips, as pixels and captions or as cached latents and embeddings."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import media
from ..errors import BadFile
from ..schemas.dit import DiTConfig
from .base import FileDataset, Item, shown_items, validation_files
from .captions import read_captions
from .latent_cache import LatentCache, TextCache
from .splits import not_in_validation


def _rows(cfg: DiTConfig, split: str) -> list[tuple[str, str]]:
    _, tables = cfg.data.sources(split)
    return [row for table in tables for row in read_captions(table, cfg.data.root)]


class CaptionedClips(FileDataset):
    """An item is
    frames, caption      uint8 [T, H, W, 3] and a string; or, once the cache is in use,
    moments, text, mask  [T, 2C, h, w], [tokens, channels] and bool [tokens]

    Ranks that share a clip each take their `own_frames` of it.
    """

    def __init__(
        self, cfg: DiTConfig, split: str, min_length: int = 1, own_frames: slice = slice(None)
    ) -> None:
        self.cfg = cfg
        self.flip = cfg.data.flip and split == "train"
        self.own_frames = own_frames
        self.caches: tuple[LatentCache, TextCache] | None = None
        self.entries = np.array([], "S")  # each file's name in the cache
        rows = _rows(cfg, split)
        if split == "train":
            val_paths = [path for path, _ in _rows(cfg, "val")]
            rows = [rows[n] for n in not_in_validation([path for path, _ in rows], val_paths)]
        self.captions = [caption for _, caption in rows]
        super().__init__([path for path, _ in rows], min_length)

    def _count(self, path: str) -> int:
        """How many frames the file gives at data.frame_interval."""
        if media.is_still(path):
            return 1
        data = self.cfg.data
        count = media.count_frames(path, media.frame_rate(path)) // data.frame_interval
        return min(count, data.max_frames or count)

    def frames(self, path: str, start: int = 0) -> Iterator[np.ndarray]:
        data = self.cfg.data
        if media.is_still(path):
            return iter([media.read_image(path, (data.height, data.width))])
        fps = media.frame_rate(path) / data.frame_interval
        frames = media.read_frames(path, fps, start, (data.height, data.width), crop=True)
        return itertools.islice(frames, self._count(path) - start)

    def text(self, caption: str) -> Item:
        """An item's share of a caption."""
        if not self.caches:
            return {"caption": caption}
        text = self.caches[1].read(caption)
        tokens = self.cfg.encoders.max_tokens
        padded = F.pad(text, (0, 0, 0, tokens - len(text)))
        return {"text": padded, "mask": torch.arange(tokens) < len(text)}

    def load(self, index: int, rng: np.random.Generator) -> Item:
        path = self.path(index)
        needed = self.cfg.data.num_frames
        entry = self.entries[index].decode() if self.caches else ""
        count = self.caches[0].count(path, entry) if self.caches else self._count(path)
        if count < needed and not (count == 1 and media.is_still(path)):
            reason = f"gives {count} frames at data.frame_interval, and {needed} are needed"
            raise BadFile(path, reason)
        start = int(rng.integers(max(count - needed, 0) + 1))
        length = min(count, needed)
        flipped = self.flip and rng.random() < 0.5

        def own(frames: Tensor) -> Tensor:
            return frames.expand(needed, -1, -1, -1)[self.own_frames].contiguous()

        if self.caches:
            moments = self.caches[0].read(path, entry, start, start + length)[:, int(flipped)]
            return {"moments": own(moments)} | self.text(self.captions[index])
        # All the clip's frames, so that ranks that share it also agree on a bad file.
        decoded = list(itertools.islice(self.frames(path, start), length))
        if len(decoded) < length:
            raise BadFile(path, "ends before its header says; it may be cut short")
        frames = torch.from_numpy(np.stack(decoded))
        frames = frames.flip(2) if flipped else frames
        return {"frames": own(frames)} | self.text(self.captions[index])

    def prompts(self) -> list[str]:
        """Of validation's sample videos."""
        shown = shown_items(self, self.cfg.data)
        return self.cfg.sample.prompts or [self.captions[index] for index in shown]


def use_cache(
    cfg: DiTConfig, train_set: CaptionedClips, val_set: CaptionedClips, encoders: Any
) -> None:
    """Brings the cache up to date, and has both sets read from it. A collective."""
    data = cfg.data
    folder = Path(cfg.encoders.cache_dir or Path(data.train_output_dir, "cache"))
    settings = data.frame_interval, data.height, data.width, data.max_frames, data.flip
    latents = LatentCache(folder, (settings, encoders.vae_identity), encoders.frames_at_once)
    texts = TextCache(folder, encoders.text_identity)

    def encode(frames: Tensor) -> Tensor:
        sides = [frames, frames.flip(2)] if data.flip else [frames]
        return encoders.encode(torch.stack(sides, 1))  # [frames, sides, 2C, h, w]

    def embed(captions: list[str]) -> list[Tensor]:
        text, mask = encoders.embed(captions)
        return [tokens[kept] for tokens, kept in zip(text.cpu(), mask.cpu(), strict=True)]

    val_files = validation_files(val_set, data)
    val_captions = [val_set.captions[index] for index in val_files]
    texts.build([*train_set.captions, *val_captions], embed)
    texts.build(val_set.prompts(), embed)
    encoders.unload()
    for dataset, files in ((train_set, range(len(train_set.paths))), (val_set, val_files)):
        paths = [dataset.path(index) for index in files]
        dataset.entries = np.zeros(len(dataset.paths), "S32")
        dataset.entries[files] = latents.build(paths, dataset.frames, encode, data.num_workers)
        dataset.caches = latents, texts
    encoders.unload()
