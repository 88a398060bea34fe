"""Short tunes of plucked notes."""

from pathlib import Path

import numpy as np

from lib import media

RATE = 16000
SECONDS = 2
NOTES = 8


def tune(rng: np.random.Generator) -> np.ndarray:
    times = np.arange(SECONDS * RATE) / RATE
    audio = rng.normal(0, 0.002, len(times))
    for start in np.sort(rng.uniform(0, SECONDS, NOTES)) - 0.2:
        age = np.maximum(times - start, 0)
        pitch = 110 * 2 ** (rng.integers(24) / 12)
        for harmonic in range(1, 6):
            decay = np.exp(-2 * harmonic * age) / harmonic
            audio += 0.15 * decay * np.sin(2 * np.pi * harmonic * pitch * age)
    return audio


def write(folder: Path, count: int, rng: np.random.Generator) -> None:
    for index in range(count):
        media.write_audio(folder / f"{index:03d}.wav", [tune(rng)[None]], RATE, 1)
