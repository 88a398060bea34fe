"""The avatar's export."""

from pathlib import Path

from ...faces.rig import Rig
from ...files import read_json
from ...schemas.avatar import AvatarConfig
from ...weights import load_weights, read_export, save_export
from .model import Avatar

ENCODER_FILE = "encoder.json"


def export_avatar(folder: Path, cfg: AvatarConfig, model: Avatar) -> None:
    """With the encoder and the rig, so that it needs nothing else."""
    save_export(
        folder,
        cfg,
        model.state_dict(),
        json_files={ENCODER_FILE: model.encoder.config.to_diff_dict()},
    )


def load_avatar(folder: Path) -> tuple[AvatarConfig, Avatar]:
    from transformers import Dinov2Config, Dinov2Model

    cfg, weights = read_export(folder, AvatarConfig)
    rig = Rig(**{name.removeprefix("rig."): tensor for name, tensor in weights.items()})
    model = Avatar(cfg, Dinov2Model(Dinov2Config(**read_json(folder / ENCODER_FILE))), rig)
    load_weights(model, weights, str(folder))
    return cfg, model.eval().requires_grad_(False)
