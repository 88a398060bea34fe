"""STDiT's weights as Open-Sora and PixArt-alpha store them, and its export."""

import copy
import os

from ...schemas.dit import DiTConfig
from ...weights import load_weights, read_weights
from .stdit import STDiT


def init_stdit(model: STDiT, source: str, may_differ: list[str]) -> None:
    """From ours, from Open-Sora 1.0 at any resolution and length, or from PixArt-alpha."""
    weights = dict(read_weights(source))
    own = model.state_dict()
    kept = ["pos_embed", "pos_embed_temporal"]  # they follow from this run's sizes
    kernel = weights.get("x_embedder.proj.weight")
    if kernel is not None and kernel.dim() == 4:  # PixArt: images only
        weights["x_embedder.proj.weight"] = kernel[:, :, None]
        kept += [name for name in own if "attn_temp" in name]
    load_weights(model, weights | {name: own[name] for name in kept}, source, may_differ)


def portable(cfg: DiTConfig) -> DiTConfig:
    """For an export, which must find encoders in folders from wherever it is used."""
    cfg = copy.deepcopy(cfg)
    for key in ("vae", "text"):
        if os.path.isdir(name := getattr(cfg.encoders, key)):
            setattr(cfg.encoders, key, os.path.abspath(name))
    return cfg
