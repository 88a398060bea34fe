"""EnCodec's balancer: a loss's weight is its share of the gradient, whatever the loss's scale."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...distributed import mean_over_ranks
from ..gan import gradient_at

VERSION_1_NAMES = ("l1", "l2", "mel", "msspec", "mrstft", "si_snr", "adv", "feat")


class Balancer:
    """A step uses the norms of the steps before it, so how its batch is divided does not matter.

    Only a loss's first step has to use the norm of the micro-batch at hand.
    """

    def __init__(self, decay: float, device: torch.device) -> None:
        self.names: list[str] = []
        self.decay = decay
        # Rows: sums of the norms, and of ones. `running` decays; `seen` is of this step alone.
        self.running = torch.zeros(2, 0, device=device)
        self.seen = torch.zeros_like(self.running)

    def state_dict(self) -> dict[str, Any]:
        return {"names": self.names, "running": self.running}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """By name, so that losses may come and go."""
        for name, sums in zip(state.get("names", VERSION_1_NAMES), state["running"].T, strict=True):
            column = self._column(name)
            self.running[:, column] = sums

    def _column(self, name: str) -> int:
        if name not in self.names:
            self.names.append(name)
            self.running = F.pad(self.running, (0, 1))
            self.seen = F.pad(self.seen, (0, 1))
        return self.names.index(name)

    def __call__(
        self,
        losses: Mapping[str, Tensor],
        weights: Mapping[str, float],
        detached: Tensor,
        output: Tensor,
        scaler: torch.GradScaler,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`losses` are batch means, computed from a `detached` copy of `output`.

        Returns a scalar whose gradient at `output` is the balanced one, averaged over the batch,
        and each loss's share of that gradient.
        """
        names = [name for name in losses if weights[name] > 0]
        gradients = [len(output) * gradient_at(detached, losses[name], scaler) for name in names]
        norms = mean_over_ranks(torch.stack([g.flatten(1).norm(dim=1).mean() for g in gradients]))
        total = sum(weights[name] for name in names)
        balanced = torch.zeros_like(detached)
        shares = {}
        for name, gradient, norm in zip(names, gradients, norms, strict=True):
            column = self._column(name)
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
