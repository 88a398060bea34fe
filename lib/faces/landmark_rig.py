"""A rig fitted to tracked faces, which needs no licensed model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from ..schemas.avatar import RigConfig
from .geometry import EYES, LIPS, MOUTH, canonical, unpose
from .rig import MOUTH_BACK, SKIN, TEETH, Rig

SHELL_RADII = np.array([0.095, 0.125, 0.11])
SHELL_CENTRE = np.array([0, -0.025, 0.02])
NECK_PIVOT = np.array([0, 0.09, 0.04])
NOSE_BRIDGE = np.array([0, -0.02, -0.07])
# A tracker takes a blink or an open jaw for a nod, or for a step closer. Hair and shoulders would
# jitter with that, so they follow only what exceeds these changes, along x, y and z.
SKULL_TURN_SLACK = np.radians([4, 0, 0])
SKULL_SLACK = np.array([0, 0.001, 0.03])
TORSO_SLACK = np.array([0.015, 0.015, 0.05])
FACE_LIMIT = 0.003  # of a face Gaussian's offset and scale; looser ones smear the mouth
# The weights of head, skull and torso in a rig for pixels. A model scales them, so a 0 stays 0.
FACE_SKIN = (0.9, 0.1, 0)
HAIR_SKIN = (0.1, 0.9, 0)
TORSO_SKIN = (0, 0.02, 0.98)
BODY_LIMIT = 0.04  # of the others' offsets


class _Part(NamedTuple):
    corners: np.ndarray
    mix: np.ndarray
    offset: np.ndarray
    head_share: np.ndarray
    max_offset: np.ndarray
    max_scale: np.ndarray


def _even(count: int) -> np.ndarray:
    """[count, 2] in the unit square, with no large gaps: the additive sequence R2."""
    return (0.5 + np.arange(count)[:, None] / 1.324717957 ** np.array([1, 2])) % 1


def _farthest(points: np.ndarray, density: np.ndarray, count: int) -> list[int]:
    """Picks each next point where the gap is widest, so that no hole shows what lies behind."""
    gaps = np.full(len(points), np.inf)
    chosen = []
    columns = points.T.copy()
    for _ in range(count):
        chosen.append(int(gaps.argmax()))
        gaps = np.minimum(gaps, density * np.square(columns - points[chosen[-1], :, None]).sum(0))
    return chosen


def _on_mesh(corners: np.ndarray, mix: np.ndarray, offset: np.ndarray, spacing: float) -> _Part:
    ones = np.ones(len(mix))
    scale = max(FACE_LIMIT, 0.7 * spacing)
    return _Part(corners, mix, offset * ones[:, None], ones, FACE_LIMIT * ones, scale * ones)


def _free(positions: np.ndarray, head_share: np.ndarray | float, area: float) -> _Part:
    ones = np.ones(len(positions))
    zeros = np.zeros_like(positions)
    scale = 0.8 * np.sqrt(area / len(positions))
    return _Part(zeros, zeros, positions, head_share * ones, BODY_LIMIT * ones, scale * ones)


def _skin(template: np.ndarray, triangles: np.ndarray, count: int) -> tuple[_Part, float]:
    """Spread by area, and more densely round the mouth. Also gives the mean spacing."""
    a, b, c = template[triangles].swapaxes(0, 1)
    areas = np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2
    shares = np.cumsum(areas)
    offered = 4 * count
    corners = triangles[np.searchsorted(shares, (np.arange(offered) + 0.5) / offered * shares[-1])]
    u, v = _even(offered).T
    mix = np.stack([1 - np.sqrt(u), np.sqrt(u) * (1 - v), np.sqrt(u) * v], 1)
    points = (template[corners] * mix[..., None]).sum(1)
    near_mouth = np.linalg.norm(points - template[MOUTH].mean(0), axis=1) < 0.03
    chosen = _farthest(points, 1 + near_mouth, count)
    spacing = float(np.sqrt(shares[-1] / count))
    return _on_mesh(corners[chosen], mix[chosen], np.zeros(3), spacing), spacing


def _between(
    upper: list[int], lower: list[int], count: int, offsets: np.ndarray, spacing: float
) -> _Part:
    """Points that stretch from one edge to another, moved by between offsets[0] and offsets[1]."""
    along, across = _even(count).T
    segment, within = np.divmod(along * (len(upper) - 1), 1)
    first = segment.astype(int)
    (top, bottom) = np.array([upper, lower])
    corners = np.stack([top[first], top[first + 1], bottom[first + (within > 0.5)]], 1)
    stretch = across * (upper != lower)
    mix = np.stack([(1 - stretch) * (1 - within), (1 - stretch) * within, stretch], 1)
    return _on_mesh(corners, mix, offsets[0] + across[:, None] * (offsets[1] - offsets[0]), spacing)


def _strip(upper: list[int], lower: list[int]) -> np.ndarray:
    """Triangles that close an opening."""
    above = np.stack([upper[:-1], upper[1:], lower[:-1]], 1)
    below = np.stack([upper[1:], lower[1:], lower[:-1]], 1)
    return np.concatenate([above, below])


def _shell(template: np.ndarray, count: int) -> _Part:
    """Hair and ears. It is open over the face, and reaches in behind the face's rim."""
    height, turn = _even(8 * count).T
    y = 2 * height - 1
    ring = 2 * np.sqrt(height * (1 - height))
    sphere = np.stack([ring * np.sin(2 * np.pi * turn), y, ring * np.cos(2 * np.pi * turn)], 1)
    points = SHELL_CENTRE + SHELL_RADII * sphere
    low = template[:, :2].min(0)
    high = template[:, :2].max(0)
    from_face = np.linalg.norm((2 * points[:, :2] - low - high) / (high - low), axis=1)
    over_face = (from_face < 0.92) & (points[:, 2] < 0)
    under_chin = (points[:, 1] > 0.06) & (points[:, 2] < 0)
    kept = np.flatnonzero(~over_face & ~under_chin & (points[:, 2] < 0.08))[:count]
    points = points[kept]
    nearness = np.clip((1.3 - from_face[kept]) / 0.3, 0, 1)
    beside = np.square(points[:, None, :2] - template[:, :2]).sum(2).argmin(1)
    points[:, 2] += nearness * (template[beside, 2] + 0.006 - points[:, 2]).clip(0)
    return _free(points, 1.0, 0.08)


def _neck(count: int) -> _Part:
    drop, turn = _even(count).T
    angle = 2.2 * (2 * turn - 1)
    points = np.stack([0.06 * np.sin(angle), 0.04 + 0.13 * drop, 0.035 - 0.06 * np.cos(angle)], 1)
    return _free(points, np.clip(1 - 1.5 * drop, 0, 1), 0.034)


def _shoulders(count: int) -> _Part:
    across, drop = _even(count).T
    x = 0.23 * (2 * across - 1)
    top = 0.08 + 0.2 * np.abs(x)
    points = np.stack([x, top + (0.25 - top) * drop, 0.04 - 0.07 * np.sqrt(drop) + x**2], 1)
    return _free(points, 0.0, 0.068)


def fit_rig(
    clips: Sequence[np.ndarray], triangles: np.ndarray, cfg: RigConfig, for_pixels: bool = False
) -> Rig:
    """From each training clip's faces in the camera's space, [F, 478, 3]."""
    rough = np.mean([canonical(clip[0]) for clip in clips], 0)
    means = []
    covariance = np.zeros((rough.size, rough.size))
    for clip in clips:
        shapes, _ = unpose(clip, rough)
        means.append(shapes.mean(0))
        changes = (shapes - means[-1]).reshape(len(shapes), -1)
        covariance += changes.T @ changes
    template = np.mean(means, 0)
    components = np.linalg.eigh(covariance)[1][:, ::-1][:, : cfg.expressions]

    def share(percent: int) -> int:
        return cfg.points * percent // 100

    face, spacing = _skin(template, triangles, share(46))
    upper, lower = LIPS
    eyes = [_between(*eye, share(1), np.array([[0, 0, 0.002]] * 2), spacing) for eye in EYES]
    mouth_back = _between(upper, lower, share(2), np.array([[0, 0, 0.012]] * 2), spacing)
    top, bottom = (lip[2:-2] if for_pixels else lip for lip in LIPS)  # the corners are dark
    teeth = [
        _between(top, top, share(1), np.array([[0, -1e-3, 7e-3], [0, 5e-3, 7e-3]]), spacing),
        _between(bottom, bottom, share(1), np.array([[0, 2e-3, 9e-3], [0, -2e-3, 9e-3]]), spacing),
    ]
    parts = [face, *eyes, mouth_back, *teeth, _neck(share(8)), _shoulders(share(15))]
    parts.append(_shell(template, cfg.points - sum(len(part.mix) for part in parts)))
    whole = _Part(*map(np.concatenate, zip(*parts, strict=True)))
    skin = np.stack([whole.head_share, 1 - whole.head_share], 1)
    surface = {}
    if for_pixels:
        on_mesh = whole.mix.sum(1) > 0
        surface["lining"] = np.flatnonzero(on_mesh)
        counts = [share(46) + 2 * share(1), share(2), 2 * share(1)]
        surface["tissue"] = np.repeat([SKIN, MOUTH_BACK, TEETH], counts)
        skin = np.where(on_mesh[:, None], FACE_SKIN, skin @ [HAIR_SKIN, TORSO_SKIN])
        surface["triangles"] = np.concatenate([triangles, *(_strip(*eye) for eye in EYES)])
        surface["vertex_skin"] = np.tile(FACE_SKIN, (len(template), 1))
    return Rig(
        template=template,
        identity_basis=np.zeros((*template.shape, 0)),
        expression_basis=components.reshape(*template.shape, -1).copy(),
        joint_regressor=np.zeros((0, len(template))),
        skin=skin,
        **surface,
        **whole._asdict(),
    )


def _steadied(changes: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Changes well below their limits all but vanish, and large ones lose at most that much."""
    return changes - limits * np.tanh(changes / limits.clip(min=1e-9))


def joints_for(rig: Rig, poses: np.ndarray, photo_pose: np.ndarray) -> np.ndarray:
    """Head poses [F, 3, 4] to the joints' transforms [F, J, 3, 4].

    The first joint is the head. The last is the torso, which follows the neck and never turns.
    A rig for pixels has the skull between them; it and the torso ignore the tracker's errors.
    """

    def moved(point: np.ndarray) -> np.ndarray:
        return (poses - photo_pose) @ np.append(point, 1)

    torsos = np.broadcast_to(np.eye(3, 4), poses.shape).copy()
    torsos[..., 3] = photo_pose @ np.append(NECK_PIVOT, 1) - NECK_PIVOT
    if rig.skin.shape[1] == 2:
        torsos[..., 3] += moved(NECK_PIVOT)
        return np.stack([poses, torsos], 1)
    torsos[..., 3] += _steadied(moved(NECK_PIVOT), TORSO_SLACK)

    angles = Rotation.from_matrix(poses[..., :3] @ photo_pose[:, :3].T).as_rotvec()
    turns = (
        Rotation.from_rotvec(_steadied(angles, SKULL_TURN_SLACK)).as_matrix() @ photo_pose[:, :3]
    )
    bridge = photo_pose @ np.append(NOSE_BRIDGE, 1) + _steadied(moved(NOSE_BRIDGE), SKULL_SLACK)
    skulls = np.dstack([turns, bridge - turns @ NOSE_BRIDGE])
    return np.stack([poses, skulls, torsos], 1)


def fit_expressions(rig: Rig, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Camera-space faces as neutral shapes [F, 478, 3], expressions [F, E] and head poses.

    What the basis explains is expression and the rest is identity, as it must be for one photo.
    """
    template = rig.template.cpu().numpy()
    basis = rig.expression_basis.cpu().numpy()
    shapes, poses = unpose(faces, template)
    expressions = np.tensordot(shapes - template, basis, 2)
    return shapes - np.tensordot(expressions, basis, (1, 2)), expressions, poses
