"""The frozen VAE and T5 round the diffusion transformer. Each is loaded when first needed."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ...errors import require
from ...files import read_json
from ...schemas.dit import DiTConfig
from ..pretrained import load_pretrained, load_vae, pretrained_file, vae_stride
from .stdit import Sizes

PIXELS_AT_ONCE = 64 * 256 * 256  # through the VAE


def _identity(name: str, config_file: Path) -> Any:
    """Changes when the model does: a folder's files, or the hub's commit."""
    if not os.path.isdir(name):
        return name, config_file.parent.name
    files = sorted(path for path in Path(name).iterdir() if path.is_file())
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]


class Encoders:
    def __init__(self, cfg: DiTConfig, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AutoTokenizer

        self.cfg = cfg.encoders
        self.device = device
        data = cfg.data
        self.dtype = dtype if dtype == torch.bfloat16 else torch.float32  # T5 overflows in fp16
        vae_file = pretrained_file(self.cfg.vae, "config.json", "encoders.vae")
        text_file = pretrained_file(self.cfg.text, "config.json", "encoders.text")
        vae = read_json(vae_file)
        text = read_json(text_file)
        require("latent_channels" in vae, f"encoders.vae: {self.cfg.vae} is not an AutoencoderKL")
        require("d_model" in text, f"encoders.text: {self.cfg.text} is not a T5")
        self.scale = vae.get("scaling_factor", 0.18215)
        stride = vae_stride(vae)
        require(
            data.height % stride == data.width % stride == 0,
            f"data.height and data.width must be multiples of the VAE's stride, {stride}",
        )
        latent = (
            vae["latent_channels"],
            data.num_frames,
            data.height // stride,
            data.width // stride,
        )
        self.sizes = Sizes(latent, (self.cfg.max_tokens, text["d_model"]))
        self.frames_at_once = max(PIXELS_AT_ONCE // (data.height * data.width), 1)
        self.tokenizer = load_pretrained(AutoTokenizer, self.cfg.text, "encoders.text")
        self.vae_identity = _identity(self.cfg.vae, vae_file), str(self.dtype)
        text_settings = self.cfg.max_tokens, self.cfg.normalise_text, str(self.dtype)
        self.text_identity = _identity(self.cfg.text, text_file), text_settings

    @functools.cached_property
    def vae(self) -> Any:
        vae = load_vae(self.cfg.vae, "encoders.vae").type(self.dtype)
        return vae.to(self.device, memory_format=torch.channels_last)

    @functools.cached_property
    def t5(self) -> Any:
        from transformers import T5EncoderModel, logging

        logging.set_verbosity_error()  # or it lists the decoder's weights as unused
        logging.disable_progress_bar()
        model = load_pretrained(T5EncoderModel, self.cfg.text, "encoders.text", dtype=self.dtype)
        return model.to(self.device).requires_grad_(False)

    def unload(self) -> None:
        for name in ("vae", "t5"):
            vars(self).pop(name, None)

    def tokenize(self, caption: str) -> tuple[Tensor, Tensor]:
        """Token numbers and a bool mask, both [max_tokens]."""
        options = {"max_length": self.cfg.max_tokens, "padding": "max_length", "truncation": True}
        encoded = self.tokenizer(caption, **options)
        return torch.tensor(encoded["input_ids"]), torch.tensor(encoded["attention_mask"]).bool()

    @torch.no_grad()
    def embed(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """[B, max_tokens] to [B, max_tokens, channels]."""
        with torch.autocast(self.device.type, enabled=False):
            text = self.t5(tokens.to(self.device), mask.to(self.device)).last_hidden_state
        return F.layer_norm(text, text.shape[-1:]) if self.cfg.normalise_text else text

    @torch.no_grad()
    def encode(self, frames: Tensor) -> Tensor:
        """uint8 [..., H, W, 3] to each frame's scaled mean and deviation [..., 2C, h, w]."""
        moments = []
        with torch.autocast(self.device.type, enabled=False):
            for chunk in frames.flatten(0, -4).split(self.frames_at_once):
                pixels = chunk.to(self.device).permute(0, 3, 1, 2) / 127.5 - 1
                posterior = self.vae.encode(pixels.to(self.dtype)).latent_dist
                moments.append(self.scale * torch.cat([posterior.mean, posterior.std], 1))
        return torch.cat(moments).unflatten(0, frames.shape[:-3])

    @torch.no_grad()
    def decode(self, latents: Tensor) -> np.ndarray:
        """[C, T, h, w] to uint8 [T, H, W, 3]."""
        chunks = (latents / self.scale).to(self.dtype).transpose(0, 1).split(self.frames_at_once)
        with torch.autocast(self.device.type, enabled=False):
            pixels = torch.cat([self.vae.decode(chunk).sample for chunk in chunks]).float()
        frames = (127.5 * (pixels + 1)).round().clamp(0, 255).byte()
        return rearrange(frames, "t c h w -> t h w c").cpu().numpy()

    def inputs(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """A batch's posterior draw [B, C, T, h, w] and its text, from the cache or the encoders."""
        moments = batch["moments"] if "moments" in batch else self.encode(batch["frames"])
        text = batch["text"] if "text" in batch else self.embed(batch["tokens"], batch["mask"])
        mean, std = moments.float().transpose(1, 2).chunk(2, 1)
        return mean + std * batch["posterior_noise"], text.float()
