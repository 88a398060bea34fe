"""The encoders and the denoiser that model.architecture names."""

import torch

from ...schemas.dit import DiTConfig
from .denoiser import Denoiser
from .encoders import Encoders, STDiTEncoders
from .stdit import STDiT
from .wan import Wan
from .wan_encoders import WanEncoders


def make_encoders(cfg: DiTConfig, device: torch.device, dtype: torch.dtype) -> Encoders:
    if cfg.model.architecture == "wan":
        return WanEncoders(cfg, device, dtype)
    return STDiTEncoders(cfg, device, dtype)


def make_denoiser(cfg: DiTConfig, encoders: Encoders, dtype: torch.dtype) -> Denoiser:
    """On the encoders' device. What is trained is fp32, and a frozen base has `dtype`."""
    if cfg.model.architecture == "wan":
        return Wan(cfg, encoders.sizes, encoders.device, dtype)
    with torch.device(encoders.device):
        return STDiT(cfg.model, encoders.sizes)
