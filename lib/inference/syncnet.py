"""A trained lip-sync scorer: a video's offset, and a loss for training other models."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import media
from ..datasets.syncnet import mel_windows, visible_part
from ..errors import BadFile, require
from ..faces.alignment import CROP_SIZE, face_clips
from ..faces.download import LANDMARKER, model_path
from ..faces.tracking import FPS
from ..media.spectral import sync_mel
from ..models.saved import SavedModel
from ..models.syncnet.formats import load_syncnet
from ..models.syncnet.losses import MAX_OFFSET, cosine_bce
from ..schemas.syncnet import MELS_PER_SECOND, SyncNetConfig

WINDOWS_AT_ONCE = 64
MIN_WINDOWS = 8
OFFSETS = np.arange(-MAX_OFFSET, MAX_OFFSET + 1)


class Scorer:
    def __init__(
        self, saved: SavedModel, device: torch.device, models: Path | str | None = None
    ) -> None:
        """`models` is a folder with MediaPipe's model file, which is otherwise downloaded."""
        self.saved = saved
        self.cfg = saved.cfg(SyncNetConfig, "syncnet")
        self.device = device
        self.models = Path(models) if models else None
        self.model, self.stack_frames = load_syncnet(saved, device)
        self.offsets = OFFSETS * FPS / self.cfg.data.video_fps  # prepare_faces shifts by these

    def loss(self, frames: Tensor, wave: Tensor) -> Tensor:
        """Minus the mean log cosine of all windows, differentiable in the frames.

        `frames` are aligned faces [B, T, 3, H, W] in 0 to 1, and `wave` is 16 kHz [B, samples].
        """
        data = self.cfg.data
        require(
            frames.dim() == 5 and frames.shape[1] >= data.num_frames and frames.shape[2] == 3,
            f"frames must be [B, {data.num_frames} or more, 3, H, W], not {list(frames.shape)}",
        )
        require(frames.is_floating_point(), f"frames must be floats in 0 to 1, not {frames.dtype}")
        batch_size, length = frames.shape[:2]
        per_frame = data.audio_sample_rate // data.video_fps
        require(
            wave.dim() == 2
            and len(wave) == batch_size
            and wave.shape[1] > (length - 3) * per_frame,
            f"wave must be [{batch_size}, {length * per_frame}] at 16 kHz, not {list(wave.shape)}",
        )
        images = frames.to(self.device).float().flatten(0, 1)
        images = F.interpolate(images, data.resolution, mode="area")
        pixels = 255 * images.permute(0, 2, 3, 1).unflatten(0, (batch_size, length))
        windows = torch.arange(length, device=self.device).unfold(0, data.num_frames, 1)
        batch = {"frames": visible_part(pixels, data), "windows": windows[None]}

        mel = sync_mel(F.pad(wave.to(self.device).float(), (0, 4 * per_frame)))
        starts = MELS_PER_SECOND * windows[:, :1] // data.video_fps
        mels = mel[..., starts + torch.arange(data.mel_length, device=self.device)]
        mels = mels.transpose(1, 2).flatten(0, 1)[:, None]  # [B x windows, 1, 80, mel_length]
        visual, audio = self.model(self.stack_frames(batch), mels)
        return cosine_bce(visual, audio, torch.ones_like(visual[:, 0], dtype=torch.bool))

    def score(self, video: Path | str, cropped: bool = False) -> dict[str, Any]:
        """The line that tools.score_sync prints. `cropped`: the video is an aligned face."""
        return {"path": str(video)} | self.summarise(self.curve(Path(video), cropped))

    def summarise(self, curve: np.ndarray) -> dict[str, Any]:
        return {
            "offset_frames": round(self.offsets[np.nanargmax(curve)]),
            "confidence": round(float(np.nanmax(curve) - np.nanmedian(curve)), 4),
        }

    def _tracks(self, path: Path, cropped: bool) -> Iterator[tuple[int, Iterable[np.ndarray]]]:
        """Each face track's first frame number and its crops, made as training's were."""
        fps = self.cfg.data.video_fps
        size = (self.cfg.data.resolution,) * 2
        if cropped:
            yield 0, media.read_frames(path, fps, size=size)
            return
        landmarker = model_path(LANDMARKER, self.models)
        frames = media.read_frames(path, fps)
        for clip in face_clips(frames, fps, landmarker, max(CROP_SIZE, *size)):
            yield clip.start, (media.resize(crop, size) for crop in clip.crops)

    @torch.no_grad()
    def _embed(self, path: Path, start: int, crops: Iterable[np.ndarray]) -> Iterator[Tensor]:
        """[windows, video or audio, width] for every window, a few at a time."""
        data = self.cfg.data
        crops = iter(crops)
        frames = list(itertools.islice(crops, data.num_frames - 1))
        while fresh := list(itertools.islice(crops, WINDOWS_AT_ONCE)):
            frames += fresh
            pixels = torch.from_numpy(np.stack([visible_part(frame, data) for frame in frames]))
            windows = torch.arange(len(frames), device=self.device).unfold(0, data.num_frames, 1)
            stacked = self.stack_frames(
                {"frames": pixels[None].to(self.device), "windows": windows[None]}
            )
            mels = mel_windows(path, start + np.arange(len(fresh)), data)
            self.heard |= bool(mels.max() > -4)
            yield torch.stack(self.model(stacked, mels.to(self.device)), dim=1).cpu()
            frames = frames[len(fresh) :]
            start = start + len(fresh)

    def curve(self, path: Path, cropped: bool = False) -> np.ndarray:
        """The mean cosine at each of OFFSETS over all tracks; NaN where too few windows overlap."""
        media.read_soundtrack(path, self.cfg.data.audio_sample_rate, 0, 1)  # fails early if mute
        self.heard = False
        sums = np.zeros(len(OFFSETS))
        pairs = np.zeros(len(OFFSETS))
        for start, crops in self._tracks(path, cropped):
            if not (parts := list(self._embed(path, start, crops))):
                continue
            visual, audio = torch.cat(parts).unbind(1)
            for n, offset in enumerate(OFFSETS):
                overlap = max(len(visual) - abs(offset), 0)
                seen = visual[max(-offset, 0) :][:overlap]
                heard = audio[max(offset, 0) :][:overlap]
                sums[n] += (seen * heard).sum().item()
                pairs[n] += overlap
        if pairs.max() < MIN_WINDOWS:
            needed = self.cfg.data.num_frames + MIN_WINDOWS - 1
            raise BadFile(path, f"no face stays in view for {needed} frames")
        if not self.heard:
            raise BadFile(path, "is silent while the face is in view")
        return sums / np.where(pairs >= pairs.max() / 2, pairs, np.nan)
