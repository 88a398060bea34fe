"""Rendering 3D Gaussians, in plain PyTorch anywhere or through gsplat on CUDA."""

import fcntl
import functools
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import require

NEAR = 0.01
BLUR = 0.3  # px^2, so that no Gaussian falls between pixels
MIN_ALPHA = 1 / 255
MAX_ALPHA = 0.999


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


def project(
    means: Tensor, covariances: Tensor, cameras: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """Centres [V, N, 2] and covariances [V, N, 2, 2] in pixels."""
    focal = cameras[:, None, :2]
    centre = cameras[:, None, 2:]
    depth = means[..., 2:].clamp(min=NEAR)
    slope = means[..., :2] / depth
    # Far outside the view the linearisation would blow a Gaussian up to cover it.
    held = slope.clamp((-0.15 - centre) / focal, (1.15 - centre) / focal)
    zoom = size * focal / depth
    jacobian = torch.cat([torch.diag_embed(zoom), -(zoom * held)[..., None]], -1)
    blur = BLUR * torch.eye(2, device=means.device)
    return size * (focal * slope + centre), jacobian @ covariances @ jacobian.mT + blur


def _expand(low: Tensor, high: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Every pixel number whose centre is within each range, and the number of that range."""
    first = (low - 0.5).ceil().clamp(0, size)
    end = (high + 0.5).floor().clamp(0, size)
    counts = (end - first).nan_to_num(0).clamp(min=0).long()
    owners = torch.repeat_interleave(counts)
    starts = first.long() - (counts.cumsum(0) - counts)
    return starts.index_select(0, owners) + torch.arange(len(owners), device=low.device), owners


@torch.no_grad()
def _pairs(shapes: Tensor, per_view: int, size: int) -> tuple[Tensor, Tensor]:
    """The (pixel, Gaussian) pairs that reach MIN_ALPHA, by pixel and then in the given order."""
    x, y, a, b, c, opacity = shapes
    reach = 2 * (opacity / MIN_ALPHA).log()  # d^T C^-1 d at the edge; below 0 for none
    half_height = (reach * a / (a * c - b * b)).sqrt()
    rows, owners = _expand(y - half_height, y + half_height, size)
    x, y, a, b, c, reach = (values[owners] for values in (x, y, a, b, c, reach))
    dy = rows + 0.5 - y
    middle = x - b * dy / a
    half_width = ((b * b - a * c) * dy * dy + a * reach).sqrt() / a
    columns, spans = _expand(middle - half_width, middle + half_width, size)
    pixels = ((owners // per_view * size + rows) * size).index_select(0, spans) + columns
    pixels, order = pixels.sort(stable=True)
    return pixels, owners.index_select(0, spans.index_select(0, order))


def _splat_torch(
    means: Tensor,
    covariances: Tensor,
    opacities: Tensor,
    colours: Tensor,
    cameras: Tensor,
    size: int,
) -> Tensor:
    """Its cost follows the pixels that each Gaussian covers."""
    views, count = opacities.shape
    centres, flat = project(means, covariances, cameras, size)
    xx = flat[..., 0, 0]
    xy = flat[..., 0, 1]
    yy = flat[..., 1, 1]
    conic = torch.stack([yy, -xy, xx]) / (xx * yy - xy * xy)
    opacities = opacities * (means[..., 2] > NEAR)
    table = torch.cat([centres.movedim(-1, 0), conic, opacities[None], colours.movedim(-1, 0)])
    table = table.take_along_dim(means[None, ..., 2].argsort(stable=True), 2).flatten(
        1
    )  # near first
    pixels, owners = _pairs(table[:6], count, size)

    x, y, a, b, c, opacity, *rgb = (row.index_select(0, owners) for row in table)
    centres_1d = torch.arange(size, device=means.device, dtype=means.dtype) + 0.5
    dx = centres_1d.repeat(views * size).index_select(0, pixels) - x
    dy = centres_1d.repeat_interleave(size).repeat(views).index_select(0, pixels) - y
    alpha = (opacity * (-0.5 * (dx * (a * dx + 2 * b * dy) + c * dy * dy)).exp()).clamp(
        max=MAX_ALPHA
    )

    # One running sum over all pixels, less its value where each pixel begins; hence float64.
    passed = F.pad((-alpha).log1p().cumsum(0, dtype=torch.float64), (1, 0))
    counts = pixels.bincount(minlength=views * size * size)
    at_start = passed.index_select(0, counts.cumsum(0) - counts)
    weight = alpha * (passed[:-1] - at_start.index_select(0, pixels)).to(alpha.dtype).exp()
    blank = alpha.new_zeros(len(counts))
    channels = [blank.index_add(0, pixels, value) for value in (*(weight * v for v in rgb), weight)]
    return torch.stack(channels).view(4, views, size, size).transpose(0, 1)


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
    function = _splat_gsplat if splatter == "gsplat" else _splat_torch
    return function(means, covariances, opacities, colours, cameras, size)
