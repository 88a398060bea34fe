"""The optimizer's settings, its rate at a step, weight averaging, and non-finite steps."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .errors import require
from .schemas.common import OptimizerConfig


def adamw_options(cfg: OptimizerConfig) -> dict[str, Any]:
    betas = (cfg.beta1, cfg.beta2)
    return {"lr": cfg.lr, "betas": betas, "weight_decay": cfg.weight_decay, "fused": True}


def lr_at(step: int, cfg: OptimizerConfig) -> float:
    """Linear warm-up, then constant or cosine decay. Steps count from 1."""
    step = max(step, 1)
    if step < cfg.warmup_steps:
        return cfg.lr * step / cfg.warmup_steps
    if not cfg.decay_steps:
        return cfg.lr
    progress = min((step - cfg.warmup_steps) / (cfg.decay_steps - cfg.warmup_steps), 1)
    cosine = (1 + math.cos(math.pi * progress)) / 2
    return cfg.lr * (cfg.final_lr_ratio + (1 - cfg.final_lr_ratio) * cosine)


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


@torch.no_grad()
def update_ema(ema: nn.Module, model: nn.Module, step: int, decay: float) -> None:
    """The decay warms up, so an early average is not mostly the random start."""
    weight = 1 - min(decay, step / (step + 9))
    torch._foreach_lerp_(list(ema.parameters()), list(model.parameters()), weight)


class FiniteGuard:
    """Makes a fused optimizer skip a step with non-finite gradients, without waiting for the GPU.

    Gradients are already averaged, so all ranks skip together.
    """

    def __init__(
        self,
        limit: int,
        optimizers: Iterable[torch.optim.Optimizer],
        buffers: Iterable[Tensor] = (),
    ) -> None:
        """`buffers` are what a forward pass changes, such as BatchNorm's; a skip puts them back."""
        self.limit = limit
        self.buffers = [(buffer, buffer.clone()) for buffer in buffers]
        self.skips: list[Tensor] = []
        self.in_a_row = 0
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(self._flag)

    def _flag(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        # GradScaler sets this flag too, but for each optimizer alone, and only in fp16.
        optimizer.found_inf = self.skips[-1]  # type: ignore[attr-defined]

    def allows_step(self, grad_norm: Tensor) -> Tensor:
        """Call before the optimizers step. Returns whether this step counts."""
        self.skips.append((~grad_norm.isfinite()).float())
        finite = self.skips[-1] == 0
        for buffer, clean in self.buffers:
            buffer.copy_(clean.copy_(buffer.where(finite, clean)))
        return finite

    def report(self) -> dict[str, float]:
        """For a log step. Ends the run after too many skips in a row."""
        skips = torch.stack(self.skips).tolist()
        self.skips = []
        for skipped in skips:
            self.in_a_row = self.in_a_row + 1 if skipped else 0
            require(
                self.in_a_row < self.limit,
                f"{self.limit} steps in a row had non-finite gradients (run.max_skipped_steps); "
                "look at the data and the rate. The checkpoints are untouched",
            )
        return {"train/skipped_steps": sum(skips)}
