"""Trained models, ready to use. docs/python.md describes them."""

from pathlib import Path
from typing import Any

import torch

from ..errors import BadFile
from ..models.saved import read_saved


def load(path: Path | str, device: torch.device | str = "cpu", **options: Any) -> Any:
    """The model in an export, a run folder or a checkpoint."""
    saved = read_saved(path)
    device = torch.device(device)
    if saved.kind == "syncnet":
        from .syncnet import Scorer

        return Scorer(saved, device, **options)
    if saved.kind == "codec":
        from .codec import AudioCodec

        return AudioCodec(saved, device, **options)
    if saved.kind == "autoencoder":
        from .autoencoder import Autoencoder

        return Autoencoder(saved, device, **options)
    if saved.kind == "dit":
        from .dit import VideoGenerator

        return VideoGenerator(saved, device, **options)
    if saved.kind == "avatar":
        from .avatar import Animator

        return Animator(saved, device, **options)
    raise BadFile(path, "holds no Quintet model; tools.export with --config_path converts one")
