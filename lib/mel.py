"""Mel filter banks and spectrograms. All in fp32, whatever the autocast."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SYNC_HOP = 200


@functools.cache
def mel_filters(
    rate: int, n_fft: int, bands: int, low: float, high: float, scale: str = "slaney"
) -> Tensor:
    """[bands, n_fft / 2 + 1]. Slaney bands have equal areas; HTK bands all peak at 1."""
    from transformers.audio_utils import mel_filter_bank

    norm = "slaney" if scale == "slaney" else None
    filters = mel_filter_bank(n_fft // 2 + 1, bands, low, high, rate, norm, scale)
    return torch.from_numpy(np.ascontiguousarray(filters.T, np.float32))


def sync_mel(wave: Tensor) -> Tensor:
    """Wav2Lip's and LatentSync's mel, in [-4, 4]: 16 kHz [samples] to [80, frames]."""
    emphasised = wave - 0.97 * F.pad(wave, (1, -1))
    window = torch.hann_window(800)
    stft = torch.stft(emphasised, 800, SYNC_HOP, 800, window, True, "constant", return_complex=True)
    mel = mel_filters(16000, 800, 80, 55, 7600) @ stft.abs()
    decibels = 20 * mel.clamp(min=1e-5).log10() - 20
    return (8 * (decibels + 100) / 100 - 4).clamp(-4, 4)
