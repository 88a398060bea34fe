"""A head of Gaussians: posing it, rendering it, and saving it for splat viewers."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...faces.rig import Rig
from ...files import atomic_file
from .rasterizer import splat

PLY_FIELDS = (
    "x y z nx ny nz f_dc_0 f_dc_1 f_dc_2 opacity scale_0 scale_1 scale_2 rot_0 rot_1 rot_2 rot_3"
)
SH_CONSTANT = 0.28209479177387814


class Gaussians(NamedTuple):
    """[B, N, ...] in the rig's space, without expression."""

    means: Tensor
    offsets: Tensor  # the means, less the rig's points
    scales: Tensor
    quaternions: Tensor  # unit; w, x, y, z
    opacities: Tensor
    colours: Tensor


def rotation_matrices(quaternions: Tensor) -> Tensor:
    w, x, y, z = quaternions.unbind(-1)
    entries = [
        *(1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        *(2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        *(2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    ]
    return torch.stack(entries, -1).unflatten(-1, (3, 3))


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
    means, turns = rig.animate(head.means, expressions, joints)
    axes = turns @ (rotation_matrices(head.quaternions) * head.scales[..., None, :])[:, None]
    opacities, colours = (
        x.repeat_interleave(means.shape[1], 0) for x in (head.opacities, head.colours)
    )
    covariances = (axes @ axes.mT).flatten(0, 1)
    return splat(
        means.flatten(0, 1), covariances, opacities, colours, cameras.flatten(0, 1), size, splatter
    )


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
