"""Rendering 3D Gaussians, in plain PyTorch anywhere or through gsplat on CUDA."""

import fcntl
import functools
import importlib.util
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...errors import require

NEAR = 0.01
BLUR = 0.3  # px^2, so that no Gaussian falls between pixels
MIN_ALPHA = 1 / 255
MAX_ALPHA = 0.999
PAIRS_AT_ONCE = 2**25  # of a pixel and a Gaussian; about 5 GB with their gradients
PADDED_ON = ("cuda",)  # where spare pairs cost less than waiting for an exact count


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


class Work(NamedTuple):
    """What splatting some Gaussians takes."""

    rows: int  # (row of pixels, Gaussian) pairs
    pairs: int  # (pixel, Gaussian) pairs, if each row is padded to its Gaussian's widest


def _span(middle: Tensor, half: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The first pixel whose centre is within `half` of `middle`, and the number of such pixels."""
    first = (middle - half - 0.5).ceil().clamp(0, size)
    end = (middle + half + 0.5).floor().clamp(0, size)
    return first.nan_to_num(0).long(), (end - first).nan_to_num(0).clamp(min=0).long()


def _expand(first: Tensor, counts: Tensor, total: int | None) -> tuple[Tensor, Tensor]:
    """Every pixel of each span, and that span's index. Without `total` it waits for the device."""
    owners = torch.repeat_interleave(counts, output_size=total)
    starts = first - (counts.cumsum(0) - counts)
    return starts.index_select(0, owners) + torch.arange(len(owners), device=first.device), owners


def _extents(ellipses: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Where each Gaussian reaches MIN_ALPHA: d^T C^-1 d there, top row, height and widest row."""
    x, y, a, b, c, opacity = ellipses
    reach = 2 * (opacity / MIN_ALPHA).log()  # below 0 if it never does
    determinant = a * c - b * b
    top, height = _span(y, (reach * a / determinant).sqrt(), size)
    _, box_width = _span(x, (reach * c / determinant).sqrt(), size)
    chord = (2 * (reach / a).sqrt() + 1).nan_to_num(0).clamp(max=size).long()
    return reach, top, height, chord.minimum(box_width)


@torch.no_grad()
def count_work(ellipses: Tensor, size: int) -> list[Work]:
    """Of each view of [6, V, N]. This is the splatter's one wait for a GPU."""
    _, _, height, width = _extents(ellipses, size)
    totals = torch.stack([height.sum(1), (height * width).sum(1)], 1)
    return [Work(*view) for view in totals.tolist()]


@torch.no_grad()
def _pairs(ellipses: Tensor, size: int, work: Work, padded: bool) -> tuple[Tensor, Tensor]:
    """The (pixel, Gaussian) pairs that reach MIN_ALPHA, by pixel and then in the given order.

    Padding adds pairs that fall short of it, so that `work` gives their number in advance.
    """
    per_view = ellipses.shape[2]
    ellipses = ellipses.flatten(1)
    reach, top, height, width = _extents(ellipses, size)
    rows, owners = _expand(top, height, work.rows)
    x, y, a, b, c, reach = (values[owners] for values in (*ellipses[:5], reach))
    dy = rows + 0.5 - y
    half_width = ((b * b - a * c) * dy * dy + a * reach).clamp(min=0).sqrt() / a
    left, counts = _span(x - b * dy / a, half_width, size)
    if padded:
        counts = width[owners]
        left = left.minimum(size - counts)
    columns, spans = _expand(left, counts, work.pairs if padded else None)
    pixels = ((owners // per_view * size + rows) * size).index_select(0, spans) + columns
    pixels, order = pixels.int().sort(stable=True)
    return pixels.long(), owners.index_select(0, spans.index_select(0, order))


def _blend(table: Tensor, size: int, work: Work, padded: bool) -> Tensor:
    """From each view's ellipses and colours [9, V, N], nearest first, to [V, 4, size, size]."""
    views = table.shape[1]
    pixels, owners = _pairs(table[:6], size, work, padded)
    x, y, a, b, c, opacity, *rgb = (row.index_select(0, owners) for row in table.flatten(1))
    centres = torch.arange(size, device=table.device, dtype=table.dtype) + 0.5
    dx = centres.repeat(views * size).index_select(0, pixels) - x
    dy = centres.repeat_interleave(size).repeat(views).index_select(0, pixels) - y
    alpha = opacity * (-0.5 * (dx * (a * dx + 2 * b * dy) + c * dy * dy)).exp()
    alpha = alpha.clamp(max=MAX_ALPHA)
    if padded:
        alpha = F.threshold(alpha, MIN_ALPHA, 0)

    # One running sum over all pixels, less its value where each pixel begins; hence float64.
    passed = F.pad((-alpha).log1p().cumsum(0, dtype=torch.float64), (1, 0))
    starts = torch.searchsorted(pixels, torch.arange(views * size * size, device=table.device))
    at_start = passed.index_select(0, starts).index_select(0, pixels)
    weight = alpha * (passed[:-1] - at_start).to(alpha.dtype).exp()
    blank = alpha.new_zeros(len(starts))
    channels = [blank.index_add(0, pixels, value) for value in (*(weight * v for v in rgb), weight)]
    return torch.stack(channels).view(4, views, size, size).transpose(0, 1)


def _groups(views: list[Work]) -> tuple[list[int], list[Work]]:
    """Runs of views with at most PAIRS_AT_ONCE pairs, or of one view: their lengths and work."""
    lengths: list[int] = []
    totals: list[Work] = []
    for view in views:
        if totals and totals[-1].pairs + view.pairs <= PAIRS_AT_ONCE:
            lengths[-1] += 1
            totals[-1] = Work(totals[-1].rows + view.rows, totals[-1].pairs + view.pairs)
        else:
            lengths.append(1)
            totals.append(view)
    return lengths, totals


def _splat_torch(
    means: Tensor,
    covariances: Tensor,
    opacities: Tensor,
    colours: Tensor,
    cameras: Tensor,
    size: int,
) -> Tensor:
    """Its time follows the pixels that each Gaussian covers. Its memory is that of a few views."""
    centres, flat = project(means, covariances, cameras, size)
    xx = flat[..., 0, 0]
    xy = flat[..., 0, 1]
    yy = flat[..., 1, 1]
    conic = torch.stack([yy, -xy, xx]) / (xx * yy - xy * xy)
    opacities = opacities * (means[..., 2] > NEAR)
    table = torch.cat([centres.movedim(-1, 0), conic, opacities[None], colours.movedim(-1, 0)])
    table = table.take_along_dim(means[None, ..., 2].argsort(stable=True), 2)  # nearest first

    padded = table.device.type in PADDED_ON
    lengths, totals = _groups(count_work(table[:6], size))
    if len(lengths) == 1:
        return _blend(table, size, totals[0], padded)
    groups = zip(table.split(lengths, 1), totals, strict=True)
    return torch.cat(
        [checkpoint(_blend, part, size, work, padded, use_reentrant=False) for part, work in groups]
    )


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
