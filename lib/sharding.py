"""Tensors that FSDP2 has spread over the ranks, and frames that sequence parallelism has."""

from typing import Any

import torch
import torch.distributed as dist
from einops import rearrange
from torch import Tensor


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tree: Any, keep: bool = True) -> Any:
    """A state dict with its sharded tensors gathered onto the CPU. A collective.

    A rank that will not `keep` the result helps to gather and holds nothing.
    """
    if isinstance(tree, dict):
        return {key: whole(value, keep) for key, value in tree.items()}
    if not is_sharded(tree):
        return tree
    gathered = tree.full_tensor()
    return gathered.cpu() if keep else None


def shard_like(tensor: Tensor, model: Any) -> Tensor:
    """`tensor`, sharded and laid out in memory as `model` is, if their shapes agree."""
    if tensor.shape != model.shape:
        return tensor
    if not is_sharded(model):  # a fused optimizer reads raw memory, whatever the strides
        return (
            tensor if tensor.stride() == model.stride() else torch.empty_like(model).copy_(tensor)
        )
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)


class _AllToAll(torch.autograd.Function):
    """Row i goes to rank i. The exchange is its own inverse, so gradients return the same way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, received = group, rows.new_empty(rows.shape)
        dist.all_to_all_single(received, rows.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradients[0], ctx.group), None


def to_positions(x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Some frames of all positions, [B, T / n, S, D], to all frames of some, [B, T, S / n, D]."""
    if group is None:
        return x
    rows = _AllToAll.apply(rearrange(x, "b t (n s) d -> n b t s d", n=group.size()), group)
    return rearrange(rows, "n b t s d -> b (n t) s d")


def to_frames(x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The inverse of `to_positions`."""
    if group is None:
        return x
    rows = _AllToAll.apply(rearrange(x, "b (n t) s d -> n b t s d", n=group.size()), group)
    return rearrange(rows, "n b t s d -> b t (n s) d")
