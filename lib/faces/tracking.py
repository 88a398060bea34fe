"""Following one face through a video with MediaPipe."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .. import media
from ..errors import BadFile, UserError

MAX_HOURS = 4  # a video's landmarks are held in memory, at 1 GB an hour
MAX_MOVE = 0.25  # of the face's size, in one frame; more is a jump to another face
# A cut changes the face's thumbnail by this many grey levels, and far more than the frames near it.
CUT_CHANGE = 6.0
CUT_RATIO = 3.0


@dataclass
class Track:
    """One face over consecutive frames."""

    start: int
    landmarks: np.ndarray  # [frames, 478, 3], in pixels

    def __len__(self) -> int:
        return len(self.landmarks)


@contextmanager
def quiet_mediapipe() -> Iterator[Any]:
    """The module. Its C++ writes several lines to stderr per video, and has no switch for it."""
    try:
        import mediapipe
    except ImportError:
        raise UserError("face tracking needs mediapipe, which is not installed here") from None
    sys.stderr.flush()
    stderr = os.dup(2)
    with open(os.devnull, "w") as null:
        os.dup2(null.fileno(), 2)
    try:
        yield mediapipe
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _landmarker(tasks: Any, model: Path) -> Any:
    weights = tasks.BaseOptions(model_asset_buffer=model.read_bytes())
    options = tasks.vision.FaceLandmarkerOptions(weights, tasks.vision.RunningMode.VIDEO)
    return tasks.vision.FaceLandmarker.create_from_options(options)


def mesh_triangles() -> np.ndarray:
    """[triangles, 3], open at the eyes and mouth."""
    with quiet_mediapipe() as mp:
        edges = mp.tasks.vision.FaceLandmarksConnections.FACE_LANDMARKS_TESSELATION
    return np.array([edge.start for edge in edges]).reshape(-1, 3)


def _detect(
    frames: Iterable[np.ndarray], fps: float, model: Path
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    with quiet_mediapipe() as mp, _landmarker(mp.tasks, model) as landmarker:
        for index, frame in enumerate(frames):
            image = mp.Image(mp.ImageFormat.SRGB, np.ascontiguousarray(frame))
            faces = landmarker.detect_for_video(image, round(1000 * index / fps)).face_landmarks
            if not faces:
                yield frame, None
                continue
            height, width, _ = frame.shape
            points = [(p.x * width, p.y * height, p.z * width) for p in faces[0]]
            yield frame, np.array(points, np.float32)


def _change(before: np.ndarray, after: np.ndarray, landmarks: np.ndarray) -> float:
    """Mean difference of two frames' thumbnails, inside the landmarks' box."""
    box = (*landmarks[:, :2].min(0).tolist(), *landmarks[:, :2].max(0).tolist())
    a, b = (
        np.asarray(Image.fromarray(frame).crop(box).resize((16, 16), Image.Resampling.BOX), float)
        for frame in (before, after)
    )
    return float(np.abs(a - b).mean())


def _jumped(before: np.ndarray, after: np.ndarray) -> bool:
    size = np.ptp(before[:, :2], axis=0).max()
    return bool(np.linalg.norm((after - before)[:, :2], axis=1).mean() > MAX_MOVE * size)


def _is_cut(changes: list[float], index: int) -> bool:
    # The second largest neighbour: repeated frames change by nothing, and a flash changes twice.
    near = sorted([0.0, 0.0, *changes[max(index - 5, 0) : index], *changes[index + 1 : index + 6]])
    return changes[index] > max(CUT_CHANGE, CUT_RATIO * near[-2])


def find_tracks(frames: Iterable[np.ndarray], fps: float, model: Path) -> list[Track]:
    """A track ends at a cut, a lost face or a jump to another face. Gaps are never bridged."""
    faces: list[np.ndarray | None] = []
    changes: list[float] = []
    previous = None
    for frame, face in _detect(frames, fps, model):
        last = faces[-1] if faces else None
        changes.append(0.0 if previous is None or last is None else _change(previous, frame, last))
        faces.append(face)
        previous = frame

    runs: list[tuple[int, list[np.ndarray]]] = []
    for index, face in enumerate(faces):
        if face is None:
            continue
        last = faces[index - 1] if index else None
        if last is None or _jumped(last, face) or _is_cut(changes, index):
            runs.append((index, []))
        runs[-1][1].append(face)
    return [Track(start, np.stack(run)) for start, run in runs]


def long_tracks(video: Path, fps: float, model: Path, min_frames: int) -> list[Track]:
    if media.count_frames(video, fps) > MAX_HOURS * 3600 * fps:
        raise BadFile(video, f"is longer than the limit of {MAX_HOURS} hours; cut it up first")
    tracks = find_tracks(media.read_frames(video, fps), fps, model)
    if not tracks:
        raise BadFile(video, "no face found")
    if max(map(len, tracks)) < min_frames:
        raise BadFile(video, f"no face stays in view for {min_frames} frames")
    return [track for track in tracks if len(track) >= min_frames]


FPS = 25
