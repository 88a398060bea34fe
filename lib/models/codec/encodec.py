"""EnCodec's convolutional encoder and decoder. Parameter names are those of transformers."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...media.streaming import apply_in_chunks
from ...schemas.codec import CodecModelConfig
from .weight_norm import weight_norm

BLOCK_FRAMES = 750  # coded at once when streaming


def _normed(conv: nn.Conv1d | nn.ConvTranspose1d, fan_in: int, gain: float = 1.0) -> nn.Module:
    # torch's own start shrinks the signal at each layer, and buries it under the biases.
    nn.init.normal_(conv.weight, std=gain / fan_in**0.5)
    assert conv.bias is not None
    nn.init.zeros_(conv.bias)
    return weight_norm(conv)


class Conv(nn.Module):
    def __init__(
        self,
        cfg: CodecModelConfig,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        dilation: int = 1,
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        conv = nn.Conv1d(inputs, outputs, kernel, stride, dilation=dilation)
        self.conv = _normed(conv, inputs * kernel, gain)
        self.span = (kernel - 1) * dilation + 1
        self.stride = stride
        self.mode = cfg.pad_mode
        self.right = 0 if cfg.causal else (self.span - stride) // 2
        self.left = self.span - stride - self.right

    def forward(self, x: Tensor) -> Tensor:
        length = x.shape[-1]
        padding = self.left, self.right + -length % self.stride
        if self.mode == "reflect" and length <= max(padding):  # too short to mirror: add zeros
            longer = F.pad(x, (0, max(padding) + 1 - length))
            return self.conv(F.pad(longer, padding, "reflect")[..., : length + sum(padding)])
        return self.conv(F.pad(x, padding, self.mode) if any(padding) else x)


class TransposedConv(nn.Module):
    def __init__(self, cfg: CodecModelConfig, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv = _normed(nn.ConvTranspose1d(inputs, outputs, 2 * stride, stride), 2 * inputs)
        self.span = 2
        self.stride = stride
        self.left = 0 if cfg.causal else stride - stride // 2

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x)[..., self.left : self.left + x.shape[-1] * self.stride]


class Residual(nn.Module):
    def __init__(self, cfg: CodecModelConfig, width: int, dilation: int) -> None:
        super().__init__()
        self.block = nn.Sequential(
            nn.ELU(),
            Conv(cfg, width, width // 2, 3, dilation=dilation),
            nn.ELU(),
            Conv(cfg, width // 2, width, 1, gain=0.3),
        )
        self.shortcut = Conv(cfg, width, width, 1) if cfg.conv_skip else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.block(x)


class Recurrent(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, layers)

    def forward(self, x: Tensor) -> Tensor:
        return next(self.stream([x]))

    def stream(self, pieces: Iterable[Tensor]) -> Iterator[Tensor]:
        state = None
        for x in pieces:
            # cuDNN would turn bf16 into fp16, and only some CPUs have either.
            with torch.autocast(x.device.type, enabled=False):
                output, state = self.lstm(x.permute(2, 0, 1).float(), state)
            yield x + output.permute(1, 2, 0)


class SEANet(nn.Module):
    """Convolutions, an LSTM at the frame rate, and convolutions again."""

    def __init__(
        self,
        cfg: CodecModelConfig,
        before: list[nn.Module],
        after: list[nn.Module],
        hops: tuple[int, int],
    ) -> None:
        super().__init__()
        width = cfg.filters * 2 ** len(cfg.strides)
        middle = Recurrent(width, cfg.lstm_layers)
        self.layers = nn.Sequential(*before, middle, *after)
        self.compiled: tuple[nn.Module, nn.Module] | None = None
        self.middle = len(before)
        self.hops = hops  # steps a frame, in and out

    @property
    def convolutions(self) -> tuple[nn.Module, nn.Module]:
        """Those before the LSTM, and those after it."""
        return self.compiled or (self.layers[: self.middle], self.layers[self.middle + 1 :])

    def compile_convolutions(self) -> None:
        """An LSTM cannot be compiled."""
        self.compiled = self.convolutions
        for part in self.compiled:
            part.compile(dynamic=False)

    def forward(self, x: Tensor) -> Tensor:
        before, after = self.convolutions
        return after(self.layers[self.middle](before(x)))

    def stream(self, pieces: Iterable[Tensor]) -> Iterator[Tensor]:
        """The same output as `forward` gives for the pieces joined, in bounded memory."""
        before, after = self.convolutions
        hop_in, hop_out = self.hops
        # No layer's step is longer than a frame, so this many frames cover the receptive field.
        reach = sum(getattr(layer, "span", 0) for layer in self.modules())
        frames = apply_in_chunks(
            before, pieces, BLOCK_FRAMES * hop_in, reach * hop_in, Fraction(1, hop_in)
        )
        frames = cast(Recurrent, self.layers[self.middle]).stream(frames)
        return apply_in_chunks(after, frames, BLOCK_FRAMES, reach, Fraction(hop_out))


def _residuals(cfg: CodecModelConfig, width: int) -> list[nn.Module]:
    return [Residual(cfg, width, 2**n) for n in range(cfg.residual_layers)]


def build_encoder(cfg: CodecModelConfig) -> SEANet:
    """[B, channels, samples] to [B, dimension, frames]."""
    width = cfg.filters
    layers: list[nn.Module] = [Conv(cfg, cfg.channels, width, 7)]
    for stride in reversed(cfg.strides):
        layers += [
            *_residuals(cfg, width),
            nn.ELU(),
            Conv(cfg, width, 2 * width, 2 * stride, stride),
        ]
        width *= 2
    return SEANet(cfg, layers, [nn.ELU(), Conv(cfg, width, cfg.dimension, 7)], (cfg.hop, 1))


def build_decoder(cfg: CodecModelConfig) -> SEANet:
    """[B, dimension, frames] to [B, channels, frames x hop]."""
    width = cfg.filters * 2 ** len(cfg.strides)
    first = Conv(cfg, cfg.dimension, width, 7)
    layers: list[nn.Module] = []
    for stride in cfg.strides:
        width //= 2
        layers += [nn.ELU(), TransposedConv(cfg, 2 * width, width, stride), *_residuals(cfg, width)]
    layers += [nn.ELU(), Conv(cfg, width, cfg.channels, 7, gain=0.3)]
    return SEANet(cfg, [first], layers, (1, cfg.hop))
