"""A trained avatar model, which builds a rigged head from a photo."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import media
from ..datasets.avatar import as_item, photo_item
from ..datasets.base import as_batch, to_device
from ..errors import BadFile, require
from ..faces.clips import frame_track, matted_crops
from ..faces.download import LANDMARKER, SEGMENTER, model_path
from ..faces.geometry import CAMERA, unproject
from ..faces.landmark_rig import fit_expressions, joints_for
from ..faces.sheet import without_fringe
from ..faces.tracking import FPS, find_tracks
from ..faces.vhap import find_photo
from ..media.tensors import to_frames
from ..models.avatar.formats import load_avatar, saved_rig
from ..models.saved import SavedModel
from ..schemas.avatar import AvatarConfig
from .head import OF_GAUSSIANS, WHITE, Background, Head, assemble, corrective_tensors

MIN_OPACITY = 1 / 255  # a fainter Gaussian never shows, so a head leaves it out


class Animator:
    def __init__(
        self, saved: SavedModel, device: torch.device, models: Path | str | None = None
    ) -> None:
        """`models` is a folder with MediaPipe's model files, which are otherwise downloaded."""
        self.saved = saved
        self.cfg = saved.cfg(AvatarConfig, "avatar")
        self.device = device
        self.models = Path(models) if models else None
        self.model = load_avatar(saved, device)
        self.rig = saved_rig(saved)  # on the CPU, for fitting faces

    def reconstruct(self, photo: Path | str | Tensor) -> Head:
        """From an image file, or from [3, H, W] in 0 to 1. For FLAME, from a VHAP clip's frame."""
        tracked = self._from_vhap(photo) if self.cfg.rig.kind == "flame" else self._track(photo)
        return self.build(*tracked)

    def _track(self, photo: Path | str | Tensor) -> tuple[np.ndarray, ...]:
        if isinstance(photo, Tensor):
            fits = photo.dim() == 3 and len(photo) == 3 and photo.is_floating_point()
            require(fits, f"photo must be floats [3, H, W], not {photo.dtype} {list(photo.shape)}")
        image = to_frames(photo[None])[0] if isinstance(photo, Tensor) else media.read_image(photo)
        landmarker = model_path(LANDMARKER, self.models)
        tracks = find_tracks([image], FPS, landmarker, max_faces=1)
        if not tracks:
            raise BadFile("the photo" if isinstance(photo, Tensor) else photo, "no face found")
        squares, landmarks = frame_track(tracks[0].landmarks, image.shape)
        segmenter = model_path(SEGMENTER, self.models)
        size = self.cfg.data.photo_resolution
        (crop,) = matted_crops([image], squares, landmarks, size, segmenter)
        neutrals, expressions, poses = fit_expressions(self.rig, unproject(landmarks))
        return crop, neutrals[0], expressions[0], joints_for(self.rig, poses, poses[0])[0], CAMERA

    def _from_vhap(self, photo: Path | str | Tensor) -> tuple[np.ndarray, ...]:
        require(not isinstance(photo, Tensor), "a FLAME rig needs a photo that VHAP has tracked")
        clip, frame = find_photo(str(photo))
        neutral = clip.neutral(frame, self.rig)
        crop = clip.crop(frame, self.cfg.data.photo_resolution)
        return crop, neutral, *clip.pose(frame, self.rig, neutral)

    def build(
        self,
        crop: np.ndarray,  # RGBA uint8, of data.photo_resolution
        neutral: np.ndarray,
        expression: np.ndarray,
        joints: np.ndarray,
        camera: np.ndarray,
    ) -> Head:
        """From a photo that is already cropped, matted and tracked."""
        item = photo_item(
            self.rig,
            photo=without_fringe(crop) if self.rig.for_pixels else crop,
            neutral=neutral,
            expressions=expression[None],
            joints=joints[None],
            cameras=camera[None],
        )
        gaussians = self.model(to_device(as_batch(item), self.device))
        binding = gaussians.binding or self.model.rig.binding(1)
        parts = {name: getattr(gaussians, name) for name in OF_GAUSSIANS} | binding._asdict()
        shown = gaussians.opacities[0] >= MIN_OPACITY
        tensors = self.rig.state_dict() | {name: x[0, shown] for name, x in parts.items()}
        tensors |= corrective_tensors(gaussians, len(expression))
        tensors["correctives"] = tensors["correctives"][:, shown]
        tensors |= as_item(neutral=neutral, expression=expression, joints=joints, camera=camera)
        head = assemble(tensors, self.cfg.data.resolution, gaussians.sheet, self.device)
        splatter = "torch" if self.cfg.model.splatter == "torch" else "auto"
        return dataclasses.replace(head, splatter=splatter, models=self.models)

    def animate(self, head: Head, *arguments: Any, **options: Any) -> Tensor:
        return head.animate(*arguments, **options)

    def animate_stream(
        self,
        head: Head,
        video: Path | str | None = None,
        size: int | None = None,
        degrees: float = 25,
        relative: bool = True,
        background: Background = WHITE,
    ) -> Iterator[Tensor]:
        """As `animate`, a frame at a time."""
        return head.frames(head.motion(video, degrees, relative), size, background)

    def write_ply(self, head: Head, path: Path | str) -> None:
        head.write_ply(path)
