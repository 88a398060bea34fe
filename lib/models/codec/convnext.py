"""Layers over frames, [B, frames, features].

Where they take `frames` [B], what lies beyond an item's own number of frames does not affect it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

KERNEL = 5
EXPANSION = 3
HEAD_GAIN = 0.3  # or the first steps would swamp what the output is added to


class FrameFilter(nn.Module):
    """Filters each feature over time. The first and last frames are held beyond the ends."""

    def __init__(self, taps: Tensor, causal: bool) -> None:
        super().__init__()
        self.taps = nn.Parameter(taps)  # [features, an odd number]
        self.ahead = 0 if causal else taps.shape[1] // 2
        self.behind = taps.shape[1] - 1 - self.ahead

    def forward(self, x: Tensor, frames: Tensor | None = None) -> Tensor:
        if frames is not None:
            steps = torch.arange(x.shape[1], device=x.device).minimum(frames[:, None] - 1)
            x = x.take_along_dim(steps[..., None], 1)
        first = x[:, :1].expand(-1, self.behind, -1)
        last = x[:, -1:].expand(-1, self.ahead, -1)
        # As an image, since only 2D convolutions have fast kernels with the channels last.
        image = torch.cat([first, x, last], 1)[:, None].permute(0, 3, 1, 2)
        filtered = F.conv2d(image, self.taps[:, None, None], groups=len(self.taps))
        return filtered.permute(0, 2, 3, 1)[:, 0]


class Block(nn.Module):
    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.mix = FrameFilter(torch.randn(width, KERNEL) / KERNEL, causal)
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, EXPANSION * width)
        self.down = nn.Linear(EXPANSION * width, width)

    def forward(self, x: Tensor, frames: Tensor | None) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x + self.mix(x, frames)))))


class ConvNeXt(nn.Module):
    """Its output starts at zero."""

    def __init__(self, inputs: int, outputs: int, width: int, blocks: int, causal: bool) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, width)
        self.blocks = nn.ModuleList(Block(width, causal) for _ in range(blocks))
        self.head = nn.Linear(width, outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, features: Tensor, frames: Tensor | None = None) -> Tensor:
        x = self.embed(features)
        for block in self.blocks:
            x = block(x, frames)
        return HEAD_GAIN * self.head(x).float()


def frames_behind(module: nn.Module) -> int:
    """How far back its filters can see, at most. They see no further ahead."""
    return sum(layer.behind for layer in module.modules() if isinstance(layer, FrameFilter))
