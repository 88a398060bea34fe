"""Blending ellipses in plain PyTorch, with a hand-written backward pass.

Each tile of 4 x 4 pixels gets the list of its Gaussians, nearest first. Tiles whose lists are about
as long form a batch [pixel, tile, place in the list], which is blended by dense operations.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.autograd.function import once_differentiable

from .ellipses import LOG_OPACITY, MAX_ALPHA, MIN_ALPHA, nearest_first, tile_boxes

TILE = 4
CPU_BATCH = 2**15  # (tile, Gaussian) pairs; their work stays in the cache
GPU_BATCH = 2**21  # under 2 GB
KEPT_PAIRS = 2**20  # 270 MB; the backward pass weighs any others again
NO_LIGHT = 1e-12  # less becomes 0, before it is a subnormal number, which some CPUs are slow with


class Batch(NamedTuple):
    tiles: Tensor  # [T], counted through all views
    gaussians: Tensor  # [T, K]; short lists are padded with a transparent Gaussian


def count_pairs(tiles: Tensor, sides: Tensor, across: int, total: int) -> Tensor:
    """The length of each tile's list, on the CPU. This is the splatter's one wait for a GPU."""
    width, height = sides
    # Each box adds 1 from its first tile on, and takes it back past its right and lower edges.
    changes = torch.zeros(total + across + 1, dtype=torch.int32, device=tiles.device)
    one = torch.ones_like(tiles)
    below = tiles + height * across
    for corner, sign in ((tiles, one), (tiles + width, -one), (below, -one), (below + width, one)):
        changes.scatter_add_(0, corner.long(), sign)
    return changes[:total].cumsum(0).view(-1, across).cumsum(0).flatten().cpu()


def _list_gaussians(table: Tensor, depths: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """All tiles' lists end to end, and their lengths."""
    views, count = depths.shape
    across = math.ceil(size / TILE)
    total = views * across**2
    view = torch.arange(views, dtype=torch.int32, device=table.device)[:, None]
    (left, top), sides = tile_boxes(table, size, TILE)
    corners = ((view * across + top) * across + left).flatten()
    lengths = count_pairs(corners, sides.flatten(1), across, total)
    pairs = int(lengths.sum())

    order = (nearest_first(depths).int() + view * count).flatten()
    corners, width, height = (x.flatten().index_select(0, order) for x in (corners, *sides))
    areas = width * height
    owners = torch.repeat_interleave(areas, output_size=pairs)
    starts = areas.cumsum(0, dtype=torch.int32) - areas
    place = torch.arange(pairs, dtype=torch.int32, device=table.device)
    place -= starts.index_select(0, owners)  # within the Gaussian's box
    width = width.index_select(0, owners)
    row = (place / width).int()  # integer division is not vectorised
    tiles = corners.index_select(0, owners) + place + row * (across - width)
    by_tile = tiles.to(torch.int16 if total < 2**15 else torch.int32).argsort(stable=True)
    return order.index_select(0, owners).index_select(0, by_tile), lengths


def _batches(lists: Tensor, lengths: Tensor, padding: int) -> Iterator[Batch]:
    limit = CPU_BATCH if lists.device.type == "cpu" else GPU_BATCH
    ends = lengths.cumsum(0)
    lengths, tiles = lengths.sort(descending=True, stable=True)
    plan = torch.stack([tiles, ends[tiles] - lengths, lengths]).int()
    if lists.is_cuda:
        plan = plan.pin_memory().to(lists.device, non_blocking=True)
    lists = F.pad(lists, (1, 0), value=padding)
    occupied = int(lengths.count_nonzero())
    done = 0
    while done < occupied:
        longest = int(lengths[done])
        end = min(done + max(limit // longest, 1), occupied)
        tiles, starts, counts = plan[:, done:end, None]
        place = torch.arange(1, longest + 1, dtype=torch.int32, device=lists.device)
        index = (starts + place) * (counts + 1 - place).clamp_(0, 1)
        yield Batch(tiles.flatten().long(), lists.index_select(0, index.flatten()).view_as(index))
        done = end


class Weighed(NamedTuple):
    ellipses: Tensor  # [6, T, K], with centres counted from the middle of the tile
    rgba: Tensor  # [T, K, 4]
    passing: Tensor  # [16, T, K], as are the next two: 1 - alpha
    odds: Tensor  # alpha / (1 - alpha)
    weights: Tensor  # alpha, times the light that gets this far


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda:  # where float32 may mean TF32, which has three digits
        return (left.double() @ right.double()).to(left.dtype)
    return left @ right


def _terms(like: Tensor) -> Tensor:
    """[16, 6]: the logarithm of alpha is a polynomial in a pixel's place (u, v) in its tile."""
    steps = torch.arange(TILE, dtype=like.dtype, device=like.device) - (TILE - 1) / 2
    u = steps.repeat(TILE)
    v = steps.repeat_interleave(TILE)
    return torch.stack([torch.ones_like(u), u, v, -u * u / 2, -u * v, -v * v / 2], 1)


def _weigh(rows: Tensor, batch: Batch, terms: Tensor, across: int) -> Weighed:
    rows = rows.index_select(0, batch.gaussians.flatten()).unflatten(0, batch.gaussians.shape)
    ellipses = rows[..., :6].permute(2, 0, 1).contiguous()
    x, y, a, b, c, log_opacity = ellipses
    x -= (batch.tiles % across * TILE + TILE / 2)[:, None]
    y -= (batch.tiles // across % across * TILE + TILE / 2)[:, None]
    slope_x = (a * x).addcmul_(b, y)
    slope_y = (b * x).addcmul_(c, y)
    middle = log_opacity.addcmul(slope_x, x, value=-0.5).addcmul_(slope_y, y, value=-0.5)
    factors = torch.stack([middle, slope_x, slope_y, a, b, c]).flatten(1)
    log2_alpha = _product(terms / math.log(2), factors).unflatten(1, x.shape)  # exp2 is quicker
    alpha = log2_alpha.clamp_(math.log2(MIN_ALPHA / 2), math.log2(MAX_ALPHA)).exp2_()
    torch.threshold_(alpha, MIN_ALPHA, 0)
    passing = 1 - alpha
    odds = alpha.div_(passing)
    weights = torch.threshold_(passing.cumprod(2), NO_LIGHT, 0).mul_(odds)
    return Weighed(ellipses, rows[..., 6:], passing, odds, weights)


def _gradients(weighed: Weighed, d_tiles: Tensor, terms: Tensor) -> Tensor:
    """Of each pair's column of the table, [9, T, K], from those of the tiles, [T, 4, 16]."""
    ellipses, rgba, passing, odds, weights = weighed
    d_rgb = _product(d_tiles[:, :3], weights.transpose(0, 1)).transpose(0, 1)
    own = weights.mul_(_product(d_tiles.mT, rgba.mT).transpose(0, 1))
    so_far = own.cumsum(2)
    # More alpha adds the Gaussian's own colour, and dims all that is behind it.
    less_behind = so_far.sub_(so_far[..., -1:].clone())
    d_log_alpha = own.addcmul_(odds, less_behind)
    held = 1.0002 * (1 - MAX_ALPHA)  # no gradient passes the clamp; this is above its rounding
    d_log_alpha = torch.ops.aten.threshold_backward(d_log_alpha, passing, held)

    d_factors = _product(terms.T, d_log_alpha.flatten(1)).view_as(ellipses)
    d_middle, d_slope_x, d_slope_y, d_a, d_b, d_c = d_factors
    x, y, a, b, c, _ = ellipses
    pull_x = d_slope_x.addcmul(d_middle, x, value=-1)
    pull_y = d_slope_y.addcmul(d_middle, y, value=-1)
    d_x = (a * pull_x).addcmul_(b, pull_y)
    d_y = (b * pull_x).addcmul_(c, pull_y)
    d_a.addcmul_(x, d_slope_x + pull_x, value=0.5)
    d_b.addcmul_(x, pull_y).addcmul_(y, d_slope_x)
    d_c.addcmul_(y, d_slope_y + pull_y, value=0.5)
    return torch.stack([d_x, d_y, d_a, d_b, d_c, d_middle, *d_rgb])


class _Blend(torch.autograd.Function):
    """From the table to [tile, RGBA, pixel]."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, depths: Tensor, size: int) -> Tensor:
        lists, lengths = _list_gaussians(table, depths, size)
        # A row for each Gaussian, so that reading one misses the cache once, and one for padding.
        rows = table.new_ones(depths.numel() + 1, len(table) + 1)  # the extra column is alpha
        rows[:-1, :-1] = table.flatten(1).T
        rows[-1].zero_()
        rows[-1, LOG_OPACITY].fill_(math.log(MIN_ALPHA / 2))
        ctx.save_for_backward(rows, lists, lengths)
        ctx.across = math.ceil(size / TILE)
        ctx.shape = table.shape
        terms = _terms(rows)
        image = rows.new_zeros(len(lengths), 4, TILE**2)
        ctx.kept = []
        room = KEPT_PAIRS if ctx.needs_input_grad[0] else 0
        for batch in _batches(lists, lengths, depths.numel()):
            weighed = _weigh(rows, batch, terms, ctx.across)
            room -= batch.gaussians.numel()
            if room >= 0:
                ctx.kept.append(weighed)
            image[batch.tiles] = _product(weighed.weights.transpose(0, 1), weighed.rgba).mT
        return image

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_image: Tensor) -> tuple[Tensor, None, None]:
        rows, lists, lengths = ctx.saved_tensors
        terms = _terms(rows)
        d_table = rows.new_zeros(ctx.shape[0], len(rows))
        for batch in _batches(lists, lengths, len(rows) - 1):
            # Its gradients overwrite a kept batch, so that serves only once.
            weighed = ctx.kept.pop(0) if ctx.kept else _weigh(rows, batch, terms, ctx.across)
            d_pairs = _gradients(weighed, d_image[batch.tiles], terms)
            d_table.index_add_(1, batch.gaussians.flatten().long(), d_pairs.flatten(1))
        return d_table[:, :-1].view(ctx.shape), None, None


def blend(table: Tensor, depths: Tensor, size: int) -> Tensor:
    """From the table of `ellipses.tabulate` and depths [V, N], to [V, 4, size, size]."""
    across = math.ceil(size / TILE)
    tiles = _Blend.apply(table, depths, size)
    image = rearrange(tiles, "(v y x) c (i j) -> v c (y i) (x j)", y=across, x=across, i=TILE)
    return image[..., :size, :size]
