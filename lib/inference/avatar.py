"""A trained avatar model: a head from a photo, and that head in motion."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from .. import media
from ..datasets.avatar import as_item
from ..datasets.base import as_batch, to_device
from ..errors import BadFile, require
from ..faces.clips import frame_track, matted_crops
from ..faces.download import LANDMARKER, SEGMENTER, model_path
from ..faces.driving import follow_driver
from ..faces.geometry import CAMERA, unproject
from ..faces.landmark_rig import fit_expressions, joints_for
from ..faces.tracking import FPS, find_tracks
from ..media.tensors import to_frames
from ..models.avatar.formats import load_avatar
from ..models.avatar.gaussians import Gaussians, composite, render, write_ply
from ..models.avatar.rasterizer import choose_splatter
from ..models.saved import SavedModel
from ..schemas.avatar import AvatarConfig

Motion = Iterator[tuple[np.ndarray, np.ndarray]]  # each frame's expression [E] and joints [2, 3, 4]

TURNTABLE_FRAMES = 100
TURNTABLE_FPS = 25
FRAMES_AT_ONCE = 8  # on a GPU; a CPU is fastest with one, whose work fits its cache


class Head(NamedTuple):
    gaussians: Gaussians  # a batch of one
    expression: np.ndarray  # [E]; this and the next are the photo's
    pose: np.ndarray  # [3, 4]


def turntable(expression: np.ndarray, pose: np.ndarray, degrees: float) -> Motion:
    angles = np.radians(degrees) * np.sin(
        np.linspace(0, 2 * np.pi, TURNTABLE_FRAMES, endpoint=False)
    )
    turns = Rotation.from_rotvec(angles[:, None] * [0, 1, 0]).as_matrix()[:, None]
    joints = joints_for(pose[None])
    joints[..., 3] -= pose[:, 3]  # about the head, not the camera
    joints = turns @ joints
    joints[..., 3] += pose[:, 3]
    return zip(itertools.repeat(expression), joints)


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
        self.splatter = choose_splatter(
            "torch" if self.cfg.model.splatter == "torch" else "auto", device
        )

    def reconstruct(self, photo: Path | str | Tensor) -> Head:
        """From an image file, or from [3, H, W] in 0 to 1."""
        require(
            self.cfg.rig.kind == "landmarks",
            f"{self.saved.source} has a FLAME rig, which needs a FLAME tracker",
        )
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
        neutral, expressions, poses = fit_expressions(self.model.rig, unproject(landmarks))
        item = as_item(
            photo=crop,
            neutral=neutral[0],
            expressions=expressions,
            joints=joints_for(poses),
            cameras=CAMERA[None],
        )
        return Head(self.model(to_device(as_batch(item), self.device)), expressions[0], poses[0])

    def animate(
        self,
        head: Head,
        video: Path | str | None = None,
        size: int | None = None,
        degrees: float = 25,
    ) -> Tensor:
        """Frames [T, 3, size, size] in 0 to 1, on white, that follow the face in `video`.

        Without a video, the head turns by `degrees` to either side.
        """
        return torch.stack(list(self.animate_stream(head, video, size, degrees)))

    def animate_stream(
        self,
        head: Head,
        video: Path | str | None = None,
        size: int | None = None,
        degrees: float = 25,
    ) -> Iterator[Tensor]:
        """As `animate`, a frame at a time."""
        rig = self.model.rig
        motion = turntable(head.expression, head.pose, degrees)
        if video:
            landmarker = model_path(LANDMARKER, self.models)
            driven = follow_driver(Path(video), rig, head.expression, head.pose, landmarker)
            motion = ((expression, joints_for(pose[None])[0]) for expression, pose in driven)
        size = size or self.cfg.data.resolution
        at_once = 1 if self.device.type == "cpu" else FRAMES_AT_ONCE
        while frames := list(itertools.islice(motion, at_once)):
            expressions = self._as_batch([expression for expression, _ in frames])
            joints = self._as_batch([joints for _, joints in frames])
            cameras = self._as_batch([CAMERA] * len(frames))
            images = render(head.gaussians, rig, expressions, joints, cameras, size, self.splatter)
            yield from composite(images, 1.0).clamp(0, 1)

    def _as_batch(self, frames: list[np.ndarray]) -> Tensor:
        return torch.tensor(np.stack(frames)[None], dtype=torch.float32, device=self.device)

    def write_ply(self, head: Head, path: Path | str) -> None:
        """For a splat viewer, with the photo's expression."""
        expression = torch.tensor(head.expression, device=self.device).float()[None, None]
        unmoved = torch.eye(3, 4, device=self.device).expand(1, 1, 2, 3, 4)
        means, _ = self.model.rig.animate(head.gaussians.means, expression, unmoved)
        write_ply(Path(path), head.gaussians._replace(means=means[:, 0]))
