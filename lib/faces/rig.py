"""What moves an avatar's points: a mesh with blendshapes, and joints. Stored with the model."""

import torch
from einops import einsum
from torch import Tensor, nn


class Rig(nn.Module):
    """V vertices, N points, J joints; metres.

    A point is a fixed mix of three vertices plus a fixed offset. With a mix of zeros it is at
    its offset, for parts such as hair that the mesh lacks.
    """

    template: Tensor  # [V, 3]
    identity_basis: Tensor  # [V, 3, I]; empty where identity is not a sum of shapes
    expression_basis: Tensor  # [V, 3, E]
    joint_regressor: Tensor  # [J, V]; empty where the joints are fixed
    corners: Tensor  # long [N, 3]
    mix: Tensor  # [N, 3]
    offset: Tensor  # [N, 3]
    skin: Tensor  # [N, J]
    max_offset: Tensor  # [N]; how far a Gaussian may stray from its point, along each axis
    max_scale: Tensor  # [N]

    def __init__(self, **arrays: object) -> None:
        super().__init__()
        for name in Rig.__annotations__:
            dtype = torch.long if name == "corners" else torch.float32
            self.register_buffer(name, torch.as_tensor(arrays[name], dtype=dtype).contiguous())

    def _at_points(self, vertices: Tensor) -> Tensor:
        return (vertices[..., self.corners, :] * self.mix[..., None]).sum(-2)

    def points(self, vertices: Tensor) -> Tensor:
        """[..., V, 3] to [..., N, 3]."""
        return self._at_points(vertices) + self.offset

    def animate(self, points: Tensor, expressions: Tensor, joints: Tensor) -> tuple[Tensor, Tensor]:
        """Points [B, N, 3] under expressions [B, T, E] and joints' transforms [B, T, J, 3, 4].

        Returns where they go, [B, T, N, 3], and how they turn, [B, T, N, 3, 3].
        """
        moves = self._at_points(
            einsum(self.expression_basis, expressions, "v x e, b t e -> b t v x")
        )
        transforms = einsum(self.skin, joints, "n j, b t j x y -> b t n x y")
        turns = transforms[..., :3]
        shifts = transforms[..., 3]
        return (turns * (points[:, None] + moves)[..., None, :]).sum(-1) + shifts, turns
