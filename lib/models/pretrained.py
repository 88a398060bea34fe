"""Frozen models from the Hugging Face hub or a folder."""

from pathlib import Path
from typing import Any

from lib.errors import UserError


def load_pretrained(kind: Any, name: str, key: str, **options: Any) -> Any:
    """`kind.from_pretrained(name)`, where config key `key` gave the name."""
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


def load_vae(name: str, key: str) -> Any:
    from diffusers import AutoencoderKL

    vae = load_pretrained(AutoencoderKL, name, key, low_cpu_mem_usage=False)
    return vae.eval().requires_grad_(False)


def vae_stride(vae: Any) -> int:
    return 2 ** (len(vae.config.block_out_channels) - 1)
