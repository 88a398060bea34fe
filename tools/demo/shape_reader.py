"""Reads colour, shape and direction back from a clip's pixels. Nothing here is learned."""

import numpy as np

from .shapes import (
    BACKGROUND,
    COLOURS,
    DIRECTIONS,
    RADII,
    SHAPES,
    SIZE,
    SPEEDS,
    Attributes,
    coverage,
)

UNREADABLE = ""
MIN_AREA = 20  # pixels; the smallest drawn shape has about 90
MAX_COLOUR_ERROR = 70  # a distance in RGB; the nearest two colours are 160 apart
MIN_OVERLAP = 0.7  # intersection over union with the best template
MIN_STEP = SPEEDS[0] / 4  # pixels forward, from each frame to the next
MAX_DRIFT = 0.5  # sideways, as a share of the way forward
TEMPLATE_RADII = np.arange(RADII[0] - 1, RADII[1] + 1.1, 0.5)


def _unanimous(answers: list[str]) -> str:
    return answers[0] if len(set(answers)) == 1 else UNREADABLE


def _colour(pixels: np.ndarray) -> str:
    """Of a shape's pixels [N, 3]."""
    errors = {
        name: np.median(np.linalg.norm(pixels - rgb, axis=1)) for name, rgb in COLOURS.items()
    }
    error, name = min((error, name) for name, error in errors.items())
    return name if error <= MAX_COLOUR_ERROR else UNREADABLE


def _shape(mask: np.ndarray, centre: np.ndarray) -> str:
    overlaps = []
    for name in SHAPES:
        for radius in TEMPLATE_RADII:
            template = coverage(name, centre[None], radius)[0]
            overlap = np.minimum(mask, template).sum() / np.maximum(mask, template).sum()
            overlaps.append((overlap, name))
    overlap, name = max(overlaps)
    return name if overlap >= MIN_OVERLAP else UNREADABLE


def _direction(centres: np.ndarray) -> str:
    steps = np.diff(centres, axis=0)  # [frames - 1, xy]
    for name, (x, y) in DIRECTIONS.items():
        forward = steps @ (x, y)
        sideways = steps @ (y, x)
        if forward.min() >= MIN_STEP and abs(sideways).sum() <= MAX_DRIFT * forward.sum():
            return name
    return UNREADABLE


def read_attributes(frames: np.ndarray) -> Attributes:
    """Of uint8 [T, SIZE, SIZE, 3]. An attribute that is not clear in every frame is UNREADABLE."""
    # Every colour's brightest channel is about 200 above the background. Faint haze is left out.
    masks = np.clip((frames.max(3) - (BACKGROUND + 40.0)) / 120, 0, 1)  # [T, H, W]
    solid = masks > 0.9
    if solid.sum((1, 2)).min() < MIN_AREA:
        return Attributes(UNREADABLE, UNREADABLE, UNREADABLE)
    moments = np.stack([masks.sum(1), masks.sum(2)], 1) @ np.arange(SIZE)
    centres = moments / masks.sum((1, 2))[:, None]  # [T, xy]
    return Attributes(
        _unanimous([_colour(frame[inside]) for frame, inside in zip(frames, solid, strict=True)]),
        _unanimous([_shape(mask, centre) for mask, centre in zip(masks, centres, strict=True)]),
        _direction(centres),
    )


def accuracy(clips: np.ndarray, expected: list[Attributes]) -> dict[str, float]:
    """The share of clips that have each attribute right, and under "all", all three at once."""
    right = np.array([read_attributes(clip) for clip in clips]) == np.array(expected)  # [clips, 3]
    shares = dict(zip(Attributes._fields, right.mean(0).tolist(), strict=True))
    return shares | {"all": float(right.all(1).mean())}
