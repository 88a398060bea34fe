"""A head of Gaussians: posing it, rendering it, and saving it for splat viewers."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...faces.rig import Binding, Rig
from ...files import atomic_file
from .rasterizer import splat

PLY_FIELDS = (
    "x y z nx ny nz f_dc_0 f_dc_1 f_dc_2 opacity scale_0 scale_1 scale_2 rot_0 rot_1 rot_2 rot_3"
)
SH_CONSTANT = 0.28209479177387814


class Correctives(NamedTuple):
    """K learned blendshapes of place and colour, which the expression sets from -1 to 1."""

    readout: Tensor  # [B, E, K]
    origin: Tensor  # [B, E]; the expression at which all are 0
    changes: Tensor  # [B, K, N, 6]; metres, and the logarithm of a factor on each colour

    def at(self, expressions: Tensor) -> Tensor:
        """[B, T, E] to [B, T, N, 6]."""
        amounts = ((expressions - self.origin[:, None]) @ self.readout).tanh()
        return (amounts @ self.changes.flatten(2)).unflatten(2, (-1, 6))


class Gaussians(NamedTuple):
    """[B, N, ...] in the rig's space, without expression."""

    means: Tensor
    offsets: Tensor  # the means, less the rig's points
    scales: Tensor
    quaternions: Tensor  # unit; w, x, y, z
    opacities: Tensor
    colours: Tensor
    binding: Binding | None = None  # unless they are at the rig's own points
    correctives: Correctives | None = None
    sheet: int = 0  # the side of the photo whose pixels they are, if they are


def rotation_matrices(quaternions: Tensor) -> Tensor:
    w, x, y, z = quaternions.unbind(-1)
    entries = [
        *(1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        *(2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        *(2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    ]
    return torch.stack(entries, -1).unflatten(-1, (3, 3))


def quaternions_of(rotations: Tensor) -> Tensor:
    """From [..., 3, 3]."""
    xx, xy, xz, yx, yy, yz, zx, zy, zz = rotations.flatten(-2).unbind(-1)
    entries = [  # 4 q q^T, whose every row is a multiple of q
        *(1 + xx + yy + zz, zy - yz, xz - zx, yx - xy),
        *(zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx),
        *(xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy),
        *(yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz),
    ]
    rows = torch.stack(entries, -1).unflatten(-1, (4, 4))
    largest = rows.diagonal(dim1=-2, dim2=-1).argmax(-1)
    return F.normalize(rows.take_along_dim(largest[..., None, None], -2)[..., 0, :], dim=-1)


def _animated(
    head: Gaussians, rig: Rig, expressions: Tensor, joints: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Means and colours [B, T, N, 3], and between them the scaled axes [B, T, N, 3, 3]."""
    means, turns = rig.animate(head.means, expressions, joints, head.binding)
    axes = turns @ (rotation_matrices(head.quaternions) * head.scales[..., None, :])[:, None]
    colours = head.colours[:, None].expand_as(means)
    if head.correctives:
        moves, shading = head.correctives.at(expressions).split(3, -1)
        means = means + (turns * moves[..., None, :]).sum(-1)
        colours = (colours * shading.exp()).clamp(max=1)
    return means, axes, colours


def posed(head: Gaussians, rig: Rig, expressions: Tensor, joints: Tensor) -> Gaussians:
    """As they are in the first frame."""
    means, axes, colours = (x[:, 0] for x in _animated(head, rig, expressions, joints))
    directions, scales, _ = torch.linalg.svd(axes)  # a blend of turns also shears
    rotations = directions * torch.linalg.det(directions)[..., None, None]  # never a mirror
    return head._replace(
        means=means, scales=scales, quaternions=quaternions_of(rotations), colours=colours
    )


def render(
    head: Gaussians,
    rig: Rig,
    expressions: Tensor,  # [B, T, E]
    joints: Tensor,  # [B, T, J, 3, 4]
    cameras: Tensor,  # [B, T, 4]
    size: int,
    splatter: str,
) -> Tensor:
    """[B x T, 4, size, size], in one call of the splatter. Call it outside autocast."""
    means, axes, colours = (x.flatten(0, 1) for x in _animated(head, rig, expressions, joints))
    opacities = head.opacities.repeat_interleave(expressions.shape[1], 0)
    # A splatter widens each Gaussian to about a pixel, and smaller ones would hide each other.
    factor = max(math.ceil(head.sheet / size), 1)
    images = splat(
        means, axes @ axes.mT, opacities, colours, cameras.flatten(0, 1), factor * size, splatter
    )
    return F.avg_pool2d(images, factor) if factor > 1 else images


def premultiplied(images: Tensor) -> Tensor:
    """RGBA uint8 [..., H, W, 4] as the splatter would give it: [V, 4, H, W], colour over black."""
    rgb, alpha = (images.flatten(0, -4).permute(0, 3, 1, 2) / 255).split(3, 1)
    return torch.cat([rgb * alpha, alpha], 1)


def composite(images: Tensor, greys: Tensor | float) -> Tensor:
    """[V, 4, H, W] on plain backgrounds: [V, 3, H, W]."""
    backgrounds = greys.reshape(-1, 1, 1, 1) if isinstance(greys, Tensor) else greys
    return images[:, :3] + (1 - images[:, 3:]) * backgrounds


def write_ply(path: Path, head: Gaussians) -> None:
    """The batch's first head."""
    columns = [
        head.means,
        torch.zeros_like(head.means),
        (head.colours - 0.5) / SH_CONSTANT,
        head.opacities.logit(1e-6)[..., None],
        head.scales.clamp(min=1e-12).log(),
        head.quaternions,
    ]
    table = torch.cat(columns, -1)[0].cpu().numpy().astype("<f4")
    properties = "".join(f"property float {name}\n" for name in PLY_FIELDS.split())
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(table)}\n{properties}"
    with atomic_file(path) as temporary:
        temporary.write_bytes(header.encode() + b"end_header\n" + table.tobytes())
