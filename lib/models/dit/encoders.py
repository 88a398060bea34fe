"""The frozen VAE and T5 round the diffusion transformer. Each is loaded when first needed."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import require
from ...files import read_json
from ...schemas.dit import DiTConfig
from ..pretrained import (
    load_pretrained,
    load_vae,
    model_manifest,
    pretrained_file,
    revision,
    vae_stride,
)
from .stdit import Sizes

PIXELS_AT_ONCE = 64 * 256 * 256  # through the VAE


def clean_caption(caption: str) -> str:
    """As PixArt-alpha and Open-Sora were trained: lower case, and no links, tags or file names."""
    from diffusers import PixArtAlphaPipeline

    for _ in range(2):
        caption = PixArtAlphaPipeline._clean_caption(PixArtAlphaPipeline, caption)
    return caption


class Encoders:
    def __init__(self, cfg: DiTConfig, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AutoTokenizer

        self.cfg = cfg.encoders
        self.device = device
        self.dtype = dtype if dtype == torch.bfloat16 else torch.float32  # T5 overflows in fp16
        vae = read_json(pretrained_file(self.cfg.vae, "config.json", "encoders.vae"))
        text = read_json(pretrained_file(self.cfg.text, "config.json", "encoders.text"))
        require("latent_channels" in vae, f"encoders.vae: {self.cfg.vae} is not an AutoencoderKL")
        require("d_model" in text, f"encoders.text: {self.cfg.text} is not a T5")
        self.scale = vae.get("scaling_factor", 0.18215)

        data = cfg.data
        stride = vae_stride(vae)
        require(
            data.height % stride == data.width % stride == 0,
            f"data.height and data.width must be multiples of the VAE's stride, {stride}",
        )
        volume = data.num_frames, data.height // stride, data.width // stride
        self.sizes = Sizes(
            (vae["latent_channels"], *volume), (self.cfg.max_tokens, text["d_model"])
        )
        self.frames_at_once = max(PIXELS_AT_ONCE // (data.height * data.width), 1)
        self.tokenizer = load_pretrained(AutoTokenizer, self.cfg.text, "encoders.text")

        vae_files = model_manifest(self.cfg.vae)
        text_files = model_manifest(self.cfg.text)
        self.manifests = {"encoders.vae": vae_files, "encoders.text": text_files}
        self.vae_identity = vae_files.digest, revision(self.cfg.vae)
        text_settings = self.cfg.max_tokens, self.cfg.normalise_text, self.cfg.clean_text
        self.text_identity = text_files.digest, revision(self.cfg.text), text_settings

    @functools.cached_property
    def vae(self) -> Any:
        vae = load_vae(self.cfg.vae, "encoders.vae").type(self.dtype)
        return vae.to(self.device, memory_format=torch.channels_last)

    @functools.cached_property
    def t5(self) -> Any:
        from transformers import T5EncoderModel, logging

        logging.set_verbosity_error()  # or it lists the decoder's weights as unused
        logging.disable_progress_bar()
        options = {"dtype": self.dtype, "device_map": self.device}  # no copy on the host
        model = load_pretrained(T5EncoderModel, self.cfg.text, "encoders.text", **options)
        return model.requires_grad_(False)

    def unload(self) -> None:
        for name in ("vae", "t5"):
            vars(self).pop(name, None)

    @torch.no_grad()
    def embed(self, captions: list[str]) -> tuple[Tensor, Tensor]:
        """Text [B, max_tokens, channels], and its bool mask [B, max_tokens]."""
        if self.cfg.clean_text:
            captions = [clean_caption(caption) for caption in captions]
        options = {"max_length": self.cfg.max_tokens, "padding": "max_length", "truncation": True}
        encoded = self.tokenizer(captions, return_tensors="pt", **options)
        tokens = encoded["input_ids"].to(self.device, non_blocking=True)
        mask = encoded["attention_mask"].bool().to(self.device, non_blocking=True)
        with torch.autocast(self.device.type, enabled=False):
            text = self.t5(tokens, mask).last_hidden_state
        return F.layer_norm(text, text.shape[-1:]) if self.cfg.normalise_text else text, mask

    @torch.no_grad()
    def encode(self, frames: Tensor) -> Tensor:
        """uint8 [..., H, W, 3] to each frame's scaled mean and std [..., 2C, h, w]."""
        moments = []
        with torch.autocast(self.device.type, enabled=False):
            for chunk in frames.flatten(0, -4).split(self.frames_at_once):
                pixels = chunk.to(self.device).permute(0, 3, 1, 2) / 127.5 - 1
                posterior = self.vae.encode(pixels.to(self.dtype)).latent_dist
                moments.append(self.scale * torch.cat([posterior.mean, posterior.std], 1))
        return torch.cat(moments).unflatten(0, frames.shape[:-3])

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """[C, T, h, w] to frames [T, 3, H, W] in 0 to 1."""
        chunks = (latents / self.scale).to(self.dtype).transpose(0, 1).split(self.frames_at_once)
        with torch.autocast(self.device.type, enabled=False):
            pixels = torch.cat([self.vae.decode(chunk).sample for chunk in chunks]).float()
        return ((pixels + 1) / 2).clamp(0, 1)

    def posterior(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """The latents' mean and std, each [B, C, T, h, w], from the cache or the VAE."""
        moments = batch["moments"] if "moments" in batch else self.encode(batch["frames"])
        mean, std = moments.float().transpose(1, 2).chunk(2, 1)
        return mean, std

    def text(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """As `embed` gives it, in fp32, from the cache or T5."""
        if "text" in batch:
            return batch["text"], batch["mask"]
        text, mask = self.embed(batch["caption"])
        return text.float(), mask
