"""Captioned videos of moving shapes, and a tiny VAE and T5 that need no download."""

import csv
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from lib import media

SIZE = 32
FRAMES = 4
COLOURS = {"red": (230, 50, 40), "green": (60, 210, 80), "blue": (60, 110, 250)}
DIRECTIONS = {"to the left": (-1, 0), "to the right": (1, 0), "up": (0, -1), "down": (0, 1)}
VAE_STEPS_PER_FILE = 5


def moving_ball(rng: np.random.Generator) -> tuple[np.ndarray, str]:
    colour = rng.choice(list(COLOURS))
    direction = rng.choice(list(DIRECTIONS))
    # From the middle: a demo is too short to tell a path across from the same path backwards.
    travel = np.linspace(0, 9, FRAMES)[:, None] * DIRECTIONS[direction]
    centres = SIZE / 2 + rng.uniform(-2, 2, 2) + travel  # [frames, xy]
    y, x = np.mgrid[:SIZE, :SIZE]
    distances = np.hypot(x - centres[:, 0, None, None], y - centres[:, 1, None, None])
    frames = 20 + np.clip(6.5 - distances, 0, 1)[..., None] * (np.array(COLOURS[colour]) - 20)
    return frames.astype(np.uint8), f"a {colour} ball moves {direction}"


def write_t5(folder: Path, captions: list[str], **sizes: int | str) -> None:
    """Random weights, which still tell words apart, and a tokenizer of whole words."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast, T5Config, T5EncoderModel, logging

    logging.disable_progress_bar()
    words = ["<pad>", "</s>", "<unk>", *sorted(set(" ".join(captions).split()))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)
    T5EncoderModel(T5Config(vocab_size=len(words), **sizes)).save_pretrained(folder)


def write_vae(folder: Path, steps: int, rng: np.random.Generator) -> None:
    """Briefly trained on new drawings, so that samples can be looked at."""
    from diffusers import AutoencoderKL

    blocks = ["DownEncoderBlock2D"] * 3, ["UpDecoderBlock2D"] * 3
    vae = AutoencoderKL(
        3, 3, *blocks, [8, 16, 16], norm_num_groups=2, mid_block_add_attention=False
    )
    optimizer = torch.optim.Adam(vae.parameters(), 3e-3)
    for _ in range(steps):
        frames = np.stack([moving_ball(rng)[0][n % FRAMES] for n in range(6)])
        pixels = torch.from_numpy(frames).permute(0, 3, 1, 2) / 127.5 - 1
        posterior = vae.encode(pixels).latent_dist
        loss = F.mse_loss(vae.decode(posterior.sample()).sample, pixels)
        (loss + 1e-6 * posterior.kl().mean()).backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    vae.register_to_config(scaling_factor=1 / posterior.mean.std().item())
    vae.save_pretrained(folder)


def write(folder: Path, count: int, rng: np.random.Generator) -> None:
    rows = []
    for index in range(count):
        frames, caption = moving_ball(rng)
        rows.append((f"{folder.name}/{index:03d}.mp4", caption))
        media.write_video(folder.parent / rows[-1][0], frames, 4)
    with open(folder.with_suffix(".csv"), "w", newline="") as file:
        csv.writer(file).writerows(rows)
    if folder.name == "train":
        torch.manual_seed(0)
        captions = ["a ball moves", *COLOURS, *DIRECTIONS]
        write_t5(
            folder.parent / "t5", captions, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2
        )
        write_vae(folder.parent / "vae", VAE_STEPS_PER_FILE * count, rng)
