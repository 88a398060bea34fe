"""Windows of face frames and of audio, several from each decode."""

import itertools
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .. import media
from ..errors import BadFile
from ..media.spectral import SYNC_HOP, sync_mel
from ..schemas.syncnet import MELS_PER_SECOND, MIN_NEGATIVE_GAP, SyncDataConfig
from .base import FileDataset, Item, list_split

VAL_WINDOWS = 64  # of one clip, at most
MEL_MARGIN = 3  # mel frames; covers half an FFT and the pre-emphasis


def mel_windows(path: Path | str, starts: np.ndarray, cfg: SyncDataConfig) -> Tensor:
    """The audio of the windows that start at these frames: [windows, 1, 80, mel_length]."""
    positions = MELS_PER_SECOND * starts // cfg.video_fps
    first = int(positions.min()) - MEL_MARGIN
    end = int(positions.max()) + cfg.mel_length
    length = (end + MEL_MARGIN - first) * SYNC_HOP
    wave = media.read_soundtrack(path, cfg.audio_sample_rate, first * SYNC_HOP, length)
    mel = sync_mel(torch.from_numpy(wave))
    return torch.stack([mel[None, :, at : at + cfg.mel_length] for at in positions - first])


def visible_part(frame: np.ndarray, cfg: SyncDataConfig) -> np.ndarray:
    # Latents are cut after encoding, so the VAE sees the whole face.
    return frame[len(frame) // 2 :] if cfg.lower_half and not cfg.latent_space else frame


def spaced_choice(rng: np.random.Generator, positions: int, count: int) -> np.ndarray:
    """`count` of range(positions), in order and MIN_NEGATIVE_GAP or more apart, uniformly."""
    slack = (MIN_NEGATIVE_GAP - 1) * np.arange(count)
    return np.sort(rng.choice(positions - slack[-1], count, replace=False)) + slack


class _Clips(FileDataset):
    """An item is
    frames   uint8 [frames, height, width, 3], each needed frame once
    windows  [windows, num_frames], indices into `frames`
    mels     [windows, 1, 80, mel_length]
    """

    def __init__(self, cfg: SyncDataConfig, split: str, min_length: int = 1) -> None:
        self.cfg = cfg
        super().__init__(list_split(cfg, split, media.VIDEO_SUFFIXES), min_length)

    def count_starts(self, path: str, windows: int) -> int:
        frames = media.count_frames(path, self.cfg.video_fps)
        needed = self.cfg.num_frames + MIN_NEGATIVE_GAP * (windows - 1)
        if frames < needed:
            reason = f"has {frames} frames, and {windows} windows need {needed}"
            raise BadFile(path, f"{reason} (data.windows_per_clip, data.num_frames)")
        return frames - self.cfg.num_frames + 1

    def read(self, path: str, starts: np.ndarray, audio_starts: np.ndarray, room: int) -> Item:
        cfg = self.cfg
        first = int(starts[0])
        mels = mel_windows(path, audio_starts, cfg)
        needed, windows = np.unique(
            starts[:, None] + np.arange(cfg.num_frames), return_inverse=True
        )
        reader = media.read_frames(path, cfg.video_fps, first, (cfg.resolution, cfg.resolution))
        decoded = list(itertools.islice(reader, int(needed[-1]) - first + 1))
        if len(decoded) <= needed[-1] - first:
            raise BadFile(path, "ends before its header says; it may be cut short")
        frames = np.zeros((room, *visible_part(decoded[0], cfg).shape), np.uint8)
        for slot, index in enumerate(needed):
            frames[slot] = visible_part(decoded[index - first], cfg)
        windows = windows.reshape(len(starts), -1)
        return {"frames": torch.from_numpy(frames), "windows": torch.tensor(windows), "mels": mels}


class TrainWindows(_Clips):
    """Random windows of one stretch of a clip.

    With `mismatch`, for the original loss, half the windows get the audio of another moment;
    `in_sync` [windows] says which did not.
    """

    def __init__(self, cfg: SyncDataConfig, mismatch: bool, min_length: int) -> None:
        self.mismatch = mismatch
        super().__init__(cfg, "train", min_length)

    def load(self, index: int, rng: np.random.Generator) -> Item:
        cfg = self.cfg
        path = self.path(index)
        count = self.cfg.windows_per_clip
        positions = self.count_starts(path, max(count, 3 if self.mismatch else 2))
        span = min(cfg.span_frames, positions)
        first = rng.integers(positions - span + 1)
        starts = spaced_choice(rng, span, count)
        in_sync = rng.random(count) < (0.5 if self.mismatch else 1)
        audio_starts = starts.copy()
        for n in np.flatnonzero(~in_sync):
            far_enough = np.abs(np.arange(span) - starts[n]) >= MIN_NEGATIVE_GAP
            audio_starts[n] = rng.choice(np.flatnonzero(far_enough))
        room = min(count * cfg.num_frames, cfg.span_frames + cfg.num_frames - 1)
        item = self.read(path, first + starts, first + audio_starts, room)
        return item | {"in_sync": torch.from_numpy(in_sync)}


class ValWindows(_Clips):
    """Every window of one stretch of a clip, a frame apart."""

    def __init__(self, cfg: SyncDataConfig) -> None:
        super().__init__(cfg, "val")

    def load(self, index: int, rng: np.random.Generator) -> Item:
        positions = self.count_starts(self.path(index), 2)
        count = min(VAL_WINDOWS, positions)
        starts = rng.integers(positions - count + 1) + np.arange(count)
        return self.read(self.path(index), starts, starts, count + self.cfg.num_frames - 1)
