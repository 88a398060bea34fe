"""A source photo and target views of one head, from prepare_heads' clips or from VHAP's."""

import os

import numpy as np
import torch

from ..errors import BadFile, require
from ..faces.clips import read_crop, read_track
from ..faces.flame import face_and_mouth, read_flame
from ..faces.geometry import CAMERA, MOUTH, project
from ..faces.landmark_rig import fit_expressions, fit_rig, joints_for
from ..faces.rig import Rig
from ..faces.vhap import INDEX, VhapClip
from ..files import read_json
from ..manifest import Manifest
from ..schemas.avatar import AvatarConfig
from .base import FileDataset, Item, evenly_spaced
from .splits import list_split, not_in_validation

BACKGROUNDS = np.array([1.0, 0.5, 0.0])
MOUTH_MARGIN = 0.15  # of the mouth's width, all round
CLIPS_FOR_RIG = 512
FRAMES_FOR_RIG = 64  # of each clip


def as_item(**arrays: np.ndarray) -> Item:
    tensors = {
        name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in arrays.items()
    }
    return {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}


def _boxes(face: np.ndarray, mouth: np.ndarray) -> dict[str, np.ndarray]:
    """Round points [T, n, 2]."""
    margin = MOUTH_MARGIN * np.ptp(mouth[..., :1], axis=1)
    return {
        "face_boxes": np.hstack([face.min(1), face.max(1)]),
        "mouth_boxes": np.hstack([mouth.min(1) - margin, mouth.max(1) + margin]),
    }


class Heads(FileDataset):
    """An item has T target views. Lengths in an image are in its widths.
    photo, targets  RGBA uint8 [size, size, 4] and [T, size, size, 4]; alpha is the matte
    neutral         [V, 3], the person's mesh without expression
    expressions     [1 + T, E]; here and in the next two, the photo's comes first
    joints          [1 + T, J, 3, 4], from the rig's space to the camera's
    cameras         [1 + T, (fx, fy, cx, cy)]
    face_boxes      [T, (left, top, right, bottom)]; likewise mouth_boxes
    backgrounds     [T], grey levels
    """

    def __init__(self, cfg: AvatarConfig, split: str, rig: Rig, min_length: int = 1) -> None:
        self.cfg = cfg.data
        self.rig = rig
        self.views = cfg.data.views if split == "train" else cfg.data.val_views
        super().__init__(self.list_clips(split), min_length)

    def list_clips(self, split: str) -> list[str]:
        raise NotImplementedError

    def choose(
        self, path: str, frames: int, rng: np.random.Generator
    ) -> tuple[list[int], list[int]]:
        """The source frame and then others, one from each stretch of the clip; and their sizes."""
        if frames <= self.views:
            raise BadFile(path, f"has {frames} frames, and {self.views + 1} are needed")
        source = int(rng.integers(frames))
        stretches = np.array_split(np.delete(np.arange(frames), source), self.views)
        sizes = [self.cfg.photo_resolution] + [self.cfg.resolution] * self.views
        return [source, *(int(rng.choice(stretch)) for stretch in stretches)], sizes

    def item(self, crops: list[np.ndarray], rng: np.random.Generator, **arrays: np.ndarray) -> Item:
        backgrounds = BACKGROUNDS[(rng.integers(3) + np.arange(self.views)) % 3]
        return as_item(
            photo=crops[0], targets=np.stack(crops[1:]), backgrounds=backgrounds, **arrays
        )


class TrackedHeads(Heads):
    def list_clips(self, split: str) -> list[str]:
        return list_split(self.cfg, split, {".npz"})

    def manifest(self) -> Manifest:
        tracks = self.paths.tolist()
        manifest = Manifest(tracks + [os.path.splitext(track)[0] + b".mp4" for track in tracks])
        manifest.count = len(tracks)
        return manifest

    def load(self, index: int, rng: np.random.Generator) -> Item:
        path = self.path(index)
        faces, _ = read_track(path)
        indices, sizes = self.choose(path, len(faces), rng)
        neutrals, expressions, poses = fit_expressions(self.rig, faces[indices])
        seen = project(faces[indices[1:]], CAMERA)
        return self.item(
            [read_crop(path, number, size) for number, size in zip(indices, sizes, strict=True)],
            rng,
            neutral=neutrals[0],
            expressions=expressions,
            joints=joints_for(poses, poses[0]),
            cameras=np.tile(CAMERA, (len(indices), 1)),
            **_boxes(seen, seen[:, MOUTH]),
        )


class VhapHeads(Heads):
    def list_clips(self, split: str) -> list[str]:
        clips = self._listed(split)
        if split == "val":
            return clips
        return [clips[index] for index in not_in_validation(clips, self._listed("val"))]

    def _listed(self, split: str) -> list[str]:
        clips = []
        for path in self.cfg.sources(split)[1]:
            names = read_json(path)
            if not (isinstance(names, list) and names and all(isinstance(n, str) for n in names)):
                raise BadFile(path, "must be a JSON list of clip folders")
            clips += [os.path.join(os.path.dirname(path), name, INDEX) for name in names]
        return clips

    def load(self, index: int, rng: np.random.Generator) -> Item:
        clip = VhapClip(self.path(index))
        indices, sizes = self.choose(self.path(index), len(clip.frames), rng)
        frames = [clip.frames[n] for n in indices]
        crops = [clip.crop(frame, size) for frame, size in zip(frames, sizes, strict=True)]
        neutrals = [clip.neutral(frame, self.rig) for frame in frames]
        poses = map(clip.pose, frames, [self.rig] * len(frames), neutrals)
        expressions, joints, cameras = map(np.stack, zip(*poses, strict=True))
        item = as_item(neutral=neutrals[0], expressions=expressions[1:], joints=joints[1:])
        points = self.rig.points(item["neutral"])[None]
        posed = self.rig.animate(points, item["expressions"][None], item["joints"][None])[0][0]
        seen = project(posed.numpy(), cameras[1:, None])
        boxes = _boxes(*(seen[:, vertices] for vertices in face_and_mouth(self.rig)))
        return self.item(
            crops,
            rng,
            neutral=neutrals[0],
            expressions=expressions,
            joints=joints,
            cameras=cameras,
            **boxes,
        )


def open_heads(cfg: AvatarConfig, split: str, rig: Rig, min_length: int = 1) -> Heads:
    kind = VhapHeads if cfg.rig.kind == "flame" else TrackedHeads
    return kind(cfg, split, rig, min_length)


def build_rig(cfg: AvatarConfig) -> Rig:
    """FLAME's, or one fitted to the training set alone."""
    if cfg.rig.kind == "flame":
        return read_flame(cfg.rig.flame_path)
    paths = list_split(cfg.data, "train", {".npz"})
    clips = []
    fault = None
    for index in evenly_spaced(len(paths), CLIPS_FOR_RIG):
        try:
            faces, triangles = read_track(paths[index])
            clips.append(faces[:: -(-len(faces) // FRAMES_FOR_RIG)].copy())
        except BadFile as error:
            fault = error  # the dataset will name and count it
    require(clips, f"no training clip can be used: {fault}")
    return fit_rig(clips, triangles, cfg.rig)
