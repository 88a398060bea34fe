"""A trained lip-sync scorer: a video's offset, and a loss for training other models."""

import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import media
from ..datasets.syncnet import MEL_MARGIN, visible_part
from ..errors import BadFile, require
from ..faces.alignment import CROP_SIZE, face_clips
from ..faces.curation import SILENCE
from ..faces.download import LANDMARKER, model_path
from ..faces.tracking import FPS
from ..media.spectral import SAMPLES_PER_FRAME, SYNC_HOP, frame_mels, sync_mel
from ..media.tensors import to_grey
from ..models.saved import SavedModel
from ..models.syncnet.formats import load_syncnet
from ..models.syncnet.inputs import embed_windows
from ..models.syncnet.losses import MAX_OFFSET, cosine_bce
from ..schemas.syncnet import MELS_PER_SECOND, SyncNetConfig
from .sync_report import OFFSETS, ScoredClip, main_curve, report

WINDOWS_AT_ONCE = 64
MIN_WINDOWS = 8


class _Audio:
    """A video's soundtrack, or a file that starts at its first frame."""

    def __init__(self, video: Path, file: Path | str | None, sample_rate: int) -> None:
        self.video = video
        self.file = file
        self.sample_rate = sample_rate
        self.seconds = media.audio_info(file).seconds if file else math.inf
        self.peak = 0.0  # of what has been read
        self.read(0, 1)  # fails before the slow part if there is none

    def read(self, start: int, length: int) -> np.ndarray:
        """Mono samples [length], with silence where there are none."""
        if self.file:
            lead = max(-start, 0)
            (wave,) = media.read_audio(self.file, self.sample_rate, 1, start + lead, length - lead)
            wave = np.pad(wave, (lead, length - lead - len(wave)))
        else:
            wave = media.read_soundtrack(self.video, self.sample_rate, start, length)
        self.peak = max(self.peak, float(np.abs(wave).max()))
        return wave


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
        self.offsets = OFFSETS * FPS / self.cfg.data.video_fps  # in frames at 25 fps

    def loss(self, frames: Tensor, wave: Tensor) -> Tensor:
        """Low when every window is in sync with its audio, and differentiable in the frames.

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
        wave = F.pad(wave.to(self.device).float(), (0, 4 * per_frame))
        if self.cfg.temporal:
            visual, audio = self._embed_stretches(pixels, wave[:, : length * per_frame])
            return 1 - (visual * audio).sum(1).mean()  # its cosines can be negative

        windows = torch.arange(length, device=self.device).unfold(0, data.num_frames, 1)
        batch = {"frames": visible_part(pixels, data), "windows": windows[None]}
        mel = sync_mel(wave)
        starts = MELS_PER_SECOND * windows[:, :1] // data.video_fps
        mels = mel[..., starts + torch.arange(data.mel_length, device=self.device)]
        mels = mels.transpose(1, 2).flatten(0, 1)[:, None]  # [B x windows, 1, 80, mel_length]
        visual, audio = self.model(self.stack_frames(batch), mels)
        return cosine_bce(visual, audio, torch.ones_like(visual[:, 0], dtype=torch.bool))

    def _embed_stretches(self, pixels: Tensor, wave: Tensor) -> tuple[Tensor, Tensor]:
        """The temporal scorer's vectors, from [B, T, H, W, 3] in 0 to 255 and [B, samples]."""
        mels = frame_mels(wave.to(self.device), self.cfg.model.temporal.mel_bands)
        batch = {"faces": to_grey(pixels.to(self.device))[:, :, None], "mels": mels}
        return embed_windows(self.model, self.stack_frames, batch)

    def score(
        self, video: Path | str, cropped: bool = False, audio: Path | str | None = None
    ) -> dict[str, Any]:
        """The line that tools.score_sync prints.

        `cropped`: the video is an aligned face. `audio`: a file to use for the video's own.
        """
        clips = self.score_clips(Path(video), cropped, audio)
        return {"path": str(video)} | report(clips, self.cfg.data.video_fps)

    def curve(self, video: Path | str, cropped: bool = False) -> np.ndarray:
        """The mean cosine at each of `self.offsets`, whose peak is the video's offset."""
        return main_curve(self.score_clips(Path(video), cropped), self.cfg.data.video_fps)

    @torch.no_grad()
    def _embed(
        self, frames: list[np.ndarray], audio: _Audio, starts: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Unit vectors for every window of the frames, and for the audio's windows at `starts`."""
        data = self.cfg.data
        if self.cfg.temporal:
            length = (len(starts) + data.num_frames - 1) * SAMPLES_PER_FRAME
            wave = torch.from_numpy(audio.read(int(starts[0]) * SAMPLES_PER_FRAME, length))
            return self._embed_stretches(torch.from_numpy(np.stack(frames))[None], wave[None])
        pixels = torch.from_numpy(np.stack([visible_part(frame, data) for frame in frames]))
        windows = torch.arange(len(frames), device=self.device).unfold(0, data.num_frames, 1)
        batch = {"frames": pixels[None].to(self.device), "windows": windows[None]}
        positions = MELS_PER_SECOND * starts // data.video_fps
        first = int(positions[0]) - MEL_MARGIN
        length = int(positions[-1]) + data.mel_length + MEL_MARGIN - first
        mel = sync_mel(torch.from_numpy(audio.read(first * SYNC_HOP, length * SYNC_HOP)))
        mels = torch.stack([mel[None, :, at : at + data.mel_length] for at in positions - first])
        return self.model(self.stack_frames(batch), mels.to(self.device))

    def _cosines(
        self, crops: Iterable[np.ndarray], start: int, audio: _Audio, length: int
    ) -> np.ndarray:
        """[windows, OFFSETS] of frames from index `start` on, in a video of `length` frames."""
        data = self.cfg.data
        crops = iter(crops)
        frames = list(itertools.islice(crops, data.num_frames - 1))
        blocks = [np.zeros((0, len(OFFSETS)))]
        while fresh := list(itertools.islice(crops, WINDOWS_AT_ONCE)):
            frames += fresh
            end = min(max(length, start + len(frames)), audio.seconds * data.video_fps)
            wanted = start + np.arange(len(fresh))[:, None] + OFFSETS  # audio windows' starts
            exists = (wanted >= 0) & (wanted + data.num_frames <= end)
            if not exists.any():
                break
            starts = np.unique(wanted[exists])
            seen, heard = self._embed(frames, audio, starts)
            all_pairs = (seen @ heard.T).cpu().numpy()
            columns = (wanted - starts[0]).clip(0, len(starts) - 1)
            blocks.append(np.where(exists, np.take_along_axis(all_pairs, columns, 1), np.nan))
            frames = frames[len(fresh) :]
            start += len(fresh)
        return np.concatenate(blocks)

    def _faces(
        self, video: Path, cropped: bool
    ) -> Iterator[tuple[int, int, np.ndarray | None, Iterable[np.ndarray]]]:
        """Each clip's track, first frame, boxes and crops, which are made as training's were."""
        fps = self.cfg.data.video_fps
        size = (self.cfg.data.resolution,) * 2
        if cropped:
            yield 0, 0, None, media.read_frames(video, fps, size=size)
            return
        landmarker = model_path(LANDMARKER, self.models)
        frames = media.read_frames(video, fps)
        for clip in face_clips(frames, fps, landmarker, max(CROP_SIZE, *size)):
            crops = (media.resize(crop, size) for crop in clip.crops)
            yield clip.track, clip.start, np.array(clip.boxes), crops

    def score_clips(
        self, video: Path, cropped: bool, audio_file: Path | str | None = None
    ) -> list[ScoredClip]:
        data = self.cfg.data
        audio = _Audio(video, audio_file, data.audio_sample_rate)
        length = media.count_frames(video, data.video_fps)
        clips = []
        shortest = data.num_frames + MIN_WINDOWS - 1
        failure = f"no face found that stays in view for {shortest} frames"
        for track, start, boxes, crops in self._faces(video, cropped):
            audio.peak = 0
            cosines = self._cosines(crops, start, audio, length)
            if np.isfinite(cosines[:, MAX_OFFSET]).sum() < MIN_WINDOWS:
                continue
            if audio.peak <= SILENCE:
                failure = "is silent while the face is in view"
                continue
            frames = len(cosines) + data.num_frames - 1 if boxes is None else len(boxes)
            clips.append(ScoredClip(track, start, frames, boxes, cosines))
        if not clips:
            raise BadFile(video, failure)
        return clips
