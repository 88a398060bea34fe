"""From one photo to Gaussians: DINOv2, a transformer over the rig's points, and a head."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lib.config import require
from lib.datasets.base import Item
from lib.files import read_json
from lib.models.gaussians import Gaussians, over, premultiplied
from lib.models.pretrained import ImageNetScaling, load_pretrained
from lib.rigs.rig import Rig
from lib.schemas.avatar import AvatarConfig
from lib.weights import load_weights, read_export, save_export

OCTAVES = 8
OUTPUTS = (3, 3, 4, 1, 3, 1)  # offset, scale, rotation, opacity, colour, distrust of the photo
FIRST_OPACITY, FIRST_SCALE = 0.1, 0.67  # the second is a share of the point's limit
ENCODER_FILE = "encoder.json"


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.norm2, self.heads = nn.LayerNorm(width), nn.LayerNorm(width), heads
        self.q, self.kv = nn.Linear(width, width), nn.Linear(width, 2 * width, bias=False)
        self.proj = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, context: Tensor | None) -> Tensor:
        """Attends to `context`, or without one to `x` itself."""
        normed = self.norm1(x)
        q = rearrange(self.q(normed), "b n (h d) -> b h n d", h=self.heads)
        keys = self.kv(normed if context is None else context)
        k, v = rearrange(keys, "b n (i h d) -> i b h n d", i=2, h=self.heads)
        x = x + self.proj(
            rearrange(F.scaled_dot_product_attention(q, k, v), "b h n d -> b n (h d)")
        )
        return x + self.mlp(self.norm2(x))


def load_encoder(cfg: AvatarConfig) -> Any:
    from transformers import Dinov2Model, logging

    logging.disable_progress_bar()
    return load_pretrained(Dinov2Model, cfg.model.encoder, "model.encoder")


class Avatar(nn.Module):
    def __init__(self, cfg: AvatarConfig, encoder: Any, rig: Rig) -> None:
        super().__init__()
        self.cfg, self.encoder, self.rig = cfg.model, encoder, rig
        width, layers, sizes = cfg.model.width, cfg.model.encoder_layers, encoder.config
        require(
            max(layers) < sizes.num_hidden_layers,
            f"model.encoder_layers must be below the encoder's depth, {sizes.num_hidden_layers}",
        )
        require(
            cfg.data.photo_resolution % sizes.patch_size == 0,
            f"data.photo_resolution must be a multiple of the encoder's patch, {sizes.patch_size}",
        )
        encoder.requires_grad_(cfg.model.train_encoder)
        for unused in (encoder.embeddings.mask_token, *encoder.encoder.layer[max(layers) + 1 :]):
            unused.requires_grad_(False)
        if cfg.model.gradient_checkpointing and cfg.model.train_encoder:
            encoder.train().gradient_checkpointing_enable({"use_reentrant": False})
        self.scaling = ImageNetScaling()

        self.fuse = nn.Sequential(
            nn.Linear(len(layers) * sizes.hidden_size, width), nn.LayerNorm(width)
        )
        features = 3 + 6 * OCTAVES + 4 * cfg.model.sample_photo
        self.query = nn.Sequential(nn.Linear(features, width), nn.GELU(), nn.Linear(width, width))
        # Points can lie too close for their positions to tell them apart, as lips and teeth do.
        self.point_embedding = nn.Parameter(torch.zeros(len(rig.mix), width))
        self.blocks = nn.ModuleList(Block(width, cfg.model.heads) for _ in range(cfg.model.depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, sum(OUTPUTS))
        nn.init.normal_(self.head.weight, std=0.01 / width**0.5)
        nn.init.zeros_(self.head.bias)

    def _image_tokens(self, photo: Tensor) -> Tensor:
        pixels = self.scaling(over(photo, 1.0))
        states = self.encoder(pixels, output_hidden_states=True).hidden_states[1:]
        patches = [self.encoder.layernorm(states[n])[:, 1:] for n in self.cfg.encoder_layers]
        return self.fuse(torch.cat(patches, -1))

    def _photo_at(self, points: Tensor, photo: Tensor, batch: Item) -> Tensor:
        """Colour and matte [B, N, 4] where each point falls in the photo, hidden or not."""
        posed = self.rig.animate(points, batch["expressions"][:, :1], batch["joints"][:, :1])[0]
        focal, centre = batch["cameras"][:, :1, None].chunk(2, -1)
        grid = 2 * (posed[..., :2] / posed[..., 2:] * focal + centre) - 1
        rgb, matte = F.grid_sample(photo, grid, padding_mode="border", align_corners=False)[
            :, :, 0
        ].mT.split(3, -1)
        return torch.cat([(rgb + 0.01) / (matte + 0.02), matte], -1)  # grey where there is nothing

    def forward(self, batch: Item) -> Gaussians:
        """Of `batch` it reads the photo, the neutral mesh, and the photo's own pose and camera."""
        full_precision = torch.autocast(batch["photo"].device.type, enabled=False)
        with full_precision:
            photo, points = premultiplied(batch["photo"]), self.rig.points(batch["neutral"])
            octaves = 2 ** torch.arange(OCTAVES, device=points.device)
            angles = (math.pi * points[..., None] * octaves).flatten(2)
            features = [points, angles.sin(), angles.cos()]
            if self.cfg.sample_photo:
                seen = self._photo_at(points, photo, batch)
                features.append(4 * seen - 2)
        x, image = (
            self.query(torch.cat(features, -1)) + self.point_embedding,
            self._image_tokens(photo),
        )
        x, context = (
            (torch.cat([x, image], 1), None) if self.cfg.attention == "joint" else (x, image)
        )
        for block in self.blocks:
            saving = self.cfg.gradient_checkpointing and torch.is_grad_enabled()
            x = checkpoint(block, x, context, use_reentrant=False) if saving else block(x, context)

        with full_precision:
            raw = self.head(self.norm(x[:, : points.shape[1]].float()))
            offset, scale, rotation, opacity, colour, distrust = raw.split(OUTPUTS, -1)
            if self.cfg.sample_photo:
                colour = colour + (1 - distrust) * seen[..., :3].logit(0.01)
            offsets = self.rig.max_offset[:, None] * (offset / 2).tanh()
            return Gaussians(
                means=points + offsets,
                offsets=offsets,
                scales=self.rig.max_scale[:, None] * _sigmoid_from(FIRST_SCALE, scale),
                quaternions=F.normalize(
                    torch.cat([1 + rotation[..., :1], rotation[..., 1:]], -1), dim=-1
                ),
                opacities=_sigmoid_from(FIRST_OPACITY, opacity[..., 0]),
                colours=colour.sigmoid(),
            )


def _sigmoid_from(start: float, x: Tensor) -> Tensor:
    return (x + math.log(start / (1 - start))).sigmoid()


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
