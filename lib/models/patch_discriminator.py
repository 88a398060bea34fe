"""The three-layer PatchGAN, which judges each patch of a picture."""

from torch import Tensor, nn

from lib.schemas.common import PatchDiscriminatorConfig


class PatchDiscriminator(nn.Module):
    def __init__(self, cfg: PatchDiscriminatorConfig, channels: int) -> None:
        super().__init__()
        width = cfg.filters
        self.layers = nn.Sequential(nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2))
        for stride in (2, 2, 1):
            conv, width = nn.Conv2d(width, 2 * width, 4, stride, 1, bias=False), 2 * width
            # It is never evaluated, so it keeps no running statistics.
            batch_norm = nn.BatchNorm2d(width, track_running_stats=False)
            norm = batch_norm if cfg.norm == "batch" else nn.GroupNorm(2, width)
            self.layers.extend([conv, norm, nn.LeakyReLU(0.2)])
        self.layers.append(nn.Conv2d(width, 1, 4, padding=1))

    def forward(self, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
        """Pictures [B, channels, H, W] in about [-1, 1] to logits [B, 1, H / 8 - 2, W / 8 - 2]."""
        return self.layers(real).float(), self.layers(fake).float()
