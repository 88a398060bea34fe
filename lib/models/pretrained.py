"""Frozen models from the Hugging Face hub or a folder."""

from typing import Any

from lib.errors import UserError


def load_pretrained(kind: Any, name: str, key: str, **options: Any) -> Any:
    """`kind.from_pretrained(name)`, where config key `key` gave the name."""
    try:
        return kind.from_pretrained(name, **options)
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"{key}: cannot load {name} as {kind.__name__} ({reason})") from None


def load_vae(name: str, key: str) -> Any:
    from diffusers import AutoencoderKL

    vae = load_pretrained(AutoencoderKL, name, key, low_cpu_mem_usage=False)
    return vae.eval().requires_grad_(False)


def vae_stride(vae: Any) -> int:
    return 2 ** (len(vae.config.block_out_channels) - 1)
