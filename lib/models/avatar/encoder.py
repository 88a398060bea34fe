"""DINOv2, as both avatar models use it."""

from typing import Any

import torch
from torch import Tensor

from ...errors import require
from ...schemas.avatar import AvatarConfig, AvatarModelConfig
from ..pretrained import load_pretrained


def load_encoder(cfg: AvatarConfig, device: torch.device) -> Any:
    """None, if the config names none."""
    if not cfg.model.encoder:
        return None
    from transformers import Dinov2Model, logging

    logging.disable_progress_bar()
    return load_pretrained(Dinov2Model, cfg.model.encoder, "model.encoder", device_map=device)


def prepare_encoder(encoder: Any, cfg: AvatarModelConfig) -> int:
    """Sets which of its weights learn, and returns the width of its tokens."""
    depth = encoder.config.num_hidden_layers
    deepest = max(cfg.encoder_layers)
    require(deepest < depth, f"model.encoder_layers must be below the encoder's depth, {depth}")
    encoder.requires_grad_(cfg.train_encoder)
    for unused in (encoder.embeddings.mask_token, *encoder.encoder.layer[deepest + 1 :]):
        unused.requires_grad_(False)
    if cfg.gradient_checkpointing and cfg.train_encoder:
        enable = getattr(encoder.train(), "activation_checkpointing_enable", None)
        enable = enable or encoder.gradient_checkpointing_enable  # its older name
        enable({"use_reentrant": False})
    return len(cfg.encoder_layers) * encoder.config.hidden_size


def image_tokens(encoder: Any, pixels: Tensor, layers: list[int]) -> Tensor:
    """[B, patches, width], from images with ImageNet's scaling."""
    states = encoder(pixels, output_hidden_states=True).hidden_states[1:]
    return torch.cat([encoder.layernorm(states[n])[:, 1:] for n in layers], -1)
