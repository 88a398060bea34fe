"""EnCodec's convolutional encoder and decoder. Parameter names are those of transformers."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...media.streaming import apply_causally, apply_in_chunks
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
        self.causal = cfg.causal
        self.mirrors = cfg.pad_mode == "reflect"

    @property
    def convolutions(self) -> tuple[nn.Module, nn.Module]:
        """Those before the LSTM, and those after it."""
        return self.compiled or (self.layers[: self.middle], self.layers[self.middle + 1 :])

    def compile_convolutions(self) -> None:
        """An LSTM cannot be compiled."""
        self.compiled = self.convolutions
        for part in self.compiled:
            part.compile(dynamic=False)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        if lengths is not None:
            return self._encode_padded(x, lengths)
        before, after = self.convolutions
        return after(self.layers[self.middle](before(x)))

    def _encode_padded(self, x: Tensor, lengths: Tensor) -> Tensor:
        if self.mirrors:  # each item's own end has to be mirrored
            frames = -(-x.shape[-1] // self.hops[0])
            alone = [self(item[None, :, :length]) for item, length in zip(x, lengths, strict=True)]
            return torch.cat([F.pad(latent, (0, frames - latent.shape[-1])) for latent in alone])
        for layer in self.layers:
            x = layer(x * (torch.arange(x.shape[-1], device=x.device) < lengths[:, None, None]))
            lengths = -(-lengths // getattr(layer, "stride", 1))
        return x

    def _stream_part(
        self, part: nn.Module, pieces: Iterable[Tensor], hop_in: int, hop_out: int
    ) -> Iterator[Tensor]:
        step = Fraction(1, hop_in)  # of a layer's input, in frames
        reach = Fraction(0)
        for layer in part.modules():
            if isinstance(layer, Conv | TransposedConv):
                reach += (layer.span - 1) * step
                step *= layer.stride if isinstance(layer, Conv) else Fraction(1, layer.stride)
        context = (math.ceil(reach) + 1) * hop_in
        sizes = BLOCK_FRAMES * hop_in, context, Fraction(hop_out, hop_in)
        if self.causal:  # a mirrored start needs what follows it
            return apply_causally(part, pieces, *sizes, least=context if self.mirrors else 0)
        return apply_in_chunks(part, pieces, *sizes)

    def stream(self, pieces: Iterable[Tensor]) -> Iterator[Tensor]:
        """The same output as `forward` gives for the pieces joined, in bounded memory."""
        before, after = self.convolutions
        hop_in, hop_out = self.hops
        frames = self._stream_part(before, pieces, hop_in, 1)
        frames = cast(Recurrent, self.layers[self.middle]).stream(frames)
        return self._stream_part(after, frames, 1, hop_out)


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
