"""Exports, and STDiT's weights as Open-Sora and PixArt-alpha store them."""

import json
from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor, nn

from ...config import to_yaml
from ...schemas.dit import DiTConfig
from ...weights import Weights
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
from .architectures import make_denoiser, make_encoders
from .denoiser import Denoiser
from .encoders import Encoders
from .lora import COMFYUI_FILE, write_for_comfyui
from .stdit import STDiT


def _probed(model: STDiT, generator: torch.Generator) -> list[Tensor]:
    device = model.pos_embed.device
    latents = torch.randn(1, *model.sizes.latent, generator=generator).to(device)
    text = torch.randn(1, *model.sizes.text, generator=generator).to(device)
    mask = torch.ones(text.shape[:2], dtype=torch.bool, device=device)
    return [model(latents, torch.full([1], 500, device=device), text, mask, ~mask[:, 0])]


def describe_dit(cfg: DiTConfig, stored: nn.Module, encoders: Encoders) -> SavedModel:
    """`stored` is a denoiser's, or the EMA of it, and is not sharded."""
    cfg = deepcopy(cfg)
    cfg.encoders.vae = portable(cfg.encoders.vae)
    cfg.encoders.text = portable(cfg.encoders.text)
    cfg.model.pretrained = portable(cfg.model.pretrained)
    inputs = {key: manifest.digest for key, manifest in encoders.manifests.items()}
    saved = SavedModel(to_yaml(cfg), stored.state_dict(), {"kind": "dit", "inputs": inputs})
    if cfg.model.architecture == "stdit":
        saved.card["probe"] = probe(stored, _probed)
    elif not cfg.lora.rank:  # so that diffusers loads it
        saved.files["config.json"] = json.loads(stored.to_json_string())  # type: ignore[operator]
    return saved


def load_dit(
    saved: SavedModel, device: torch.device, dtype: torch.dtype = torch.float32
) -> tuple[Denoiser, Encoders]:
    """`dtype` is that of the frozen models."""
    cfg = saved.cfg(DiTConfig, "dit")
    encoders = make_encoders(cfg, device, dtype)
    check_frozen_models(saved, encoders.manifests)
    model = make_denoiser(cfg, encoders, dtype)
    restore(model.stored, saved, _probed)
    return model.eval(), encoders


def is_wan(saved: SavedModel) -> bool:
    """Its code is diffusers', and its base is too large to load just for a check."""
    return saved.kind == "dit" and saved.cfg(DiTConfig, "dit").model.architecture == "wan"


def export_dit(folder: Path, saved: SavedModel, device: torch.device) -> None:
    if not is_wan(saved) and not reproduces(folder, load_dit, saved, device):
        return
    write_export(folder, saved)
    if saved.cfg(DiTConfig, "dit").lora.rank:
        write_for_comfyui(folder / COMFYUI_FILE, saved.weights)
    else:
        (folder / COMFYUI_FILE).unlink(missing_ok=True)


def init_dit(model: Denoiser, cfg: DiTConfig) -> None:
    """From ckpt.init_from."""
    saved = read_saved(cfg.ckpt.init_from)
    if isinstance(model, STDiT):
        saved = saved.replace(weights=_fitted(saved.weights, model.state_dict()))
    init_weights(model.stored, saved, cfg)


def _fitted(weights: Weights, own: Weights) -> Weights:
    """From ours, from Open-Sora 1.0 at any resolution and length, or from PixArt-alpha."""
    weights = dict(weights)
    kept = ["pos_embed", "pos_embed_temporal"]  # they follow from this run's sizes
    kernel = weights.get("x_embedder.proj.weight")
    if kernel is not None and kernel.dim() == 4:  # PixArt: images only
        weights["x_embedder.proj.weight"] = kernel[:, :, None]
        kept += [name for name in own if "attn_temp" in name]
    return weights | {name: own[name] for name in kept}
