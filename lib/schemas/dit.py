"""The config of train_dit.py. See docs/dit.md."""

from dataclasses import dataclass, field
from typing import Annotated

from ..config import BOUND, FREE, POSITIVE, Count, Natural, Positive, Share, Weight, one_of
from ..errors import require
from .common import Config, DataConfig, OptimizerConfig

SCHEDULERS = {"iddpm": ("ddim", "ddpm", "dpm++"), "flow": ("euler", "dpm++")}  # default first
SCHEDULER = one_of("", "ddim", "ddpm", "dpm++", "euler")


@dataclass
class VideoDataConfig(DataConfig):
    root: Annotated[str, FREE] = ""  # of the CSV's relative paths; empty: the CSV's folder
    num_frames: Count = 16
    frame_interval: Count = 3
    height: Count = 256
    width: Count = 256
    max_frames: Natural = 0  # use only each video's first so many sampled frames; 0: all
    flip: bool = False

    def sources(self, split: str) -> tuple[list[str], list[str]]:
        lists = getattr(self, f"{split}_fileslist")
        require(lists, f"set data.{split}_fileslist to a CSV of paths and captions")
        require(
            not getattr(self, f"{split}_data_dir"),
            f"data.{split}_data_dir has no captions; use only data.{split}_fileslist",
        )
        return [], lists


@dataclass
class EncodersConfig:
    vae: str = "stabilityai/sd-vae-ft-mse"
    text: str = "DeepFloyd/t5-v1_1-xxl"
    max_tokens: Count = 120
    normalise_text: Annotated[bool, BOUND] = False
    clean_text: Annotated[bool, BOUND] = False  # lower-case and clean captions as Open-Sora does
    cache: Annotated[bool, FREE] = True
    cache_dir: Annotated[str, FREE] = ""  # empty: in the run folder


@dataclass
class STDiTConfig:
    width: Count = 1152
    depth: Count = 28
    heads: Annotated[Count, BOUND] = 16
    patch: Annotated[list[int], POSITIVE, BOUND] = field(default_factory=lambda: [1, 2, 2])
    space_scale: Positive = 1.0
    time_scale: Positive = 1.0
    train_only_temporal: bool = False
    gradient_checkpointing: Annotated[bool, FREE] = False
    recomputed_blocks: Annotated[Natural, FREE] = 0  # by gradient checkpointing; 0: all


@dataclass
class DiffusionConfig:
    kind: Annotated[str, one_of("iddpm", "flow")] = "iddpm"
    caption_dropout: Share = 0.1
    time_mean: float = 0.0  # of flow's logit-normal times; above 0 is towards noise
    time_std: Positive = 1.0


@dataclass
class ParallelConfig:
    fsdp: Annotated[bool, FREE] = False
    sequence: Annotated[Count, FREE] = 1  # ranks that share each clip's frames


@dataclass
class SampleConfig:
    prompts: Annotated[list[str], FREE] = field(default_factory=list)  # empty: validation captions
    steps: Annotated[Count, FREE] = 50
    guidance: Annotated[Weight, FREE] = 7.0
    scheduler: Annotated[str, SCHEDULER, FREE] = ""  # empty: the default for diffusion.kind
    fps: Annotated[Positive, FREE] = 8.0

    def check(self, kind: str) -> None:
        require(
            self.scheduler in ("", *SCHEDULERS[kind]),
            f"sample.scheduler must be one of {', '.join(SCHEDULERS[kind])} for {kind}",
        )
        require(0 < self.steps < 1000, "sample.steps must be from 1 to 999")


@dataclass
class DiTConfig(Config):
    data: VideoDataConfig = field(default_factory=VideoDataConfig)
    optimizer: OptimizerConfig = field(
        default_factory=lambda: OptimizerConfig(2e-5, weight_decay=0.0)
    )
    encoders: EncodersConfig = field(default_factory=EncodersConfig)
    model: STDiTConfig = field(default_factory=STDiTConfig)
    diffusion: DiffusionConfig = field(default_factory=DiffusionConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    sample: SampleConfig = field(default_factory=SampleConfig)
    ema_decay: Share = 0.9999

    def check(self) -> None:
        super().check()
        data = self.data
        model = self.model
        require(len(model.patch) == 3, "model.patch must be [frames, height, width]")
        require(
            model.width % model.heads == model.width % 4 == 0,
            "model.width must be a multiple of model.heads and of 4",
        )
        require(
            data.num_frames % (model.patch[0] * self.parallel.sequence) == 0,
            "data.num_frames must be a multiple of model.patch[0] x parallel.sequence",
        )
        require(
            not 0 < data.max_frames < data.num_frames,
            "data.max_frames must be at least data.num_frames, or 0",
        )
        self.sample.check(self.diffusion.kind)
