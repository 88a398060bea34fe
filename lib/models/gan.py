"""Adversarial losses that let one pass of a discriminator train both networks.

The discriminator judges a detached copy of the output. Its own loss then stops at that copy, and
the generator's losses are carried across by their gradient there, which leaves its weights alone.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..distributed import mean_over_ranks
from ..schemas.common import PatchDiscriminatorConfig


def hinge(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    return F.relu(1 - real_logits.float()) + F.relu(1 + fake_logits.float())


def gan_losses(
    real: Sequence[Sequence[Tensor]], fake: Sequence[Sequence[Tensor]]
) -> tuple[Tensor, dict[str, Tensor]]:
    """From each judge's features and logits: the discriminator's loss, and the generator's two."""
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
    return gradient / scaler.scale(loss.new_ones(()))


def surrogate_loss(
    loss: Tensor, detached: Tensor, output: Tensor, scaler: torch.GradScaler
) -> Tensor:
    """A scalar with the gradient at `output` that `loss` has at its detached `copy`."""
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
