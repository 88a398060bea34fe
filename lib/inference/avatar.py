"""A trained avatar model: a head from a photo, and that head in motion."""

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
from ..faces.geometry import CAMERA, unproject
from ..faces.landmark_rig import fit_expressions, joints_for
from ..faces.tracking import find_tracks, long_tracks
from ..media.tensors import to_frames
from ..models.avatar.formats import load_avatar
from ..models.avatar.gaussians import Gaussians, composite, render, write_ply
from ..models.avatar.model import Avatar
from ..models.avatar.rasterizer import choose_splatter
from ..models.saved import SavedModel
from ..schemas.avatar import AvatarConfig

Motion = tuple[np.ndarray, np.ndarray]  # expressions [F, E] and joints [F, 2, 3, 4]

TURNTABLE_FRAMES = 100
TURNTABLE_FPS = 25
FRAMES_AT_ONCE = 8


class Head(NamedTuple):
    gaussians: Gaussians  # a batch of one
    expression: np.ndarray  # [E]; this and the next are the photo's
    pose: np.ndarray  # [3, 4]


def follow(
    video: Path, model: Avatar, expression: np.ndarray, pose: np.ndarray, landmarker: Path
) -> Motion:
    """The photo's expression and place, plus the driver's changes. A lost face holds still."""
    fps = media.frame_rate(video)
    indices = []
    expressions = []
    poses = []
    for track in long_tracks(video, fps, landmarker, 1, max_faces=1):
        _, theirs, their_poses = fit_expressions(
            model.rig, unproject(frame_track(track.landmarks, track.shape)[1])
        )
        # Changes count from the frame most like the photo, so closed lips stay closed.
        anchor = np.linalg.norm(theirs - expression, axis=1).argmin()
        their_poses[:, :, 3] += pose[:, 3] - their_poses[:, :, 3].mean(0)
        indices.append(track.start + np.arange(len(track)))
        expressions.append(expression + theirs - theirs[anchor])
        poses.append(their_poses)
    tracked = np.concatenate(indices)
    every = np.arange(max(media.count_frames(video, fps), tracked[-1] + 1))
    shown = (np.searchsorted(tracked, every, "right") - 1).clip(0)
    return np.concatenate(expressions)[shown], joints_for(np.concatenate(poses)[shown])


def turntable(expression: np.ndarray, pose: np.ndarray, degrees: float) -> Motion:
    angles = np.radians(degrees) * np.sin(
        np.linspace(0, 2 * np.pi, TURNTABLE_FRAMES, endpoint=False)
    )
    turns = Rotation.from_rotvec(angles[:, None] * [0, 1, 0]).as_matrix()[:, None]
    joints = joints_for(pose[None])
    joints[..., 3] -= pose[:, 3]  # about the head, not the camera
    joints = turns @ joints
    joints[..., 3] += pose[:, 3]
    return np.tile(expression, (TURNTABLE_FRAMES, 1)), joints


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
        tracks = find_tracks(
            [image] * 3, 25, landmarker, max_faces=1
        )  # the tracker settles, as in a video
        if not tracks:
            raise BadFile("the photo" if isinstance(photo, Tensor) else photo, "no face found")
        squares, landmarks = frame_track(tracks[0].landmarks[-1:], image.shape)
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
        if video:
            landmarker = model_path(LANDMARKER, self.models)
            motion = follow(Path(video), self.model, head.expression, head.pose, landmarker)
        else:
            motion = turntable(head.expression, head.pose, degrees)
        arrays = *motion, np.tile(CAMERA, (len(motion[0]), 1))
        parts = (torch.tensor(a[None], device=self.device).float() for a in arrays)
        size = size or self.cfg.data.resolution
        for pose in zip(*(part.split(FRAMES_AT_ONCE, 1) for part in parts), strict=True):
            expressions, joints, cameras = pose
            rig = self.model.rig
            images = render(head.gaussians, rig, expressions, joints, cameras, size, self.splatter)
            yield from composite(images, 1.0).clamp(0, 1)

    def write_ply(self, head: Head, path: Path | str) -> None:
        """For a splat viewer, with the photo's expression."""
        expression = torch.tensor(head.expression, device=self.device).float()[None, None]
        unmoved = torch.eye(3, 4, device=self.device).expand(1, 1, 2, 3, 4)
        means, _ = self.model.rig.animate(head.gaussians.means, expression, unmoved)
        write_ply(Path(path), head.gaussians._replace(means=means[:, 0]))
