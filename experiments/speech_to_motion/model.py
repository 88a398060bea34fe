"""From speech to the rig's expressions: a frozen Whisper encoder, and convolutions over time."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from einops import einsum, reduce
from torch import Tensor, nn

from lib.faces.clips import SAMPLE_RATE, SAMPLES_PER_FRAME
from lib.media.spectral import mel_filters, stft
from lib.media.streaming import in_blocks

from .config import SpeechToMotionConfig
from .lips import MM

# Whisper's log-mel
N_FFT = 400
HOP = 160
DECADES = 8
PEAK = 0.5  # every window is brought to this level
KERNEL = 5
OUTPUT_SCALE = 0.01  # metres; expressions are a few of these
LINEAR_BLOCK = 3  # of Whisper's, or its last
LINEAR_FRAMES = (-2, 0, 2, 4)  # that the linear fit hears; lips move before their sound
RIDGE = 1.0  # beside the features' variance of 1


class SpeechEncoder(nn.Module):
    """Whisper's own forward pass takes only 30 s, which would cost twelve times as much."""

    def __init__(self, whisper: Any) -> None:
        super().__init__()
        self.whisper = whisper.requires_grad_(False)
        self.channels = whisper.config.d_model * len(whisper.layers)

    def log_mel(self, wave: Tensor) -> Tensor:
        bands = self.whisper.config.num_mel_bins
        filters = mel_filters(SAMPLE_RATE, N_FFT, bands, 0, SAMPLE_RATE / 2, "slaney", wave.device)
        padded = F.pad(wave, (N_FFT // 2, N_FFT // 2 - 1), mode="reflect")
        with torch.autocast(wave.device.type, enabled=False):
            mel = (filters @ stft(padded, N_FFT, HOP).abs().square()).clamp(min=1e-10).log10()
        return (mel.maximum(mel.amax((1, 2), keepdim=True) - DECADES) + 4) / 4

    def forward(self, wave: Tensor) -> Tensor:
        """[B, T x 640] to all blocks' outputs, [B, channels, T]."""
        whisper = self.whisper.eval()
        mel = self.log_mel(PEAK * F.normalize(wave, torch.inf, eps=1e-4))
        hidden = F.gelu(whisper.conv2(F.gelu(whisper.conv1(mel)))).mT  # [B, 2 T, d_model]
        hidden = hidden + whisper.embed_positions.weight[: hidden.shape[1]]
        outputs = []
        for block in whisper.layers:
            hidden = block(hidden, None)
            outputs.append(hidden)
        features = reduce(torch.cat(outputs, -1).float(), "b (t two) c -> b c t", "mean", two=2)
        return features - features.mean(-1, keepdim=True)  # the mean is mostly the voice and room


class SpeechToMotion(nn.Module):
    """An expression of zero is the face at rest, with its mouth closed."""

    basis: Tensor  # the rig's, [478, 3, E]
    feature_std: Tensor
    linear: Tensor  # [LINEAR_FRAMES x d_model, E]

    def __init__(self, cfg: SpeechToMotionConfig, whisper: Any, basis: Tensor) -> None:
        super().__init__()
        width = cfg.model.width
        self.window = cfg.data.num_frames
        self.encoder = SpeechEncoder(whisper)
        self.register_buffer("basis", basis.clone())
        self.register_buffer("feature_std", torch.ones(self.encoder.channels, 1))
        self.linear_share = cfg.model.linear_share
        inputs = len(LINEAR_FRAMES) * whisper.config.d_model
        self.register_buffer("linear", torch.zeros(inputs, basis.shape[-1]))
        self.project = nn.Conv1d(self.encoder.channels, width, 1)
        self.blocks = nn.ModuleList(
            nn.Conv1d(width, width, KERNEL, padding="same", dilation=dilation)
            for dilation in cfg.model.dilations
        )
        self.output = nn.Linear(width, basis.shape[-1])
        nn.init.zeros_(self.output.weight)

    def _linear_inputs(self, features: Tensor) -> Tensor:
        """[B, channels, T] to [B, T, LINEAR_FRAMES x d_model]."""
        block = features.chunk(len(self.encoder.whisper.layers), 1)[:LINEAR_BLOCK][-1].mT
        frames = torch.arange(block.shape[1], device=block.device)
        return torch.cat(
            [block[:, (frames + n).clamp(0, len(frames) - 1)] for n in LINEAR_FRAMES], 2
        )

    def fit_linear(self, waves: Tensor, moves: Tensor, mask: Tensor) -> None:
        """Once, before training: the channels' widely differing scales, and a ridge fit."""
        features = torch.cat([self.encoder(some) for some in waves.split(8)])
        self.feature_std.copy_(features.std((0, 2))[:, None] + 1e-4)
        inputs = self._linear_inputs(features / self.feature_std)[mask]
        expressions = moves.flatten(2) / MM @ self.basis.flatten(0, 1).pinverse().T  # [B, T, E]
        targets = (expressions - expressions.mean(1, keepdim=True))[mask]
        covariance = inputs.T @ inputs / len(inputs)
        covariance.diagonal().add_(RIDGE)
        self.linear.copy_(torch.linalg.solve(covariance, inputs.T @ targets / len(inputs)))

    def forward(self, wave: Tensor, gains: Tensor | None = None) -> Tensor:
        """[B, T x 640] to expressions [B, T, E].

        With `gains` [B, channels, 1], which are training's dropout, it is the convolutions' alone.
        """
        features = self.encoder(wave) / self.feature_std
        hidden = self.project(features if gains is None else features * gains)
        for block in self.blocks:
            hidden = hidden + block(F.gelu(hidden))
        learned = OUTPUT_SCALE * self.output(hidden.mT).float()
        if gains is not None:
            return learned
        # The convolutions pick up the speakers' habits, and a linear fit cannot.
        linear = self._linear_inputs(features) @ self.linear + learned.mean(1, keepdim=True)
        return learned.lerp(linear, self.linear_share)

    def moves(self, expressions: Tensor) -> Tensor:
        """[..., E] to the landmarks' moves in millimetres, [..., 478, 3]."""
        return MM * einsum(self.basis, expressions, "v x e, ... e -> ... v x")

    def follow(self, pieces: Iterable[Tensor]) -> Iterator[Tensor]:
        """Speech of any length, in pieces [samples], to expressions in pieces [frames, E].

        Windows overlap by half, and each fades into the next.
        """
        half = self.window // 2
        size = half * SAMPLES_PER_FRAME
        device = self.basis.device
        fade = ((torch.arange(half, device=device) + 0.5) / half)[:, None]
        earlier = None  # the last window's second half
        blocks = itertools.chain(in_blocks(pieces, size), [None])
        for block, following in itertools.pairwise(blocks):
            assert block is not None
            frames = -(-len(block) // SAMPLES_PER_FRAME)
            if following is None and earlier is not None:
                yield earlier[:frames]
                return
            wave = block if following is None else torch.cat([block, following])
            window = F.pad(wave, (0, 2 * size - len(wave))).to(device)
            first, second = self(window[None])[0].chunk(2)
            yield (first if earlier is None else earlier.lerp(first, fade))[:frames]
            earlier = second
