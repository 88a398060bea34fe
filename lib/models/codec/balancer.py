"""EnCodec's balancer: a loss's weight is its share of the gradient, whatever the loss's scale."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ...distributed import mean_over_ranks
from ..gan import gradient_at


class Balancer(nn.Module):
    """A step uses the norms of the steps before it, so how its batch is divided does not matter.

    Only a loss's first step has to use the norm of the micro-batch at hand.
    """

    running: Tensor  # [2, losses]: decayed sums of the norms and of ones
    seen: Tensor  # the same for this step alone

    def __init__(self, names: Sequence[str], decay: float) -> None:
        super().__init__()
        self.names = list(names)
        self.decay = decay
        self.register_buffer("running", torch.zeros(2, len(names)))
        self.register_buffer("seen", torch.zeros(2, len(names)), persistent=False)

    def forward(
        self,
        losses: Mapping[str, Tensor],
        weights: Mapping[str, float],
        detached: Tensor,
        output: Tensor,
        scaler: torch.GradScaler,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`losses` are batch means, computed from a detached `copy` of `output`.

        Returns a scalar whose gradient at `output` is the balanced one, averaged over the batch,
        and each loss's share of that gradient.
        """
        names = [name for name in losses if weights[name] > 0]
        gradients = [len(detached) * gradient_at(detached, losses[name], scaler) for name in names]
        norms = mean_over_ranks(torch.stack([g.flatten(1).norm(dim=1).mean() for g in gradients]))
        total = sum(weights[name] for name in names)
        balanced = torch.zeros_like(detached)
        shares = {}
        for name, gradient, norm in zip(names, gradients, norms, strict=True):
            column = self.names.index(name)
            self.seen[0, column] += norm
            self.seen[1, column] += 1
            norm_sum, count = self.running[:, column]
            usual = (norm_sum / count).where(norm_sum > 0, norm)
            scale = weights[name] / total / (usual + 1e-12)
            balanced += scale * gradient
            shares[f"share_{name}"] = scale * norm
        whole = torch.stack(list(shares.values())).sum()
        return (balanced * output).sum() / len(output), {k: v / whole for k, v in shares.items()}

    def update(self, finite: Tensor) -> None:
        """Once an optimizer step."""
        running = self.decay * self.running + self.seen / self.seen[1].clamp(min=1)
        self.running.copy_(running.where(finite, self.running))
        self.seen.zero_()
