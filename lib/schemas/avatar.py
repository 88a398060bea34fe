"""The config of train_avatar.py. See docs/avatar.md."""

from dataclasses import dataclass, field
from typing import Annotated

from ..config import BOUND, FREE, NOT_NEGATIVE, Count, Rule, UnitInterval, one_of, walk
from ..errors import require
from .common import Config, DataConfig, OptimizerConfig, PatchDiscriminatorConfig

Schedule = Annotated[list[float], NOT_NEGATIVE]  # a weight, or [first, last, steps between]


@dataclass
class HeadDataConfig(DataConfig):
    resolution: Annotated[int, Rule(lambda side: 24 <= side <= 4096, "24 to 4096")] = 512
    photo_resolution: Count = 504
    views: Count = 8
    val_views: Count = 8
    balance: UnitInterval = 0.0


@dataclass
class RigConfig:
    kind: Annotated[str, one_of("landmarks", "flame")] = "landmarks"
    points: Annotated[int, Rule(lambda count: count >= 200, "200 or more")] = 20000
    expressions: Annotated[int, Rule(lambda count: 1 <= count <= 256, "1 to 256")] = 32
    flame_path: str = ""


@dataclass
class AvatarModelConfig:
    kind: Annotated[str, one_of("points", "pixels"), BOUND] = "points"
    encoder: str = "facebook/dinov2-large"  # `pixels` can do without
    encoder_layers: Annotated[list[int], NOT_NEGATIVE, BOUND] = field(
        default_factory=lambda: [4, 11, 17, 23]
    )
    train_encoder: bool = True
    width: Count = 1024
    depth: Count = 10
    heads: Annotated[Count, BOUND] = 16
    attention: Annotated[str, one_of("cross", "joint"), BOUND] = "cross"
    sample_photo: bool = True  # give each point the colour that the photo has there
    gradient_checkpointing: Annotated[bool, FREE] = False
    splatter: Annotated[str, one_of("auto", "torch", "triton", "gsplat"), FREE] = "auto"
    vgg: str = "timm/vgg16.tv_in1k"  # for LPIPS; empty: no LPIPS, in the loss or in validation


@dataclass
class AvatarLossConfig:
    pixel: Schedule = field(default_factory=lambda: [1.0])
    lpips: Schedule = field(default_factory=lambda: [1.0])
    mask: Schedule = field(default_factory=lambda: [1.0, 0.5, 10000.0])
    mouth: Schedule = field(default_factory=lambda: [0.5])
    offset: Schedule = field(default_factory=lambda: [0.1])

    def at(self, step: int) -> dict[str, float]:
        weights = {}
        for name, schedule, _ in walk(self):
            first, last, steps = schedule if len(schedule) == 3 else (*schedule, *schedule, 1)
            weights[name] = first + (last - first) * min(step / steps, 1)
        return weights


@dataclass
class AvatarConfig(Config):
    data: HeadDataConfig = field(default_factory=HeadDataConfig)
    optimizer: OptimizerConfig = field(
        default_factory=lambda: OptimizerConfig(4e-4, beta2=0.95, weight_decay=0.05)
    )
    rig: RigConfig = field(default_factory=RigConfig)
    model: AvatarModelConfig = field(default_factory=AvatarModelConfig)
    loss: AvatarLossConfig = field(default_factory=AvatarLossConfig)
    discriminator: PatchDiscriminatorConfig = field(
        default_factory=lambda: PatchDiscriminatorConfig(enabled=False)
    )

    def check(self) -> None:
        super().check()
        self.discriminator.optimizer.check("discriminator.optimizer")
        for key, schedule, _ in walk(self.loss, "loss."):
            require(
                len(schedule) == 1 or (len(schedule) == 3 and schedule[2] > 0),
                f"{key} must be a weight, or [first, last, steps]",
            )
        require(self.model.vgg or not any(self.loss.lpips[:2]), "loss.lpips needs model.vgg")
        if self.model.kind == "pixels":
            size = self.data.photo_resolution
            require(size % 2 == 0 and size >= 16, "data.photo_resolution must be even, from 16")
        else:
            require(self.model.encoder, "model.kind=points needs model.encoder")
            require(self.model.width % self.model.heads == 0, "model.heads must divide model.width")
        require(self.model.encoder_layers, "model.encoder_layers is empty")
        if self.rig.kind == "flame":
            require(self.rig.flame_path, "set rig.flame_path to FLAME's .pkl")
            require(
                self.data.train_fileslist and self.data.val_fileslist,
                "for FLAME, data.train_fileslist and data.val_fileslist are JSON lists of clips",
            )
