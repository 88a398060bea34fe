"""Captioned videos of moving shapes, and a tiny VAE and T5 that need no download."""

import csv
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from lib import media

SIZE = 32
FRAMES = 4
BACKGROUND = 20
RADII = (7.0, 9.0)  # pixels
SPEEDS = (2.0, 3.0)  # pixels a frame
MAX_OFFSET = 3.0  # pixels from the frame's centre to the middle of the path, along each axis
# How far a point is outside each shape of radius 1, whose centre of mass is the origin.
SHAPES = {
    "ball": lambda x, y: np.hypot(x, y) - 1,
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.75) - 0.25,
    "cross": lambda x, y: np.maximum(np.minimum(abs(x), abs(y)) - 0.3, np.hypot(x, y) - 1.1),
    "triangle": lambda x, y: np.maximum(y, abs(x) * 3**0.5 / 2 - y / 2) - 0.6,
}
COLOURS = {
    "red": (230, 50, 40),
    "green": (60, 210, 80),
    "blue": (60, 110, 250),
    "yellow": (230, 210, 50),
}
DIRECTIONS = {"to the left": (-1, 0), "to the right": (1, 0), "up": (0, -1), "down": (0, 1)}
MAX_VAE_STEPS = 960
INITIAL_LOG_VARIANCE = -8
DECODER_NOISE = 0.15  # in training, so that the decoder does not magnify a sample's small errors


class Attributes(NamedTuple):
    colour: str
    shape: str
    direction: str

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.shape} moves {self.direction}"


COMBINATIONS = [Attributes(*each) for each in itertools.product(COLOURS, SHAPES, DIRECTIONS)]
# A Latin square: each colour and shape is never seen moving in one of the four directions.
HELD_OUT = [
    Attributes(colour, shape, list(DIRECTIONS)[(row + column) % len(DIRECTIONS)])
    for row, colour in enumerate(COLOURS)
    for column, shape in enumerate(SHAPES)
]
SEEN = [each for each in COMBINATIONS if each not in HELD_OUT]


def coverage(shape: str, centres: np.ndarray, radius: float) -> np.ndarray:
    """How much of each pixel [frames, H, W] the shape covers, at centres [frames, xy]."""
    y, x = np.mgrid[:SIZE, :SIZE]
    x = (x - centres[:, 0, None, None]) / radius
    y = (y - centres[:, 1, None, None]) / radius
    return np.clip(0.5 - radius * SHAPES[shape](x, y), 0, 1)


def draw(attributes: Attributes, rng: np.random.Generator) -> np.ndarray:
    """uint8 [FRAMES, SIZE, SIZE, 3], at a random size, speed and place."""
    radius = rng.uniform(*RADII)
    velocity = rng.uniform(*SPEEDS) * np.array(DIRECTIONS[attributes.direction])
    path = (np.arange(FRAMES)[:, None] - (FRAMES - 1) / 2) * velocity  # [frames, xy]
    middle = (SIZE - 1) / 2
    room = np.minimum(middle - 1.15 * radius - abs(path[0]), MAX_OFFSET)  # it stays in view
    centres = middle + rng.uniform(-room, room) + path
    colour = np.array(COLOURS[attributes.colour]) - BACKGROUND
    covered = coverage(attributes.shape, centres, radius)
    return (BACKGROUND + covered[..., None] * colour).astype(np.uint8)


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
    """Briefly trained on single frames of new drawings. Its latent is close to a thumbnail."""
    from diffusers import AutoencoderKL

    blocks = ["DownEncoderBlock2D"] * 3, ["UpDecoderBlock2D"] * 3
    vae = AutoencoderKL(
        3,
        3,
        *blocks,
        [8, 16, 16],
        latent_channels=3,
        norm_num_groups=2,
        mid_block_add_attention=False,
    )
    # The default, 0, drowns the latent for much of so short a training.
    vae.quant_conv.bias.data[vae.config.latent_channels :] = INITIAL_LOG_VARIANCE
    optimizer = torch.optim.Adam(vae.parameters(), 4e-3, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        chosen = rng.choice(len(SEEN), 6)
        frames = np.stack([draw(SEEN[n], rng)[rng.integers(FRAMES)] for n in chosen])
        pixels = torch.from_numpy(frames).permute(0, 3, 1, 2) / 127.5 - 1
        posterior = vae.encode(pixels).latent_dist
        latents = posterior.sample()
        recon = vae.decode(latents + DECODER_NOISE * torch.randn_like(latents)).sample
        # Left free, so small a VAE gives some colours nearly the same latent.
        thumbnail = F.avg_pool2d(pixels - (BACKGROUND / 127.5 - 1), 4)
        (F.mse_loss(recon, pixels) + F.mse_loss(latents, thumbnail)).backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    vae.register_to_config(scaling_factor=1 / posterior.mean.std().item())
    vae.save_pretrained(folder)


def write(folder: Path, count: int, rng: np.random.Generator) -> None:
    """Training clips are of the seen combinations, and validation clips of the held-out ones."""
    training = folder.name == "train"
    combinations = itertools.cycle(SEEN if training else HELD_OUT)
    rows = []
    for index, attributes in zip(range(count), combinations, strict=False):
        rows.append((f"{folder.name}/{index:03d}.mp4", attributes.caption))
        media.write_video(folder.parent / rows[-1][0], draw(attributes, rng), 4)
    with open(folder.with_suffix(".csv"), "w", newline="") as file:
        csv.writer(file).writerows(rows)
    if training:
        torch.manual_seed(0)
        captions = [each.caption for each in COMBINATIONS]
        write_t5(
            folder.parent / "t5", captions, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2
        )
        write_vae(folder.parent / "vae", min(count, MAX_VAE_STEPS), rng)
