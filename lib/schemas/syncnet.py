"""The config of train_syncnet.py: LatentSync's keys and ours. See docs/syncnet.md."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

from ..config import BOUND, FREE, POSITIVE, Count, Natural, Positive, Rule, Share, Weight, one_of
from ..errors import require
from .common import CheckpointConfig, Config, DataConfig

MELS_PER_SECOND = 80
MIN_NEGATIVE_GAP = 2  # frames; audio one frame off is as good as in sync


def _is_factor(factor: Any) -> bool:
    pair = factor if isinstance(factor, list) else [factor, factor]
    return len(pair) == 2 and all(str(n).isdecimal() and int(n) > 0 for n in pair)


@dataclass
class EncoderConfig:
    in_channels: Count = 1
    block_out_channels: Annotated[list[int], POSITIVE] = field(default_factory=list)
    downsample_factors: Annotated[
        list[Any], Rule(_is_factor, "strides such as 2 or [2, 1]"), BOUND
    ] = field(default_factory=list)
    attn_blocks: list[int] = field(default_factory=list)  # 1 for each stage that ends in attention
    dropout: Share = 0.0
    norm_groups: Annotated[Count, BOUND] = 32
    out_norm_groups: Annotated[Count, BOUND] = (
        32  # the last norm sees a 1x1 map, so a narrow encoder needs fewer
    )

    def __post_init__(self) -> None:
        self.attn_blocks = self.attn_blocks or [0] * len(self.block_out_channels)
        if all(map(_is_factor, self.downsample_factors)):  # or its rule will refuse it
            self.downsample_factors = [
                [int(n) for n in factor] if isinstance(factor, list) else int(factor)
                for factor in self.downsample_factors
            ]

    def check(self, key: str) -> None:
        widths = self.block_out_channels
        require(widths, f"set {key}.block_out_channels")
        require(
            len(widths) == len(self.downsample_factors) == len(self.attn_blocks),
            f"{key}: block_out_channels, downsample_factors and attn_blocks differ in length",
        )
        require(
            all(width % self.norm_groups == 0 for width in widths),
            f"{key}.norm_groups must divide each of block_out_channels",
        )
        require(
            widths[-1] % self.out_norm_groups == 0 and widths[-1] > self.out_norm_groups,
            f"{key}.out_norm_groups must split the last width into groups of two or more",
        )
        require(
            all(width % 8 == 0 for width, on in zip(widths, self.attn_blocks, strict=True) if on),
            f"{key}.attn_blocks: a stage with attention needs a width that 8 heads divide",
        )


@dataclass
class SyncModelConfig:
    architecture: Annotated[str, one_of("residual", "wav2lip")] = "residual"
    audio_encoder: EncoderConfig = field(default_factory=EncoderConfig)
    visual_encoder: EncoderConfig = field(default_factory=EncoderConfig)
    vae: str = "stabilityai/sd-vae-ft-mse"  # for data.latent_space


@dataclass
class SyncDataConfig(DataConfig):
    num_frames: Count = 16
    resolution: Count = 256
    lower_half: Annotated[bool, BOUND] = True
    latent_space: bool = False
    latent_cache_dir: Annotated[str, FREE] = ""  # empty: in the run folder
    video_fps: Annotated[Count, BOUND] = 25
    audio_sample_rate: Annotated[int, Rule(lambda rate: rate == 16000, "16000")] = 16000
    windows_per_clip: Natural = 0  # 0: the most, up to 8, that divide batch_size
    span_frames: Count = 48  # one clip's windows start within this many frames
    audio_mel_cache_dir: Annotated[str, FREE] = ""  # LatentSync's; mels need no cache here

    @property
    def mel_length(self) -> int:
        return math.ceil(self.num_frames * MELS_PER_SECOND / self.video_fps)


@dataclass
class SyncLossConfig:
    kind: Annotated[str, one_of("contrastive", "cosine_bce")] = "contrastive"
    logit_scale: Positive = 10.0
    bce_weight: Weight = 1.0


@dataclass
class SyncCheckpointConfig(CheckpointConfig):
    inference_ckpt_path: Annotated[str, FREE] = ""  # LatentSync's; not read in training


@dataclass
class SyncNetConfig(Config):
    data: SyncDataConfig = field(default_factory=SyncDataConfig)
    ckpt: SyncCheckpointConfig = field(default_factory=SyncCheckpointConfig)
    model: SyncModelConfig = field(default_factory=SyncModelConfig)
    loss: SyncLossConfig = field(default_factory=SyncLossConfig)

    def check(self) -> None:
        super().check()
        data = self.data
        if not data.windows_per_clip:
            data.windows_per_clip = max(n for n in range(1, 9) if data.batch_size % n == 0)
        require(
            data.batch_size % data.windows_per_clip == 0,
            "data.batch_size counts windows, so data.windows_per_clip must divide it",
        )
        require(
            data.windows_per_clip > 1 or self.loss.kind != "contrastive",
            "the contrastive loss needs data.windows_per_clip (and data.batch_size) of 2 or more",
        )
        require(
            data.span_frames >= MIN_NEGATIVE_GAP * max(data.windows_per_clip, 2),
            "data.span_frames must be at least 4, and twice data.windows_per_clip",
        )
        if self.model.architecture == "residual":
            self.model.audio_encoder.check("model.audio_encoder")
            self.model.visual_encoder.check("model.visual_encoder")
