"""A trained mel autoencoder: audio to scaled latents, and back."""

import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..datasets.autoencoder import TrainCrops, fixed_mels
from ..distributed import print0
from ..errors import UserError, require
from ..media.spectral import log_mel
from ..models.autoencoder.formats import (
    as_exported,
    diffusers_files,
    fingerprint,
    load_autoencoder,
    scaling_factor,
)
from ..models.autoencoder.model import MelAutoencoder
from ..models.autoencoder.vocoder import Vocoder
from ..models.saved import SavedModel, keep_if_in_a_run, read_saved


def training_mels(model: MelAutoencoder) -> list[Tensor]:
    """To measure a scaling factor on, for weights that come without one."""
    try:
        return fixed_mels(TrainCrops(model.cfg, 1))
    except (UserError, OSError) as error:
        print0(f"Latents are not scaled, as their scale is measured on the training data: {error}")
        return []


def _with_scale(saved: SavedModel, model: MelAutoencoder) -> SavedModel:
    """A version 1 checkpoint has no scaling factor; its run's export has, if of the same step."""
    if saved.card or saved.source.is_dir():
        return saved
    if saved.files and fingerprint(saved) == fingerprint(read_saved(saved.source.parents[1])):
        return saved
    return saved.replace(files=diffusers_files(model, training_mels(model)))


class Autoencoder:
    def __init__(self, saved: SavedModel, device: torch.device, vocoder: str | None = None) -> None:
        """`vocoder` names a HiFi-GAN to use in place of the run's."""
        self.device = device
        self.model = load_autoencoder(saved, device)
        self.saved = _with_scale(saved, self.model)
        self.scaling_factor = scaling_factor(self.saved)
        self.cfg = self.model.cfg
        self.sample_rate = self.cfg.mel.sample_rate
        self.latent_shape = (
            self.cfg.model.latent_channels,
            self.cfg.mel.bands // self.cfg.model.stride,
        )
        if vocoder is not None:
            self.cfg.vocoder.name = vocoder

    @functools.cached_property
    def vocoder(self) -> Vocoder:
        return Vocoder(self.cfg.vocoder, self.cfg.mel, self.device)

    @functools.cached_property
    def fingerprint(self) -> bytes:
        return fingerprint(self.saved)

    def keep(self) -> None:
        """Keeps this model in its run's export/versions/, where further training leaves it."""
        keep_if_in_a_run(as_exported(self.saved), self.fingerprint)

    def encode(self, wave: Tensor) -> Tensor:
        """[B, 1, samples] or [B, samples] at `sample_rate` to latents [B, C, height, steps]."""
        wave = torch.as_tensor(wave)
        require(
            wave.dim() in (2, 3) and wave.numel() == len(wave) * wave.shape[-1] > 0,
            f"wave must be [B, 1, samples] or [B, samples], not {list(wave.shape)}",
        )
        require(wave.is_floating_point(), f"wave must be floats in -1 to 1, not {wave.dtype}")
        mel = log_mel(wave.flatten(1).to(self.device), self.cfg.mel)
        return torch.cat(list(self.encode_mels([mel])), -1)

    def decode(self, latents: Tensor) -> Tensor:
        """[B, C, height, steps] to audio [B, 1, samples], through the vocoder."""
        waves = [torch.cat(list(self.vocoder([mel])), -1) for mel in self.decode_mel(latents)]
        return torch.stack(waves)

    def decode_mel(self, latents: Tensor) -> Tensor:
        """[B, C, height, steps] to log mels [B, bands, frames]."""
        latents = torch.as_tensor(latents)
        require(
            latents.shape[1:-1] == self.latent_shape and latents.numel(),
            f"latents must be [B, {str(self.latent_shape)[1:-1]}, steps], not {[*latents.shape]}",
        )
        return torch.cat(list(self.decode_mels([latents])), -1)

    def encode_mels(self, mels: Iterable[Tensor]) -> Iterator[Tensor]:
        """Pieces [B, bands, frames] of one long mel, in bounded memory."""
        pieces = (mel[:, None].to(self.device) for mel in mels)
        return (self.scaling_factor * mean for mean, _ in self.model.encode_long(pieces))

    def decode_mels(self, latents: Iterable[Tensor]) -> Iterator[Tensor]:
        pieces = (piece.to(self.device, torch.float32) / self.scaling_factor for piece in latents)
        return (mel[:, 0] for mel in self.model.decode_long(pieces))
