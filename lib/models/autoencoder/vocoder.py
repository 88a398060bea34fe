"""From log mels back to audio, by Griffin-Lim or a HiFi-GAN."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import require
from ...media.spectral import filters_for
from ...media.streaming import apply_in_chunks
from ...schemas.autoencoder import MelConfig, VocoderConfig
from ..pretrained import load_pretrained

ROUNDS = 32
MOMENTUM = 0.99
BLOCK_FRAMES = 2048


class Vocoder:
    def __init__(self, cfg: VocoderConfig, mel: MelConfig, device: torch.device) -> None:
        self.cfg = cfg
        self.mel = mel
        self.unmix = torch.linalg.pinv(filters_for(mel, device))  # [bins, bands]
        self.hifigan: Any = None
        if cfg.name:
            from transformers import SpeechT5HifiGan

            self.hifigan = load_pretrained(SpeechT5HifiGan, cfg.name, "vocoder.name").to(device)
            theirs = self.hifigan.config
            rate = theirs.sampling_rate
            hop = math.prod(theirs.upsample_rates)
            require(
                (rate, hop) == (mel.sample_rate, mel.hop),
                f"vocoder.name: {cfg.name} needs mel.sample_rate={rate} and mel.hop={hop}",
            )

    def _magnitudes(self, mel: Tensor) -> Tensor:
        return (self.unmix @ mel.clamp(max=20).exp()).clamp(min=0)

    def _griffin_lim(self, mel: Tensor) -> Tensor:
        n_fft = self.mel.n_fft
        hop = self.mel.hop
        magnitudes = self._magnitudes(mel)
        window = torch.hann_window(n_fft, device=mel.device)
        length = mel.shape[-1] * hop - hop // 2
        # The same start for every frame, so that overlapping blocks agree where they meet.
        angles = (
            2 * math.pi * torch.rand(len(magnitudes), 1, generator=torch.Generator().manual_seed(0))
        )
        spectrum = previous = magnitudes * torch.exp(1j * angles.to(mel.device))
        for _ in range(ROUNDS):
            wave = torch.istft(magnitudes * spectrum.sgn(), n_fft, hop, None, window, length=length)
            heard = torch.stft(
                wave, n_fft, hop, None, window, True, "constant", return_complex=True
            )
            spectrum = heard + MOMENTUM * (heard - previous)
            previous = heard
        return F.pad(wave, (hop // 2, 0))  # a frame is centred on the middle of its hop

    def _hifigan(self, mel: Tensor) -> Tensor:
        bands = self.hifigan.config.model_in_dim
        theirs = dataclasses.replace(self.mel, bands=bands, low=self.cfg.low, high=self.cfg.high)
        if theirs != self.mel:
            mel = (
                (filters_for(theirs, mel.device) @ self._magnitudes(mel))
                .clamp(min=theirs.floor)
                .log()
            )
        return self.hifigan(mel.T / math.log(10) if self.cfg.log10 else mel.T)

    @torch.no_grad()
    def __call__(self, mels: Iterable[Tensor]) -> Iterator[Tensor]:
        """Pieces [bands, frames] to audio [1, samples]."""
        reach = ROUNDS * math.ceil(self.mel.n_fft / self.mel.hop)
        function = self._hifigan if self.hifigan else self._griffin_lim
        for wave in apply_in_chunks(function, mels, BLOCK_FRAMES, reach, Fraction(self.mel.hop)):
            yield wave[None]
