"""Latents and caption embeddings on disk.

An entry's name is a hash of all that it depends on, so a changed file, setting or encoder finds
no entry and a stale one is never read.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from ..errors import BadFile
from ..files import atomic_file
from ..media.streaming import in_blocks
from ..models.dit.encoders import Encoders
from ..schemas.dit import DiTConfig

VERSION = 1
ITEMS_BETWEEN_MEETINGS = 32  # so that no rank waits long enough to time out


class LatentCache:
    def __init__(self, cfg: DiTConfig, encoders: Encoders) -> None:
        self.folder = Path(cfg.encoders.cache_dir or Path(cfg.data.train_output_dir, "cache"))
        self.encoders = encoders
        data = cfg.data
        self.flips = (False, True) if data.flip else (False,)
        self.settings = data.frame_interval, data.height, data.width, data.max_frames, data.flip

    def _entry(self, *parts: Any) -> Path:
        name = hashlib.sha256(repr((VERSION, parts)).encode()).hexdigest()[:32]
        return self.folder / name[:2] / f"{name}.safetensors"

    def _video_entry(self, path: str) -> Path:
        try:
            stat = os.stat(path)
        except OSError as error:
            raise BadFile(path, f"cannot be read ({error.strerror})") from None
        file = os.path.realpath(path), stat.st_size, stat.st_mtime_ns
        return self._entry(file, self.settings, self.encoders.vae_identity)

    def _text_entry(self, caption: str) -> Path:
        return self._entry(caption, self.encoders.text_identity)

    @staticmethod
    def _write(entry: Path, tensors: dict[str, Tensor]) -> None:
        with atomic_file(entry) as temporary:
            temporary.write_bytes(safetensors.torch.save(tensors))

    def _add_video(self, path: str, read_frames: Callable[[str], Iterator[np.ndarray]]) -> None:
        entry = self._video_entry(path)
        if entry.exists():
            return
        pieces = (torch.from_numpy(frame.copy())[..., None] for frame in read_frames(path))
        parts = []
        for block in in_blocks(pieces, self.encoders.frames_at_once):
            frames = block.movedim(-1, 0)
            sides = torch.stack([frames.flip(2) if flip else frames for flip in self.flips], 1)
            parts.append(self.encoders.encode(sides).cpu())
        if not parts:
            raise BadFile(path, "holds no frame")
        self._write(entry, {"moments": torch.cat(parts).contiguous()})  # [frames, flips, 2C, h, w]

    def _add_text(self, caption: str) -> None:
        if not (entry := self._text_entry(caption)).exists():
            tokens, mask = self.encoders.tokenize(caption)
            self._write(
                entry, {"text": self.encoders.embed(tokens[None], mask[None])[0].cpu()[mask]}
            )

    def build(
        self, rows: Sequence[tuple[str, str]], read_frames: Callable[[str], Iterator[np.ndarray]]
    ) -> None:
        """Adds what is missing, with the rows shared among the ranks. A collective."""
        rank = dist.get_rank()
        world_size = dist.get_world_size()
        turns = tqdm(range(0, len(rows), world_size), "Caching", disable=rank > 0, delay=2)
        for turn, first in enumerate(turns):
            for path, caption in rows[first + rank : first + rank + 1]:
                self._add_text(caption)
                try:
                    self._add_video(path, read_frames)
                except BadFile as error:
                    print(f"Not caching {error}", file=sys.stderr, flush=True)
            if turn % ITEMS_BETWEEN_MEETINGS == 0:
                dist.all_reduce(torch.zeros(()))
        self.encoders.unload()
        dist.all_reduce(torch.zeros(()))

    def moments(self, path: str) -> Any:
        """[frames, flips, 2C, h, w], to be sliced: only the slice is read."""
        entry = self._video_entry(path)
        if not entry.exists():
            raise BadFile(path, "is not in the cache: it is unreadable, or has changed in this run")
        return safetensors.safe_open(entry, "pt").get_slice("moments")

    def text(self, caption: str) -> Tensor:
        """[tokens, channels], without padding."""
        return safetensors.torch.load_file(self._text_entry(caption))["text"]
