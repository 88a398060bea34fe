"""Mel filter banks and spectrograms. Call them outside autocast."""

import functools
import math
import warnings
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SYNC_HOP = 200
SAMPLES_PER_FRAME = 640  # of 16 kHz audio, in a frame of 25 fps video
MELS_PER_FRAME = 4
MEL_OVERHANG = 2  # the audio of n frames holds 4n - 2 whole mel frames


class MelSettings(Protocol):
    sample_rate: int
    n_fft: int
    hop: int
    bands: int
    low: float
    high: float
    floor: float


@functools.cache
def mel_filters(
    rate: int, n_fft: int, bands: int, low: float, high: float, scale: str, device: torch.device
) -> Tensor:
    """[bands, n_fft / 2 + 1]. Slaney bands have equal areas; HTK bands all peak at 1."""
    from transformers.audio_utils import mel_filter_bank

    norm = "slaney" if scale == "slaney" else None
    with warnings.catch_warnings(action="ignore"):  # a short FFT leaves some bands empty
        filters = mel_filter_bank(n_fft // 2 + 1, bands, low, high, rate, norm, scale)
    return torch.from_numpy(np.ascontiguousarray(filters.T, np.float32)).to(device)


def stft(wave: Tensor, n_fft: int, hop: int) -> Tensor:
    """Hann-windowed and unpadded: [..., samples] to complex [..., n_fft / 2 + 1, frames]."""
    window = torch.hann_window(n_fft, device=wave.device)
    return torch.fft.rfft(wave.float().unfold(-1, n_fft, hop) * window).mT


def normalised_stft(wave: Tensor, n_fft: int) -> Tensor:
    """With a hop of a quarter, and divided by the window's L2 norm."""
    return stft(wave / math.sqrt(3 * n_fft / 8), n_fft, n_fft // 4)


def sync_mel(wave: Tensor) -> Tensor:
    """Wav2Lip's and LatentSync's mel, in [-4, 4]: 16 kHz [samples] to [80, frames]."""
    emphasised = wave - 0.97 * F.pad(wave, (1, -1))
    magnitudes = stft(F.pad(emphasised, (400, 400)), 800, SYNC_HOP).abs()
    mel = mel_filters(16000, 800, 80, 55, 7600, "slaney", wave.device) @ magnitudes
    decibels = 20 * mel.clamp(min=1e-5).log10() - 20
    return (8 * (decibels + 100) / 100 - 4).clamp(-4, 4)


def frame_mels(wave: Tensor, bands: int) -> Tensor:
    """The temporal scorer's mel power: 16 kHz [..., 640 n] to [..., 4n - 2, bands]."""
    hop = SAMPLES_PER_FRAME // MELS_PER_FRAME
    n_fft = (MEL_OVERHANG + 1) * hop
    spectrum = stft(wave, n_fft, hop)
    power = spectrum.real.square() + spectrum.imag.square()
    return (mel_filters(16000, n_fft, bands, 60, 7600, "htk", wave.device) @ power).mT


def filters_for(cfg: MelSettings, device: torch.device) -> Tensor:
    return mel_filters(cfg.sample_rate, cfg.n_fft, cfg.bands, cfg.low, cfg.high, "slaney", device)


def log_mel(wave: Tensor, cfg: MelSettings) -> Tensor:
    """Natural log of magnitude, framed as HiFi-GAN frames it: [B, samples] to [B, bands, frames].

    There is a frame for each hop begun.
    """
    frames = math.ceil(wave.shape[-1] / cfg.hop)
    margin = cfg.n_fft - cfg.hop
    wave = F.pad(wave, (0, max(frames * cfg.hop, cfg.n_fft) - wave.shape[-1]))
    wave = F.pad(wave, (margin // 2, margin - margin // 2), "reflect")
    magnitudes = stft(wave, cfg.n_fft, cfg.hop)[..., :frames].abs()
    return (filters_for(cfg, wave.device) @ magnitudes).clamp(min=cfg.floor).log()
