"""The expressions and poses of the face in a driving video, in flat memory."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from .. import media
from ..errors import BadFile
from .clips import CROP_SMOOTHING, frame_track
from .geometry import mean_face, unproject
from .landmark_rig import fit_expressions
from .rig import Rig
from .tracking import Face, follow_faces

CHUNK_FRAMES = 400
MARGIN = 4 * CROP_SMOOTHING  # frames either way that the smoothing of a crop reads

Sighting = tuple[int, tuple[int, ...], Face]  # a frame's index, its shape, and the face in it


def _faces_in_space(
    landmarks: Iterator[np.ndarray], shape: tuple[int, ...]
) -> Iterator[np.ndarray]:
    """A track in its camera's space, in chunks [F, 478, 3] that are smoothed as one."""
    held: list[np.ndarray] = []
    done = 0  # of the frames held, those that were in the chunk before
    reference = None
    while True:
        held += itertools.islice(landmarks, done + CHUNK_FRAMES + MARGIN - len(held))
        is_last = len(held) < done + CHUNK_FRAMES + MARGIN
        _, in_crop = frame_track(np.stack(held), shape)
        chunk = in_crop[done : None if is_last else done + CHUNK_FRAMES]
        reference = mean_face(chunk) if reference is None else reference
        yield unproject(chunk, reference)
        if is_last:
            return
        held = held[-2 * MARGIN :]
        done = MARGIN


def retarget(
    sightings: Iterable[Sighting], rig: Rig, expression: np.ndarray | None, pose: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each sighting's frame index, expression [E] and pose [3, 4]: the photo's, plus its changes.

    A track is measured from its frame most like the photo, so closed lips stay closed, and from
    its mean position. Until those are known, its frames wait in a file.
    Without the photo's `expression`, the driver's is taken as it is.
    """
    for _, track in itertools.groupby(sightings, lambda sighting: sighting[2].track):
        first = next(track)
        start, shape, _ = first
        landmarks = (face.landmarks for _, _, face in itertools.chain([first], track))
        anchor = np.full(rig.expression_basis.shape[-1], np.inf)
        position_sum = np.zeros(3)
        frames = 0
        with tempfile.TemporaryFile() as file:
            for faces in _faces_in_space(landmarks, shape):
                _, expressions, poses = fit_expressions(rig, faces)
                if expression is not None:
                    candidates = np.vstack([anchor, expressions])
                    anchor = candidates[np.linalg.norm(candidates - expression, axis=1).argmin()]
                position_sum += poses[:, :, 3].sum(0)
                frames += len(faces)
                np.save(file, expressions)
                np.save(file, poses)
            file.seek(0)
            index = start
            while index < start + frames:
                expressions = np.load(file) + (0 if expression is None else expression - anchor)
                poses = np.load(file)
                poses[:, :, 3] += pose[:, 3] - position_sum / frames
                yield from zip(itertools.count(index), expressions, poses)
                index += len(poses)


def follow_driver(
    video: Path, rig: Rig, expression: np.ndarray | None, pose: np.ndarray, landmarker: Path
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """An expression and a pose for each frame, from its largest face. A lost face holds still."""
    fps = media.frame_rate(video)
    followed = follow_faces(media.read_frames(video, fps), fps, landmarker, max_faces=1)
    sightings = (
        (index, frame.shape, faces[0]) for index, (frame, faces) in enumerate(followed) if faces
    )
    shown = 0
    held = None
    for index, new_expression, new_pose in retarget(sightings, rig, expression, pose):
        yield from itertools.repeat(held or (new_expression, new_pose), index - shown)
        held = new_expression, new_pose
        yield held
        shown = index + 1
    if held is None:
        raise BadFile(video, "no face found")
    yield from itertools.repeat(held, media.count_frames(video, fps) - shown)
