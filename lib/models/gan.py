"""Adversarial losses that let one pass of a discriminator train both networks.

The discriminator sees a detached copy of the output. Its own loss then stops at that copy, and
the generator's losses are carried across by their gradient there, which leaves its weights alone.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..distributed import mean_over_ranks
from ..schemas.common import PatchDiscriminatorConfig

Losses = dict[str, Tensor]


def hinge(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    return F.relu(1 - real_logits.float()) + F.relu(1 + fake_logits.float())


def gan_losses(
    real: Sequence[Sequence[Tensor]], fake: Sequence[Sequence[Tensor]]
) -> tuple[Tensor, Losses]:
    """From each discriminator's features and logits: their own loss, and the generator's two."""
    own = []
    adv = []
    feat = []
    for (*real_maps, real_logits), (*fake_maps, fake_logits) in zip(real, fake, strict=True):
        own.append(hinge(real_logits, fake_logits).mean())
        adv.append(-fake_logits.float().mean())
        pairs = zip(real_maps, fake_maps, strict=True)
        gaps = [(a.detach() - b).abs().mean(dtype=torch.float32) for a, b in pairs]
        feat.append(torch.stack(gaps).mean())
    means = [torch.stack(losses).mean() for losses in (own, adv, feat)]
    return means[0], {"adv": means[1], "feat": means[2]}


def gradient_at(tensor: Tensor, loss: Tensor, scaler: torch.GradScaler) -> Tensor:
    """Taken at the scaler's scale, or it would underflow in fp16, and then unscaled."""
    (gradient,) = torch.autograd.grad(scaler.scale(loss), tensor, retain_graph=True)
    return gradient / scaler.scale(loss.new_ones(())) if scaler.is_enabled() else gradient


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, at: Tensor, value: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor, None, None]:
        return outer[0] * ctx.saved_tensors[0], None, None


def compile_gan_losses(discriminator: nn.Module, scaler: torch.GradScaler) -> None:
    """Compiles, in place, a module from (real, fake) to its own loss and the generator's.

    A compiled backward pass computes every gradient, whichever is asked for, and the balancer asks
    once a loss. So the generator's gradients are taken inside the forward graph, and only the
    discriminator's own are left for backward.
    """
    forward = discriminator.forward

    def kept_guards(guards: Sequence[Any]) -> list[bool]:
        # vjp reads torch's table of container types, which a later import may add to.
        return ["SUPPORTED_NODES" not in guard.name for guard in guards]

    @torch.compile(dynamic=False, options={"guard_filter_fn": kept_guards})
    def with_gradients(real: Tensor, fake: Tensor, scale: Tensor) -> tuple[Tensor, dict]:
        losses, backward, own = torch.func.vjp(  # type: ignore[misc]
            lambda x: forward(real, x)[::-1], fake, has_aux=True
        )
        known = {}
        for name, loss in losses.items():
            weights = {other: scale * (other == name) for other in losses}
            known[name] = loss.detach(), backward(weights)[0].detach() / scale
        return own, known

    def compiled(real: Tensor, fake: Tensor) -> tuple[Tensor, Losses]:
        scale = scaler.scale(real.new_ones(()))
        with torch._dynamo.config.patch(optimize_ddp=False):  # it would cut through the vjp
            own, known = with_gradients(real, fake.detach(), scale)
        return own, {name: _KnownGradient.apply(fake, *pair) for name, pair in known.items()}

    discriminator.forward = compiled


def surrogate_loss(
    loss: Tensor, detached: Tensor, output: Tensor, scaler: torch.GradScaler
) -> Tensor:
    """A scalar with the gradient at `output` that `loss` has at its `detached` copy."""
    return (gradient_at(detached, loss, scaler) * output).sum()


class AdaptiveWeight(nn.Module):
    """The weight at which the adversarial loss pulls on the last layer as hard as the other.

    It comes from the whole global batch and serves the next step, so it is one value on all ranks
    and does not depend on how the batch is divided.
    """

    value: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("value", torch.zeros(()))
        self.gradients: list[Tensor] = []

    def measure(
        self, recon_loss: Tensor, adversarial: Tensor, layer: Tensor, scaler: torch.GradScaler
    ) -> None:
        pair = [gradient_at(layer, loss, scaler).flatten() for loss in (recon_loss, adversarial)]
        self.gradients.append(torch.stack(pair))

    def update(self, finite: Tensor) -> None:
        """Once an optimizer step, after `measure`. A collective."""
        norms = mean_over_ranks(torch.stack(self.gradients).mean(0)).norm(dim=1)
        ratio = (norms[0] / (norms[1] + 1e-4)).clamp(0, 10)
        self.value.copy_(ratio.where(finite & ratio.isfinite(), self.value))
        self.gradients.clear()


class PatchDiscriminator(nn.Module):
    def __init__(self, cfg: PatchDiscriminatorConfig, channels: int) -> None:
        super().__init__()
        width = cfg.filters
        self.layers = nn.Sequential(nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2))
        for stride in (2, 2, 1):
            conv = nn.Conv2d(width, 2 * width, 4, stride, 1, bias=False)
            width = 2 * width
            # It is never evaluated, so it keeps no running statistics.
            batch_norm = nn.BatchNorm2d(width, track_running_stats=False)
            norm = batch_norm if cfg.norm == "batch" else nn.GroupNorm(2, width)
            self.layers.extend([conv, norm, nn.LeakyReLU(0.2)])
        self.layers.append(nn.Conv2d(width, 1, 4, padding=1))

    def forward(self, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
        """Images [B, channels, H, W] in about [-1, 1] to logits [B, 1, H / 8 - 2, W / 8 - 2]."""
        return self.layers(real).float(), self.layers(fake).float()
