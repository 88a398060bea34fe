"""diffusers' AutoencoderKL on log-mel pictures, and its weights in other programs' formats."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lib.config import require
from lib.datasets.base import FileDataset, to_device
from lib.datasets.mels import batch_mels
from lib.distributed import gather_by_index
from lib.files import read_json
from lib.schemas.autoencoder import AutoencoderConfig
from lib.streaming import overlapped
from lib.weights import load_weights, read_export, read_file, save_export

Weights = dict[str, Tensor]

WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"
# The network learns faster on mels of about unit spread. An export has these folded into its
# first and last layers, so it takes and gives plain log mels.
MEL_MEAN, MEL_SPREAD = -5.0, 2.0
BLOCK_FRAMES, CONTEXT_FRAMES = 4096, 256
CROPS_FOR_SCALE = 64


class MelAutoencoder(nn.Module):
    def __init__(self, cfg: AutoencoderConfig) -> None:
        from diffusers import AutoencoderKL

        super().__init__()
        self.cfg, levels = cfg, len(cfg.model.widths)
        self.vae = AutoencoderKL(
            in_channels=1,
            out_channels=1,
            down_block_types=["DownEncoderBlock2D"] * levels,
            up_block_types=["UpDecoderBlock2D"] * levels,
            block_out_channels=cfg.model.widths,
            layers_per_block=cfg.model.blocks,
            latent_channels=cfg.model.latent_channels,
            norm_num_groups=cfg.model.norm_groups,
            mid_block_add_attention=False,
        )
        self.vae.encoder.conv_in.padding = (0, 0)  # `encode` pads, before it scales
        self.logvar = nn.Parameter(torch.zeros(()), cfg.loss.learn_logvar)
        self._start_near_linear()

    @torch.no_grad()
    def _start_near_linear(self) -> None:
        """Residual branches start off, resampling starts as a copy, and the posterior is narrow.

        From diffusers' own start, thousands of steps go into learning to pass the picture on.
        """
        for name, conv in self.vae.named_modules():
            if name.endswith("conv2"):
                conv.weight.zero_()
                conv.bias.zero_()
            elif name.endswith(("samplers.0.conv", "quant_conv")):
                conv.weight.mul_(0.3).add_(nn.init.dirac_(torch.empty_like(conv.weight)))
                conv.bias.zero_()
        self.vae.quant_conv.bias[self.cfg.model.latent_channels :] = -10  # the log-variance

    def blocks(self) -> list[nn.Module]:
        encoder, decoder = self.vae.encoder, self.vae.decoder
        return [*encoder.down_blocks, encoder.mid_block, decoder.mid_block, *decoder.up_blocks]

    def encode(self, mel: Tensor) -> tuple[Tensor, Tensor]:
        """[B, 1, bands, frames] to the posterior's mean and log-variance."""
        mel = F.pad(
            mel, (0, -mel.shape[-1] % self.cfg.model.stride), value=math.log(self.cfg.mel.floor)
        )
        moments = self.vae.quant_conv(self.vae.encoder(scaled(F.pad(mel, (1, 1, 1, 1)))))
        mean, logvar = moments.float().chunk(2, 1)
        return mean, logvar.clamp(-30, 20)

    def decode(self, latent: Tensor) -> Tensor:
        return self.vae.decoder(self.vae.post_quant_conv(latent)).float() * MEL_SPREAD + MEL_MEAN

    def forward(self, mel: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mel rebuilt from a posterior draw, the KL by element, and the L1's log-variance."""
        mean, logvar = self.encode(mel)
        rebuilt = self.decode(mean + (logvar / 2).exp() * noise)
        return rebuilt, kl_divergence(mean, logvar), self.logvar.clone()

    @torch.no_grad()
    def encode_long(self, pieces: Iterable[Tensor]) -> Iterator[Tensor]:
        """Any length, in overlapping blocks. Gives [mean or logvar, B, C, H, W]."""
        stretch = Fraction(1, self.cfg.model.stride)
        sizes = BLOCK_FRAMES, CONTEXT_FRAMES
        yield from overlapped(lambda mel: torch.stack(self.encode(mel)), pieces, *sizes, stretch)

    @torch.no_grad()
    def decode_long(self, pieces: Iterable[Tensor]) -> Iterator[Tensor]:
        stride = self.cfg.model.stride
        sizes = BLOCK_FRAMES // stride, CONTEXT_FRAMES // stride
        yield from overlapped(self.decode, pieces, *sizes, Fraction(stride))

    @torch.no_grad()
    def scaling_factor(self, train_set: FileDataset, device: torch.device) -> float:
        """What gives the latents of training crops unit deviation. A collective."""
        latents = {}
        for number, item in train_set.fixed_items(CROPS_FOR_SCALE):
            batch = to_device({name: value[None] for name, value in item.items()}, device)
            mel, mask = batch_mels(batch, self.cfg.mel)
            latents[number] = self.encode(mel[..., : int(mask.sum())])[0].flatten().cpu()
        return 1 / torch.cat(gather_by_index(latents)).std().item()


def scaled(mel: Tensor) -> Tensor:
    return (mel - MEL_MEAN) / MEL_SPREAD


def kl_divergence(mean: Tensor, logvar: Tensor) -> Tensor:
    return (mean.square() + logvar.exp() - 1 - logvar) / 2


def _fold(weights: Weights, mean: float, spread: float) -> Weights:
    """A network of (x - mean) / spread, in and out, as a network of x."""
    first, last = "encoder.conv_in", "decoder.conv_out"
    kernel = weights[f"{first}.weight"].float() / spread
    return weights | {
        f"{first}.weight": kernel,
        f"{first}.bias": weights[f"{first}.bias"] - mean * kernel.sum((1, 2, 3)),
        f"{last}.weight": weights[f"{last}.weight"].float() * spread,
        f"{last}.bias": weights[f"{last}.bias"].float() * spread + mean,
    }


def _load_plain(
    model: MelAutoencoder, weights: Weights, source: str, may_differ: list[str]
) -> None:
    require("encoder.conv_in.weight" in weights, f"{source} holds no autoencoder")
    ours = _fold(weights, -MEL_MEAN / MEL_SPREAD, 1 / MEL_SPREAD)
    load_weights(model.vae, ours, source, may_differ)


def export_autoencoder(folder: Path, model: MelAutoencoder, scaling_factor: float) -> None:
    """A folder that diffusers.AutoencoderKL opens."""
    settings = json.loads(model.vae.to_json_string()) | {"scaling_factor": scaling_factor}
    weights = _fold(model.vae.state_dict(), MEL_MEAN, MEL_SPREAD)
    save_export(folder, model.cfg, weights, WEIGHTS_FILE, {"config.json": settings})


def load_autoencoder(folder: Path) -> tuple[MelAutoencoder, float]:
    """An export's model and scaling factor."""
    cfg, weights = read_export(folder, AutoencoderConfig, WEIGHTS_FILE)
    model = MelAutoencoder(cfg)
    _load_plain(model, weights, str(folder), [])
    return model.eval(), read_json(folder / "config.json")["scaling_factor"]


def from_amphion(weights: Weights) -> Weights:
    from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

    weights = {name.removeprefix("module."): tensor for name, tensor in weights.items()}
    levels = list({m[1] for name in weights if (m := re.match(r"encoder\.down\.(\d+)", name))})
    return convert_ldm_vae_checkpoint(
        weights, {"down_block_types": levels, "up_block_types": levels}
    )


def init_autoencoder(model: MelAutoencoder, source: str, may_differ: list[str]) -> None:
    """From our checkpoint or export, an Amphion checkpoint or a diffusers folder."""
    path, groups = Path(source), 32
    if path.is_dir():
        groups = read_json(path / "config.json").get("norm_num_groups", groups)
        safe = path / WEIGHTS_FILE
        weights = read_file(safe if safe.exists() else safe.with_suffix(".bin"))
    elif "experiment" in (content := read_file(path)):
        groups = content["experiment"].get("model.norm_groups", groups)
        own = {k.removeprefix("vae."): v for k, v in content["state_dict"].items() if k != "logvar"}
        require("encoder.conv_in.weight" in own, f"{source} holds no autoencoder")
        weights = _fold(own, MEL_MEAN, MEL_SPREAD)
    else:
        weights = from_amphion(content.get("model", content))
    # No shape shows the number of groups.
    require(groups == model.cfg.model.norm_groups, f"{source} needs model.norm_groups={groups}")
    _load_plain(model, weights, source, may_differ)
