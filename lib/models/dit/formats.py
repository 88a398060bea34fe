"""STDiT's weights as Open-Sora and PixArt-alpha store them, and its export."""

from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor

from ...config import to_yaml
from ...schemas.dit import DiTConfig
from ..pretrained import portable
from ..saved import (
    SavedModel,
    check_frozen_models,
    init_weights,
    probe,
    read_saved,
    reproduces,
    restore,
    write_export,
)
from .encoders import Encoders
from .stdit import STDiT


def _probed(model: STDiT, generator: torch.Generator) -> list[Tensor]:
    device = model.pos_embed.device
    latents = torch.randn(1, *model.sizes.latent, generator=generator).to(device)
    text = torch.randn(1, *model.sizes.text, generator=generator).to(device)
    mask = torch.ones(text.shape[:2], dtype=torch.bool, device=device)
    return [model(latents, torch.full([1], 500, device=device), text, mask, ~mask[:, 0])]


def describe_dit(cfg: DiTConfig, model: STDiT, encoders: Encoders) -> SavedModel:
    cfg = deepcopy(cfg)
    cfg.encoders.vae = portable(cfg.encoders.vae)
    cfg.encoders.text = portable(cfg.encoders.text)
    inputs = {key: manifest.digest for key, manifest in encoders.manifests.items()}
    card = {"kind": "dit", "probe": probe(model, _probed), "inputs": inputs}
    return SavedModel(to_yaml(cfg), model.state_dict(), card)


def load_dit(
    saved: SavedModel, device: torch.device, dtype: torch.dtype = torch.float32
) -> tuple[STDiT, Encoders]:
    """`dtype` is the encoders'."""
    cfg = saved.cfg(DiTConfig, "dit")
    encoders = Encoders(cfg, device, dtype)
    check_frozen_models(saved, encoders.manifests)
    with torch.device(device):
        model = STDiT(cfg.model, encoders.sizes)
    restore(model, saved, _probed)
    return model, encoders


def export_dit(folder: Path, saved: SavedModel, device: torch.device) -> None:
    if reproduces(folder, load_dit, saved, device):
        write_export(folder, saved)


def init_stdit(model: STDiT, cfg: DiTConfig) -> None:
    """From ours, from Open-Sora 1.0 at any resolution and length, or from PixArt-alpha."""
    saved = read_saved(cfg.ckpt.init_from)
    weights = dict(saved.weights)
    own = model.state_dict()
    kept = ["pos_embed", "pos_embed_temporal"]  # they follow from this run's sizes
    kernel = weights.get("x_embedder.proj.weight")
    if kernel is not None and kernel.dim() == 4:  # PixArt: images only
        weights["x_embedder.proj.weight"] = kernel[:, :, None]
        kept += [name for name in own if "attn_temp" in name]
    init_weights(model, saved.replace(weights=weights | {name: own[name] for name in kept}), cfg)
