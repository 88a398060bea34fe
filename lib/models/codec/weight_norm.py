"""Weight normalisation under torch's parameter names, in a form that Inductor can fuse."""

from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

Layer = TypeVar("Layer", bound=nn.Module)


class _WeightNorm(nn.Module):
    def forward(self, length: Tensor, direction: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return torch._weight_norm(direction, length)
        # Inductor would keep torch's kernel, and copy each weight to its layout and back.
        squares = direction.square().sum(list(range(1, direction.dim())), keepdim=True)
        return direction * (length * squares.rsqrt())

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return torch.norm_except_dim(weight), weight


def weight_norm(layer: Layer) -> Layer:
    register_parametrization(layer, "weight", _WeightNorm(), unsafe=True)
    return layer
