"""The avatar's export. It holds the encoder and the rig, so that it needs nothing else."""

from pathlib import Path

import torch
from torch import Tensor

from ...config import to_yaml
from ...errors import require
from ...faces.rig import Rig
from ...schemas.avatar import AvatarConfig
from ..pretrained import load_pretrained
from ..saved import SavedModel, probe, reproduces, restore, write_export
from .model import Avatar

ENCODER_FILE = "encoder.json"


def _probed(model: Avatar, generator: torch.Generator) -> tuple[Tensor, ...]:
    rig = model.rig
    size = model.photo_resolution
    joints = torch.eye(3, 4).repeat(1, 1, rig.skin.shape[1], 1, 1)
    joints[..., 2, 3] = 0.8  # in front of the camera
    batch = {
        "photo": torch.randint(256, (1, size, size, 4), generator=generator, dtype=torch.uint8),
        "neutral": rig.template[None],
        "expressions": torch.zeros(1, 1, rig.expression_basis.shape[-1]),
        "joints": joints,
        "cameras": torch.tensor([[[2, 2, 0.5, 0.5]]]),
    }
    head = model({name: tensor.to(rig.template.device) for name, tensor in batch.items()})
    return tuple(x for x in head if isinstance(x, Tensor))


def describe_avatar(cfg: AvatarConfig, model: Avatar) -> SavedModel:
    card = {"kind": "avatar", "probe": probe(model, _probed)}
    files = {ENCODER_FILE: model.encoder.config.to_diff_dict()}
    return SavedModel(to_yaml(cfg), model.state_dict(), card, files)


def saved_rig(saved: SavedModel) -> Rig:
    require("rig.mix" in saved.weights, f"{saved.source} holds no avatar")
    ours = (name for name in saved.weights if name.startswith("rig."))
    return Rig(**{name.removeprefix("rig."): saved.weights[name].clone() for name in ours})


def load_avatar(saved: SavedModel, device: torch.device) -> Avatar:
    from transformers import Dinov2Config, Dinov2Model

    cfg = saved.cfg(AvatarConfig, "avatar")
    if ENCODER_FILE in saved.files:
        sizes = Dinov2Config(**saved.files[ENCODER_FILE])
    else:
        sizes = load_pretrained(Dinov2Config, cfg.model.encoder, "model.encoder")
    with torch.device(device):
        model = Avatar(cfg, Dinov2Model(sizes), saved_rig(saved))
    restore(model, saved, _probed)
    return model


def export_avatar(folder: Path, saved: SavedModel, device: torch.device) -> None:
    if reproduces(folder, load_avatar, saved, device):
        write_export(folder, saved)
