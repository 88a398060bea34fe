"""The autoencoder's weights as diffusers and Amphion store them."""

import json
import re
from pathlib import Path

from torch import Tensor

from ...errors import require
from ...files import read_json
from ...schemas.autoencoder import AutoencoderConfig
from ...weights import load_weights, read_export, read_file, save_export
from .model import MEL_MEAN, MEL_STD, MelAutoencoder

Weights = dict[str, Tensor]


WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"


def _fold(weights: Weights, mean: float, std: float) -> Weights:
    """A network of (x - mean) / spread, in and out, as a network of x."""
    first = "encoder.conv_in"
    last = "decoder.conv_out"
    kernel = weights[f"{first}.weight"].float() / std
    return weights | {
        f"{first}.weight": kernel,
        f"{first}.bias": weights[f"{first}.bias"] - mean * kernel.sum((1, 2, 3)),
        f"{last}.weight": weights[f"{last}.weight"].float() * std,
        f"{last}.bias": weights[f"{last}.bias"].float() * std + mean,
    }


def _load_plain(
    model: MelAutoencoder, weights: Weights, source: str, may_differ: list[str]
) -> None:
    require("encoder.conv_in.weight" in weights, f"{source} holds no autoencoder")
    ours = _fold(weights, -MEL_MEAN / MEL_STD, 1 / MEL_STD)
    load_weights(model.vae, ours, source, may_differ)


def export_autoencoder(folder: Path, model: MelAutoencoder, scaling_factor: float) -> None:
    """A folder that diffusers.AutoencoderKL opens."""
    settings = json.loads(model.vae.to_json_string()) | {"scaling_factor": scaling_factor}
    weights = _fold(model.vae.state_dict(), MEL_MEAN, MEL_STD)
    save_export(folder, model.cfg, weights, WEIGHTS_FILE, {"config.json": settings})


def load_autoencoder(folder: Path) -> tuple[MelAutoencoder, float]:
    """An export's model and scaling factor."""
    cfg, weights = read_export(folder, AutoencoderConfig, WEIGHTS_FILE)
    model = MelAutoencoder(cfg)
    _load_plain(model, weights, str(folder), [])
    return model.eval(), read_json(folder / "config.json")["scaling_factor"]


def from_amphion(weights: Weights) -> Weights:
    from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

    weights = {name.removeprefix("module."): tensor for name, tensor in weights.items()}
    levels = list({m[1] for name in weights if (m := re.match(r"encoder\.down\.(\d+)", name))})
    return convert_ldm_vae_checkpoint(
        weights, {"down_block_types": levels, "up_block_types": levels}
    )


def init_autoencoder(model: MelAutoencoder, source: str, may_differ: list[str]) -> None:
    """From our checkpoint or export, an Amphion checkpoint or a diffusers folder."""
    path = Path(source)
    groups = 32
    if path.is_dir():
        groups = read_json(path / "config.json").get("norm_num_groups", groups)
        safe = path / WEIGHTS_FILE
        weights = read_file(safe if safe.exists() else safe.with_suffix(".bin"))
    elif "experiment" in (content := read_file(path)):
        groups = content["experiment"].get("model.norm_groups", groups)
        own = {k.removeprefix("vae."): v for k, v in content["state_dict"].items() if k != "logvar"}
        require("encoder.conv_in.weight" in own, f"{source} holds no autoencoder")
        weights = _fold(own, MEL_MEAN, MEL_STD)
    else:
        weights = from_amphion(content.get("model", content))
    # No shape shows the number of groups.
    require(groups == model.cfg.model.norm_groups, f"{source} needs model.norm_groups={groups}")
    _load_plain(model, weights, source, may_differ)
