"""From uint8 frames on the device to the visual encoder's input."""

import torch
from einops import rearrange
from torch import Tensor

from ...schemas.syncnet import SyncNetConfig
from ..pretrained import load_vae, vae_stride

VAE_CHUNK = 64  # frames encoded at once


class FrameStacker:
    def __init__(self, cfg: SyncNetConfig, device: torch.device) -> None:
        self.lower_half = cfg.data.lower_half
        self.vae = None
        self.channels_last = cfg.run.channels_last
        channels = 3
        side = cfg.data.resolution
        if cfg.data.latent_space:
            self.vae = load_vae(cfg.model.vae, "model.vae").to(device)
            channels = self.vae.config.latent_channels
            side = side // vae_stride(self.vae.config)
        height = side - side // 2 if self.lower_half else side
        self.shape = (cfg.data.num_frames * channels, height, side)

    @torch.no_grad()
    def __call__(self, frames: Tensor, windows: Tensor) -> Tensor:
        """uint8 [clips, frames, H, W, 3] and indices [clips, K, F] to [clips x K, *self.shape]."""
        if self.vae is not None:
            pixels = rearrange(frames, "b n h w c -> (b n) c h w").split(VAE_CHUNK)
            means = [self.vae.encode(chunk / 127.5 - 1).latent_dist.mean for chunk in pixels]
            latents = torch.cat(means)[:, :, -self.shape[1] :] * self.vae.config.scaling_factor
            frames = rearrange(latents, "(b n) c h w -> b n h w c", b=len(frames))
        clips = torch.arange(len(frames), device=frames.device)[:, None, None]
        stacked = rearrange(frames[clips, windows], "b k f h w c -> (b k) h w (f c)")
        stacked = stacked.permute(0, 3, 1, 2)  # channels-last in memory
        if not self.channels_last:
            stacked = stacked.contiguous()
        return stacked.div(127.5).sub_(1) if self.vae is None else stacked
