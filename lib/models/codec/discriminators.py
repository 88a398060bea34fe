"""Discriminators of waveforms: on spectrograms, at several scales, and at several periods."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ...media.spectral import normalised_stft
from ...schemas.codec import CodecDiscriminatorConfig
from ..gan import Losses, gan_losses
from .weight_norm import weight_norm

PERIODS = (2, 3, 5, 7, 11)
Features = list[Tensor]  # each layer's features, and last the logits


class _ConvStack(nn.Module):
    def __init__(self, convs: list[nn.Module], slope: float) -> None:
        super().__init__()
        self.convs = nn.ModuleList(convs)
        self.slope = slope

    def prepare(self, wave: Tensor) -> Tensor:
        """From [B, channels, samples] to the first convolution's input."""
        raise NotImplementedError

    def forward(self, *waves: Tensor) -> list[Features]:
        weights = [conv.weight for conv in self.convs]  # normalised once for all the waves
        return [self._features(self.prepare(wave), weights) for wave in waves]

    def _features(self, x: Tensor, weights: list[Any]) -> Features:
        features = []
        conv: Any
        for conv, weight in zip(self.convs, weights, strict=True):
            x = conv._conv_forward(x, weight, conv.bias)
            if conv is not self.convs[-1]:
                x = F.leaky_relu(x, self.slope, inplace=True)
            features.append(x)
        return features


class STFTDiscriminator(_ConvStack):
    def __init__(self, channels: int, width: int, n_fft: int) -> None:
        convs = [nn.Conv2d(width, width, (3, 9), (1, 2), (d, 4), (d, 1)) for d in (1, 2, 4)]
        convs += [nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, 1, 3, padding=1)]
        first = nn.Conv2d(2 * channels, width, (3, 9), padding=(1, 4))
        super().__init__([first, *map(weight_norm, convs)], 0.3)
        self.n_fft = n_fft

    def prepare(self, wave: Tensor) -> Tensor:
        spectrum = torch.view_as_real(normalised_stft(wave, self.n_fft))
        # Contiguous, so that run.channels_last picks the layout, and not the FFT.
        return rearrange(spectrum, "b c f t part -> b (part c) t f").contiguous()


class ScaleDiscriminator(_ConvStack):
    """After MelGAN's: the wave, halved in rate `halvings` times."""

    def __init__(self, channels: int, width: int, halvings: int) -> None:
        convs = [nn.Conv1d(channels, width, 15, padding=7)]
        for inputs, outputs in ((1, 4), (4, 16), (16, 32), (32, 32)):
            groups = width * max(inputs // 4, 1)
            convs.append(nn.Conv1d(inputs * width, outputs * width, 41, 4, 20, groups=groups))
        convs += [
            nn.Conv1d(32 * width, 32 * width, 5, padding=2),
            nn.Conv1d(32 * width, 1, 3, 1, 1),
        ]
        super().__init__(list(map(weight_norm, convs)), 0.2)
        self.halvings = halvings

    def prepare(self, wave: Tensor) -> Tensor:
        for _ in range(self.halvings):
            wave = F.avg_pool1d(wave, 4, 2, 2)
        return wave


class PeriodDiscriminator(_ConvStack):
    """After HiFi-GAN's: the wave folded so that each column holds every `period`-th sample."""

    def __init__(self, channels: int, width: int, period: int) -> None:
        widths = [channels, *(width * n for n in (1, 4, 16, 32, 32))]
        convs = [
            nn.Conv2d(widths[n], widths[n + 1], (5, 1), (stride, 1), (2, 0))
            for n, stride in enumerate((3, 3, 3, 3, 1))
        ]
        convs.append(nn.Conv2d(widths[-1], 1, (3, 1), padding=(1, 0)))
        super().__init__(list(map(weight_norm, convs)), 0.2)
        self.period = period

    def prepare(self, wave: Tensor) -> Tensor:
        padded = F.pad(wave, (0, -wave.shape[-1] % self.period), "reflect")
        return padded.unflatten(-1, (-1, self.period))


class AudioDiscriminator(nn.Module):
    def __init__(self, cfg: CodecDiscriminatorConfig, channels: int) -> None:
        super().__init__()
        self.judges = nn.ModuleList()
        if "msstft" in cfg.kinds:
            self.judges += [STFTDiscriminator(channels, cfg.filters, n_fft) for n_fft in cfg.n_ffts]
        if "msd" in cfg.kinds:
            self.judges += [
                ScaleDiscriminator(channels, cfg.filters, halvings) for halvings in range(3)
            ]
        if "mpd" in cfg.kinds:
            self.judges += [
                PeriodDiscriminator(channels, cfg.filters, period) for period in PERIODS
            ]

    def forward(self, real: Tensor, fake: Tensor) -> tuple[Tensor, Losses]:
        """The discriminator's loss, and the generator's adversarial and feature losses."""
        # Not as one batch: the generator's two gradients would then pass through the real half.
        pairs = [discriminator(real, fake) for discriminator in self.judges]
        return gan_losses([pair[0] for pair in pairs], [pair[1] for pair in pairs])
