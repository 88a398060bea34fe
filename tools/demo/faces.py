"""Cartoon faces whose mouths open with the loudness of their audio and widen with its pitch."""

from pathlib import Path

import numpy as np

from lib import media

FPS = 25
RATE = 16000
FRAMES = 60
SIZE = 64


def _wander(rng: np.random.Generator, times: np.ndarray) -> np.ndarray:
    """A value in [0, 1] that takes a new direction about eight times a second."""
    knots = np.cumsum(rng.uniform(0.08, 0.2, 50)) - 0.2
    return np.interp(times, knots, rng.random(len(knots)))


def talking_face(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Frames [FRAMES, SIZE, SIZE, 3] and their audio."""
    times = np.arange(FRAMES * RATE // FPS) / RATE
    loudness = _wander(rng, times)
    pitch = _wander(rng, times)
    phase = 2 * np.pi * np.cumsum(200 * 4**pitch) / RATE
    audio = 0.3 * 100 ** (loudness - 1) * sum(np.sin(n * phase) / n for n in range(1, 6))

    y, x = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j] + rng.uniform(-0.05, 0.05, (2, 1, 1))
    face = np.where(
        (x**2 + y**2 < 0.9)[..., None], rng.uniform(150, 250, 3), rng.uniform(0, 255, 3)
    )
    face[(np.abs(x) - 0.35) ** 2 + (y + 0.3) ** 2 < 0.012] = 20
    opening, width = (v[RATE // FPS // 2 :: RATE // FPS, None, None] for v in (loudness, pitch))
    mouth = (x / (0.2 + 0.35 * width)) ** 2 + ((y - 0.45) / (0.04 + 0.3 * opening)) ** 2 < 1
    return np.where(mouth[..., None], (70, 10, 20), face).astype(np.uint8), audio


def write(folder: Path, count: int, rng: np.random.Generator) -> None:
    for index in range(count):
        frames, audio = talking_face(rng)
        media.write_video(folder / f"{index:03d}.mp4", frames, FPS, audio, RATE)
