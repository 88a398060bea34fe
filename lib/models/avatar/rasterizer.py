"""Rendering 3D Gaussians, in plain PyTorch anywhere or through gsplat on CUDA."""

import fcntl
import functools
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from ...errors import require
from . import splat_torch
from .ellipses import BLUR, NEAR, tabulate


@functools.cache
def _gsplat_works() -> bool:
    """It compiles its kernels on first use, and has none where there is no nvcc."""
    if importlib.util.find_spec("gsplat") is None:
        return False
    with open(Path(tempfile.gettempdir(), f"quintet-gsplat-{os.getuid()}.lock"), "a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # ranks that compiled at once would spoil one build
        try:
            from gsplat.cuda._backend import _C
        except (ImportError, OSError, RuntimeError) as error:
            print(f"gsplat did not build: {str(error)[-500:]}", file=sys.stderr)
            return False
    return _C is not None


def choose_splatter(name: str, device: torch.device) -> str:
    if name != "torch" and device.type == "cuda" and _gsplat_works():
        return "gsplat"
    require(name != "gsplat", "model.splatter: gsplat needs a GPU, nvcc and `pip install gsplat`")
    return "torch"


def _splat_gsplat(
    means: Tensor,
    covariances: Tensor,
    opacities: Tensor,
    colours: Tensor,
    cameras: Tensor,
    size: int,
) -> Tensor:
    from gsplat import rasterization

    intrinsics = torch.eye(3, device=means.device).repeat(len(means), 1, 1, 1)  # a camera a scene
    for index, (row, column) in enumerate([(0, 0), (1, 1), (0, 2), (1, 2)]):
        intrinsics[:, 0, row, column] = size * cameras[:, index]
    poses = torch.eye(4, device=means.device).repeat(len(means), 1, 1, 1)
    options = {"near_plane": NEAR, "eps2d": BLUR, "packed": False, "covars": covariances}
    rgb, alpha, _ = rasterization(
        means, None, None, opacities, colours, poses, intrinsics, size, size, **options
    )
    return torch.cat([rgb, alpha], -1)[:, 0].permute(0, 3, 1, 2)


def splat(
    means: Tensor,  # [V, N, 3], in each view's camera space
    covariances: Tensor,  # [V, N, 3, 3]
    opacities: Tensor,  # [V, N]
    colours: Tensor,  # [V, N, 3]
    cameras: Tensor,  # [V, (fx, fy, cx, cy)], in image widths
    size: int,
    splatter: str = "torch",
) -> Tensor:
    """[V, 4, size, size]: colour over black, and alpha."""
    if splatter == "gsplat":
        return _splat_gsplat(means, covariances, opacities, colours, cameras, size)
    table = tabulate(means, covariances, opacities, colours, cameras, size)
    return splat_torch.blend(table, means[..., 2].detach(), size)
