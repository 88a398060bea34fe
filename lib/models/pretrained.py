"""Frozen models from the Hugging Face hub or a folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..manifest import Manifest

MODEL_SUFFIXES = (".bin", ".json", ".model", ".safetensors")
MODEL_BYTES_READ = 1 << 29  # of each file


def load_pretrained(kind: Any, name: str, key: str, **options: Any) -> Any:
    """`kind.from_pretrained(name)`, where config key `key` gave the name."""
    if hasattr(kind, "set_use_kernels"):
        options["use_kernels"] = False  # or on a GPU transformers fetches and runs the hub's code
    try:
        return kind.from_pretrained(name, **options)
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"{key}: cannot load {name} as {kind.__name__} ({reason})") from None


def pretrained_file(name: str, file: str, key: str) -> Path:
    """One file of a model, where config key `key` gave the name."""
    if Path(name).is_dir():
        return Path(name, file)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"{key}: {name} is not a folder, nor a model on the hub ({reason})"
        ) from None


def portable(name: str) -> str:
    """For an export, which must find a model's folder from wherever it is used."""
    return os.path.abspath(name) if os.path.isdir(name) else name


def model_manifest(name: str) -> Manifest:
    """A folder is known by its files, and a model on the hub by its name."""
    if not os.path.isdir(name):
        return Manifest([b"/hub/"], [name])
    files = sorted(path for path in Path(name).iterdir() if path.suffix in MODEL_SUFFIXES)
    return Manifest([bytes(path) for path in files], budget=MODEL_BYTES_READ)


def revision(name: str) -> str:
    """The commit of a model on the hub."""
    return "" if os.path.isdir(name) else pretrained_file(name, "config.json", name).parent.name


def load_vae(name: str, key: str) -> Any:
    from diffusers import AutoencoderKL

    vae = load_pretrained(AutoencoderKL, name, key, low_cpu_mem_usage=False)
    return vae.eval().requires_grad_(False)


def vae_stride(config: Mapping[str, Any]) -> int:
    return 2 ** (len(config["block_out_channels"]) - 1)


class ImageNetScaling(nn.Module):
    """From images [B, 3, H, W] in [0, 1] to what DINOv2 and VGG were trained on."""

    moments: Tensor

    def __init__(self) -> None:
        super().__init__()
        moments = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
        self.register_buffer("moments", moments[..., None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.moments[0]) / self.moments[1]
