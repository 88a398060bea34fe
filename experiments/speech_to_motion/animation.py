"""A head that speaks: the model's expressions, a mouth that closes in silence, blinks and sway."""

import itertools
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from scipy.signal import periodogram
from scipy.spatial.transform import Rotation
from torch import Tensor

from lib import media
from lib.faces.clips import SAMPLE_RATE, SAMPLES_PER_FRAME
from lib.faces.geometry import EYES, LIPS
from lib.faces.landmark_rig import NECK_PIVOT
from lib.faces.tracking import FPS
from lib.inference.head import Head
from lib.media.streaming import apply_in_chunks

from .model import SpeechToMotion

# A frame is voiced if it stands out from the quietest one near it, and is not far below the peak.
NEAR = 2 * FPS
ABOVE_QUIETEST_DB = 12
BELOW_LOUDEST_DB = 25  # a breath is quieter
FLOOR_DB = -80
VOICE_HZ = (150, 4000)  # without hum and hiss
LEAD = 5  # frames for which lips move before a sound, and after it
CLOSING = 2  # half of the frames that the mouth takes to close
BLINK = (0.5, 1.0, 0.8, 0.4, 0.15)  # how far the eyes are shut, frame by frame
BLINK_SECONDS = (2, 5)  # from one to the next
SWAY_DEGREES = np.array([1.5, 2.0, 0.8])  # at most: nod, turn and tilt
SWAY_HZ = (0.08, 0.45)
SWAY_WAVES = 3
RIDGE = 1e-3
STRENGTH = 1.5  # a regression hedges between speakers, so it moves less than any of them


def _voiced(wave: Tensor) -> Tensor:
    """[samples] to [frames], from 0 in silence to 1 in speech."""
    samples = np.pad(wave.numpy(), (0, -len(wave) % SAMPLES_PER_FRAME), "reflect")
    hertz, power = periodogram(
        samples.reshape(-1, SAMPLES_PER_FRAME), SAMPLE_RATE, "hann", scaling="spectrum"
    )
    low, high = VOICE_HZ
    level = 10 * np.log10(power[:, (low <= hertz) & (hertz <= high)].sum(1) + 10 ** (FLOOR_DB / 10))
    quietest = ndimage.minimum_filter1d(level, 2 * NEAR + 1)
    loudest = ndimage.maximum_filter1d(level, 2 * NEAR + 1)
    voiced = level > np.maximum(quietest + ABOVE_QUIETEST_DB, loudest - BELOW_LOUDEST_DB)
    widened = ndimage.maximum_filter1d(voiced.astype(float), 2 * (LEAD - CLOSING) + 1)
    return torch.from_numpy(ndimage.uniform_filter1d(widened, 2 * CLOSING + 1))


def voice_activity(pieces: Iterable[Tensor]) -> Iterator[float]:
    """For each frame of speech in pieces [samples]."""
    context = (NEAR + LEAD) * SAMPLES_PER_FRAME
    for chunk in apply_in_chunks(_voiced, pieces, context, context, Fraction(1, SAMPLES_PER_FRAME)):
        yield from chunk.tolist()


def blinks(rng: np.random.Generator) -> Iterator[float]:
    while True:
        yield from itertools.repeat(0.0, int(FPS * rng.uniform(*BLINK_SECONDS)))
        yield from BLINK


def sway(pose: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Poses [3, 4] that start at `pose`, and turn slowly about the neck."""
    hertz = rng.uniform(*SWAY_HZ, (SWAY_WAVES, 3))
    signs = rng.choice([-1, 1], (SWAY_WAVES, 3))
    for index in itertools.count():
        angles = SWAY_DEGREES * (signs * np.sin(2 * np.pi * hertz * index / FPS)).mean(0)
        turn = Rotation.from_rotvec(angles, degrees=True).as_matrix()
        shift = pose[:, :3] @ (NECK_PIVOT - turn @ NECK_PIVOT)
        yield np.column_stack([pose[:, :3] @ turn, pose[:, 3] + shift])


class Gaps:
    """How far a head's lips and eyelids are apart, and the least expression that changes that."""

    def __init__(self, head: Head) -> None:
        pairs = [pair for edges in (LIPS, *EYES) for pair in list(zip(*edges, strict=True))[1:-1]]
        upper, lower = np.array(pairs).T
        basis = head.rig.expression_basis.double().numpy()
        self.of_lips = np.isin(upper, LIPS[0])
        self.neutral = head.neutral[lower, 1] - head.neutral[upper, 1]  # [G]
        self.slopes = basis[lower, 1] - basis[upper, 1]  # [G, E]
        gram = self.slopes @ self.slopes.T
        self.inverse = self.slopes.T @ np.linalg.inv(gram + RIDGE * np.eye(len(gram)))

    def at(self, expression: np.ndarray) -> np.ndarray:
        return self.neutral + self.slopes @ expression

    def narrowed(self, expression: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """With each gap less this share of itself."""
        return expression - self.inverse @ (shares * self.at(expression))


def speak(
    model: SpeechToMotion, head: Head, voice: Path, seed: int = 0, strength: float = STRENGTH
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each frame's expression [E] and pose [3, 4], for `head.render`."""

    def speech() -> Iterator[Tensor]:
        return (torch.from_numpy(piece[0]) for piece in media.stream_audio(voice, SAMPLE_RATE, 1))

    # Rigs' bases are orthonormal over the same landmarks, so any head can take these expressions.
    to_head = np.tensordot(head.rig.expression_basis, model.basis.cpu(), ([0, 1], [0, 1]))
    gaps = Gaps(head)
    rest = gaps.narrowed(head.expression, gaps.of_lips)  # the photo's mouth may be open
    changes = (change for chunk in model.follow(speech()) for change in chunk.numpy(force=True))
    eyes = blinks(np.random.default_rng([seed, 0]))
    poses = sway(head.pose, np.random.default_rng([seed, 1]))
    for change, voiced in zip(changes, voice_activity(speech()), strict=True):
        expression = rest + strength * voiced * to_head @ change
        crossed = gaps.at(expression) < 0
        yield gaps.narrowed(expression, np.where(gaps.of_lips, crossed, next(eyes))), next(poses)
