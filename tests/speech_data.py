"""Drawn heads that hum louder as their mouths open, a random Whisper, and an avatar's rig."""

import shutil
from pathlib import Path

import numpy as np
import torch

from lib.faces.clips import write_clip
from tools.demo import heads

AVATAR = Path(__file__).parent / "fixtures/version-1/runs/avatar/export"  # of such heads


def hum(openings):
    """For openings from 0 to 1, one a frame."""
    loudness = (0.5 * 30.0 ** (np.asarray(openings) - 1)).repeat(640)
    phase = 2 * np.pi * 200 * np.arange(len(loudness)) / 16000
    return (loudness * sum(np.sin(n * phase) / n for n in range(1, 30)) / 2).astype("f4")


def write_humming_head(stem, rng, mute=False):
    crops, landmarks = heads.talking_head(rng, 16)
    gaps = np.linalg.norm(landmarks[:, 14] - landmarks[:, 13], axis=1)
    held = np.arange(len(crops)).repeat(2)
    audio = None if mute else hum(gaps[held] / gaps.max())
    write_clip(str(stem), [crops[n] for n in held], landmarks[held], heads.triangles(), audio)


def write_speech_data(folder):
    from transformers import WhisperConfig, WhisperModel

    rng = np.random.default_rng(0)
    for split, count in (("train", 8), ("val", 3)):
        for index in range(count):
            write_humming_head(folder / split / f"{index:03d}", rng)
    shutil.copytree(AVATAR, folder / "avatar")
    torch.manual_seed(0)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16}
    parts = {f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in sizes.items()}
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    config = WhisperConfig(vocab_size=4, d_model=16, init_std=0.2, **parts, **tokens)
    WhisperModel(config).save_pretrained(folder / "whisper")
