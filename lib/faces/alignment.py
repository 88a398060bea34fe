"""LatentSync's face crop: eyebrows and nose at fixed places, squeezed to a square."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from .. import media
from .tracking import Track

CROP_SIZE = 256
CANVAS = (75, 100)  # width, height
ANCHOR_LANDMARKS = ([70, 63, 105, 66, 107], [300, 293, 334, 296, 336], [1, 4, 5, 195])
ANCHORS = np.array([17 + 20j, 58 + 20j, 37.5 + 40j])  # eyebrows and nose on the canvas, as x + iy
SMOOTHING = 1.5  # frames; the deviation of a Gaussian


def anchor_points(track: Track) -> np.ndarray:
    """The eyebrows and nose in each frame, smoothed over time: complex [frames, 3]."""
    points = track.landmarks[..., 0] + 1j * track.landmarks[..., 1]
    anchors = np.stack([points[:, group].mean(1) for group in ANCHOR_LANDMARKS], axis=1)
    kernel = np.exp(-0.5 * (np.arange(-4, 5) / SMOOTHING) ** 2)
    padded = np.pad(anchors, ((4, 4), (0, 0)), mode="edge")
    return np.apply_along_axis(np.convolve, 0, padded, kernel / kernel.sum(), "valid")


def crop_face(frame: np.ndarray, anchors: np.ndarray, size: int) -> np.ndarray:
    # Least-squares similarity from canvas to frame: z -> turn * z + shift.
    centred = ANCHORS - ANCHORS.mean()
    turn = np.vdot(centred, anchors) / np.vdot(centred, centred)
    shift = anchors.mean() - turn * ANCHORS.mean()
    # An affine warp does not filter, so a large face is warped large and then averaged down.
    factor = max(round(abs(turn) * CANVAS[1] / size), 1)
    side = size * factor
    right = turn * CANVAS[0] / side
    down = 1j * turn * CANVAS[1] / side
    matrix = (right.real, down.real, shift.real, right.imag, down.imag, shift.imag)
    crop = Image.fromarray(frame).transform(
        (side, side),
        Image.Transform.AFFINE,
        matrix,
        Image.Resampling.BILINEAR,
        fillcolor=(127,) * 3,
    )
    return np.asarray(crop.reduce(factor))


def aligned_frames(path: Path, fps: float, track: Track, size: int) -> Iterator[np.ndarray]:
    frames = itertools.islice(media.read_frames(path, fps, track.start), len(track))
    for frame, anchors in zip(frames, anchor_points(track), strict=True):
        yield crop_face(frame, anchors, size)
