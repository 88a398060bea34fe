"""Wan's causal video VAE and UMT5, used as diffusers' WanPipeline uses them."""

import functools
import math
import os
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ...errors import require
from ...files import read_json
from ...manifest import Manifest
from ...schemas.dit import WAN_TOKENS, DiTConfig, Grid, Shape
from ..pretrained import MODEL_SUFFIXES, load_pretrained, model_manifest, pretrained_file
from .denoiser import Sizes
from .encoders import Encoders

KEY = "model.pretrained"
BYTES_READ = 1 << 24  # of each file; a pipeline has twenty, of 5 GB each


def _manifest(name: str, *parts: str) -> Manifest:
    """Of some of a pipeline's subfolders."""
    if not os.path.isdir(name):
        return model_manifest(name)
    files = [path for part in parts for path in sorted(Path(name, part).glob("[!.]*"))]
    return Manifest([bytes(f) for f in files if f.suffix in MODEL_SUFFIXES], budget=BYTES_READ)


class WanEncoders(Encoders):
    def __init__(self, cfg: DiTConfig, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AutoTokenizer

        super().__init__(cfg, device, dtype)
        self.name = name = cfg.model.pretrained
        index = pretrained_file(name, "model_index.json", KEY)
        pipeline = read_json(index) if index.exists() else {}
        require(
            "WanTransformer3DModel" in pipeline.get("transformer", ()),
            f"{KEY}: {name} is not a Wan pipeline in diffusers' layout, with model_index.json",
        )
        require(
            not any(pipeline.get("transformer_2", ())),
            f"{KEY}: {name} has two transformers, and only pipelines with one can be trained",
        )
        transformer = read_json(pretrained_file(name, "transformer/config.json", KEY))
        vae = read_json(pretrained_file(name, "vae/config.json", KEY))
        require(
            transformer["in_channels"] == vae["z_dim"],
            f"{KEY}: {name} takes an image in extra channels. Use a text-to-video pipeline, "
            "and diffusion.first_frame for image to video",
        )
        self.scheduler = read_json(pretrained_file(name, "scheduler/scheduler_config.json", KEY))
        self.takes_first_frame = pipeline.get("expand_timesteps", False)

        self.mean = torch.tensor(vae["latents_mean"], device=device)[:, None, None, None]
        self.std = torch.tensor(vae["latents_std"], device=device)[:, None, None, None]
        self.stride = vae.get("scale_factor_spatial", 8)  # Wan 2.1's configs leave these out
        frame_stride = vae.get("scale_factor_temporal", 4)
        _, *patch_sides = transformer["patch_size"]
        self.grid = Grid(self.stride * math.lcm(*patch_sides), frame_stride, causal=True)
        self.grid.check(cfg.data.shape, "data.")
        self.sizes = Sizes(self.latent_shape(cfg.data.shape), (WAN_TOKENS, transformer["text_dim"]))
        self.tokenizer = load_pretrained(AutoTokenizer, name, KEY, subfolder="tokenizer")

        revision = "" if os.path.isdir(name) else index.parent.name
        text_files = _manifest(name, "text_encoder", "tokenizer")
        self.manifests = {KEY: _manifest(name, "transformer", "vae", "text_encoder", "tokenizer")}
        self.vae_identity = _manifest(name, "vae").digest, revision
        self.text_identity = text_files.digest, revision, self.cfg.max_tokens

    @functools.cached_property
    def vae(self) -> Any:
        """In fp32, as diffusers advises."""
        from diffusers import AutoencoderKLWan

        vae = load_pretrained(AutoencoderKLWan, self.name, KEY, subfolder="vae")
        return vae.to(self.device).requires_grad_(False)

    @functools.cached_property
    def t5(self) -> Any:
        from transformers import UMT5EncoderModel

        return self._load_t5(UMT5EncoderModel, self.name, KEY, subfolder="text_encoder")

    @functools.cached_property
    def empty_caption(self) -> Tensor:
        text, _ = self.prompts([""])
        return text

    def latent_shape(self, shape: Shape) -> tuple[int, int, int, int]:
        frames = 1 + (shape.frames - 1) // self.grid.frames
        return len(self.mean), frames, shape.height // self.stride, shape.width // self.stride

    def clean(self, caption: str) -> str:
        from diffusers.pipelines.wan.pipeline_wan import prompt_clean

        return prompt_clean(caption)

    def embed(self, captions: list[str]) -> tuple[Tensor, Tensor]:
        text, mask = self._run_t5(self.t5, captions)
        padding = WAN_TOKENS - self.cfg.max_tokens
        return F.pad(text * mask[..., None], (0, 0, 0, padding)), F.pad(mask, (0, padding))

    def text(self, batch: dict[str, Any], dropped: Tensor | None = None) -> tuple[Tensor, Tensor]:
        text, mask = super().text(batch)
        if dropped is not None:
            text = self.empty_caption.where(dropped[:, None, None], text)
        return text, mask

    @torch.no_grad()
    def encode(self, frames: Tensor) -> Tensor:
        moments = []
        with torch.autocast(self.device.type, enabled=False):
            for clip in frames:
                pixels = rearrange(clip.to(self.device), "t h w c -> 1 c t h w") / 127.5 - 1
                posterior = self.vae.encode(pixels).latent_dist
                mean = (posterior.mean - self.mean) / self.std
                moments.append(torch.cat([mean, posterior.std / self.std], 1))
        return torch.cat(moments).transpose(1, 2)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            pixels = self.vae.decode((latents * self.std + self.mean)[None]).sample
        return (rearrange(pixels, "1 c t h w -> t c h w") + 1) / 2
