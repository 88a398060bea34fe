"""One person's rigged head. It moves without the model that made it, and is saved as one file."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation
from torch import Tensor

from ..errors import BadFile, check_version, require
from ..faces.download import LANDMARKER, model_path
from ..faces.driving import follow_driver
from ..faces.landmark_rig import joints_for
from ..faces.rig import Rig
from ..faces.vhap import VhapClip
from ..files import atomic_file
from ..models.avatar.gaussians import Correctives, Gaussians, posed, render, write_ply
from ..models.avatar.rasterizer import choose_splatter
from ..weights import read_file

# Each frame's expression [E], joints [J, 3, 4] and camera [4].
Motion = Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]
Background = Sequence[float] | None  # red, green and blue in 0 to 1; None gives RGBA

WHITE = (1.0, 1.0, 1.0)
TURNTABLE_FRAMES = 100
TURNTABLE_FPS = 25
FRAMES_AT_ONCE = 8  # on a GPU; a CPU is fastest with one, whose work fits its cache
HEAD_FORMAT = "quintet-head"
HEAD_VERSION = 1
# What a file holds, with each tensor's shape.
OF_GAUSSIANS = {
    "means": "N3",
    "scales": "N3",
    "quaternions": "N4",
    "opacities": "N",
    "colours": "N3",
}
OF_RIG = {
    "corners": "N3",
    "mix": "N3",
    "skin": "NJ",
    "template": "V3",
    "expression_basis": "V3E",
    "joint_regressor": "RV",
}
OF_CORRECTIVES = {"corrective_readout": "EK", "correctives": "KN6"}
OF_PHOTO = {"neutral": "V3", "expression": "E", "joints": "J34", "camera": "4"}


@dataclasses.dataclass
class Head:
    gaussians: Gaussians  # a batch of one, on the device that renders
    rig: Rig  # on the CPU; its points are the Gaussians
    neutral: np.ndarray  # [V, 3]
    expression: np.ndarray  # [E]; this and the next two are the photo's
    joints: np.ndarray  # [J, 3, 4]
    camera: np.ndarray  # [4]
    size: int  # of frames, unless another is asked for
    splatter: str = "auto"
    models: Path | None = None  # a folder with MediaPipe's model files

    @property
    def pose(self) -> np.ndarray:
        """The head's in the photo, [3, 4]: from the rig's space to the camera's."""
        return self.joints[0]

    @property
    def is_flame(self) -> bool:
        return len(self.rig.joint_regressor) > 0

    def motion(
        self, video: Path | str | None = None, degrees: float = 25, relative: bool = True
    ) -> Motion:
        """That of the face in `video`, or for FLAME of a VHAP clip; or else a turntable's.

        If `relative`, the driver's changes of expression are added to the photo's expression.
        """
        if not video:
            return self._turntable(degrees)
        if self.is_flame:  # which tells identity from expression, so nothing need be relative
            clip = VhapClip(video)
            return (clip.pose(frame, self.rig, self.neutral) for frame in clip.in_order())
        landmarker = model_path(LANDMARKER, self.models)
        anchor = self.expression if relative else None
        return self._following(follow_driver(Path(video), self.rig, anchor, self.pose, landmarker))

    def _following(self, frames: Iterable[tuple[np.ndarray, np.ndarray]]) -> Motion:
        for expression, pose in frames:
            yield expression, joints_for(self.rig, pose[None], self.pose)[0], self.camera

    def _turntable(self, degrees: float) -> Motion:
        centre = self.pose[:, 3]
        for phase in np.linspace(0, 2 * np.pi, TURNTABLE_FRAMES, endpoint=False):
            turn = Rotation.from_euler("y", degrees * np.sin(phase), degrees=True).as_matrix()
            joints = turn @ self.joints
            joints[..., 3] += centre - turn @ centre  # about the head, not the camera
            yield self.expression, joints, self.camera

    def render(
        self,
        expressions: ArrayLike,
        poses: ArrayLike | None = None,
        size: int | None = None,
        background: Background = WHITE,
    ) -> Tensor:
        """Frames [T, 3, size, size] of expressions [T, E] and head poses [T, 3, 4].

        Without poses the head stays as in the photo. Frames are independent, so chunks may be too.
        """
        shown = torch.as_tensor(expressions).numpy(force=True)
        count = len(self.expression)
        fits = shown.shape[1:] == (count,) and len(shown)
        require(fits, f"expressions must be [T, {count}], not {list(shown.shape)}")
        motion: Motion = ((expression, self.joints, self.camera) for expression in shown)
        if poses is not None:
            require(not self.is_flame, "a FLAME head takes its poses from a VHAP clip")
            turned = torch.as_tensor(poses).numpy(force=True)
            fits = turned.shape == (len(shown), 3, 4)
            require(fits, f"poses must be [{len(shown)}, 3, 4], not {list(turned.shape)}")
            motion = self._following(zip(shown, turned, strict=True))
        return torch.stack(list(self.frames(motion, size, background)))

    def animate(
        self,
        video: Path | str | None = None,
        size: int | None = None,
        degrees: float = 25,
        relative: bool = True,
        background: Background = WHITE,
    ) -> Tensor:
        """All the frames of a `motion`, [T, 3, size, size]."""
        motion = self.motion(video, degrees, relative)
        return torch.stack(list(self.frames(motion, size, background)))

    def frames(
        self, motion: Motion, size: int | None = None, background: Background = WHITE
    ) -> Iterator[Tensor]:
        """One [3, size, size] in 0 to 1 at a time. RGBA frames are not premultiplied."""
        device = self.gaussians.means.device
        splatter = choose_splatter(self.splatter, device)
        rig = Rig(**self.rig.state_dict()).to(device)
        at_once = 1 if device.type == "cpu" else FRAMES_AT_ONCE
        remaining = iter(motion)
        while chunk := list(itertools.islice(remaining, at_once)):
            expressions, joints, cameras = (_as_batch(x, device) for x in zip(*chunk, strict=True))
            images = render(
                self.gaussians, rig, expressions, joints, cameras, size or self.size, splatter
            )
            rgb, alpha = images.split(3, 1)
            if background is None:
                yield from torch.cat([rgb / alpha.clamp(min=1e-6), alpha], 1).clamp(0, 1)
            else:
                yield from (rgb + (1 - alpha) * rgb.new_tensor(background).view(3, 1, 1)).clamp(
                    0, 1
                )

    def write_ply(
        self,
        path: Path | str,
        expression: np.ndarray | None = None,
        joints: np.ndarray | None = None,
    ) -> None:
        """For a splat viewer: as in the photo, or as in one frame of a `motion`.

        The axes are the rig's as the photo has it, so the photo's head is upright at the origin.
        """
        device = self.gaussians.means.device
        expression = self.expression if expression is None else expression
        joints = (self.joints if joints is None else joints).copy()
        joints[..., 3] -= self.pose[:, 3]
        joints = self.pose[:, :3].T @ joints
        rig = Rig(**self.rig.state_dict()).to(device)
        frame = _as_batch([expression], device), _as_batch([joints], device)
        write_ply(Path(path), posed(self.gaussians, rig, *frame))

    def save(self, path: Path | str) -> None:
        """docs/avatar.md describes the file."""
        require(Path(path).suffix == ".safetensors", f"{path} must end in .safetensors")
        tensors = {name: getattr(self.gaussians, name)[0] for name in OF_GAUSSIANS}
        tensors |= corrective_tensors(self.gaussians, len(self.expression))
        tensors |= {name: getattr(self.rig, name) for name in OF_RIG}
        tensors |= {name: torch.tensor(getattr(self, name)).float() for name in OF_PHOTO}
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        numbers = {"version": HEAD_VERSION, "size": self.size, "sheet": self.gaussians.sheet}
        metadata = {"format": HEAD_FORMAT} | {key: str(n) for key, n in numbers.items()}
        with atomic_file(Path(path)) as temporary:
            temporary.write_bytes(safetensors.torch.save(tensors, metadata))


def _as_batch(frames: Sequence[np.ndarray], device: torch.device) -> Tensor:
    return torch.tensor(np.stack(frames)[None], dtype=torch.float32, device=device)


def corrective_tensors(gaussians: Gaussians, expressions: int) -> dict[str, Tensor]:
    """As a file holds them. They are empty for a model that has none."""
    if gaussians.correctives:
        readout, _, changes = (x[0] for x in gaussians.correctives)
    else:
        readout = torch.zeros(expressions, 0)
        changes = gaussians.means.new_zeros(0, gaussians.means.shape[1], 6)
    return {"corrective_readout": readout, "correctives": changes}


def assemble(tensors: dict[str, Tensor], size: int, sheet: int, device: torch.device) -> Head:
    """From the tensors that a file holds."""

    def batched(*names: str) -> list[Tensor]:
        return [tensors[name].to(device, torch.float32)[None] for name in names]

    means, scales, quaternions, opacities, colours = batched(*OF_GAUSSIANS)
    gaussians = Gaussians(means, 0 * means, scales, quaternions, opacities, colours, sheet=sheet)
    if len(tensors["correctives"]):
        correctives = Correctives(*batched("corrective_readout", "expression", "correctives"))
        gaussians = gaussians._replace(correctives=correctives)
    unused = dict.fromkeys(("identity_basis", "offset", "max_offset", "max_scale"), ())
    rig = Rig(**{name: tensors[name].cpu() for name in OF_RIG}, **unused)
    neutral, expression, joints, camera = (tensors[n].cpu().double().numpy() for n in OF_PHOTO)
    return Head(gaussians, rig, neutral, expression, joints, camera, size)


def _metadata(path: Path | str) -> dict[str, str]:
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata() or {}


def is_head_file(path: Path | str) -> bool:
    try:
        return Path(path).suffix == ".safetensors" and _metadata(path).get("format") == HEAD_FORMAT
    except (OSError, safetensors.SafetensorError):
        return False


def _fit_together(tensors: dict[str, Tensor]) -> bool:
    sizes = {"3": 3, "4": 4, "6": 6}
    for name, letters in (OF_GAUSSIANS | OF_RIG | OF_CORRECTIVES | OF_PHOTO).items():
        if name not in tensors or tensors[name].dim() != len(letters):
            return False
        for letter, size in zip(letters, tensors[name].shape, strict=True):
            if sizes.setdefault(letter, size) != size:
                return False
    corners = tensors["corners"]
    return bool(((corners >= 0) & (corners < sizes["V"])).all())


def read_head(path: Path | str, device: torch.device, models: Path | str | None = None) -> Head:
    metadata = _metadata(path)
    numbers = [metadata.get(key, "") for key in ("version", "size", "sheet")]
    if not all(map(str.isdecimal, numbers)):
        raise BadFile(path, "lacks a head's version, size or sheet")
    version, size, sheet = map(int, numbers)
    check_version(path, version, HEAD_VERSION)
    tensors = read_file(path)
    if not _fit_together(tensors):
        raise BadFile(path, "lacks some of a head's tensors, or their shapes do not fit")
    head = assemble(tensors, size, sheet, device)
    return dataclasses.replace(head, models=Path(models) if models else None)
