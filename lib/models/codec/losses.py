"""Distances between waveforms [B, channels, samples]. Each is a mean of one value an item."""

from collections.abc import Callable, Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from ...media.spectral import mel_filters, normalised_stft, stft

NAMES = ("l1", "l2", "mel", "msspec", "mrstft", "si_snr")
MEL_FFTS = (64, 128, 256, 512, 1024)
STFT_SIZES = ((512, 50), (1024, 120), (2048, 240))  # FFT, hop
STANDARD_RMS = 0.1  # -20 dBFS


def _power(spectrum: Tensor) -> Tensor:
    return spectrum.real.square() + spectrum.imag.square()


def _filters(sample_rate: int, n_fft: int, device: torch.device) -> Tensor:
    """AudioCraft's 64 HTK bands."""
    return mel_filters(sample_rate, n_fft, 64, 64, sample_rate / 2, "htk", device)


def _filtered_power(wave: Tensor, filters: Tensor) -> Tensor:
    n_fft = 2 * (filters.shape[1] - 1)
    hop = n_fft // 4
    wave = F.pad(wave, (0, max(n_fft - wave.shape[-1], 0)))
    wave = F.pad(F.pad(wave, ((n_fft - hop) // 2,) * 2, "reflect"), (0, -wave.shape[-1] % hop))
    return filters @ _power(normalised_stft(wave, n_fft))


def mel_power(wave: Tensor, sample_rate: int, n_fft: int = MEL_FFTS[-1]) -> Tensor:
    """[B, channels, 64, frames]"""
    return _filtered_power(wave, _filters(sample_rate, n_fft, wave.device))


def log_power(power: Tensor) -> Tensor:
    return (1e-5 + power).log10()


def si_snr(recon: Tensor, original: Tensor) -> Tensor:
    """Scale-invariant signal-to-noise ratio in dB; higher is better. Within 80 dB of zero."""
    recon, original = (x - x.mean(-1, keepdim=True) for x in (recon, original))
    gain = (recon * original).sum(-1, True) / (original.square().sum(-1, True) + 1e-12)
    signal, noise = (x.square().sum(-1) for x in (gain * original, recon - gain * original))
    ratio = (signal / (noise + 1e-12)).clamp(1e-8, 1e8)  # silence for an answer is the worst
    return 10 * ratio.log10().mean()


def at_standard_level(recon: Tensor, original: Tensor) -> tuple[Tensor, Tensor]:
    """Both times one gain, so that a score's floor lies equally far below any recording."""
    level = original.double().var(-1, correction=0).mean().sqrt().item()
    gain = STANDARD_RMS / level if level > 1e-12 else 1.0
    return gain * recon, gain * original


def audio_scores(recon: Tensor, original: Tensor, sample_rate: int) -> dict[str, float]:
    """Of one file. SI-SNR means nothing for a silent channel, so a silent file has none."""
    recon, original = at_standard_level(recon, original)
    scores = {"mel": audio_losses(recon, original, sample_rate, ["mel"])["mel"].item()}
    heard = original.amax(-1) > original.amin(-1)
    if heard.any():
        scores["si_snr"] = si_snr(recon[heard], original[heard]).item()
    return scores


def _multi_resolution_stft(recon: Tensor, original: Tensor) -> Tensor:
    """Spectral convergence plus the L1 distance of log magnitudes."""
    terms = []
    for size in STFT_SIZES:
        a, b = (_power(stft(x, *size)).clamp(min=1e-7).sqrt() for x in (recon, original))
        convergence = (a - b).flatten(1).norm(dim=1) / b.flatten(1).norm(dim=1)
        terms.append(convergence.mean() + F.l1_loss(a.log(), b.log()))
    return torch.stack(terms).mean()


def multi_scale_mel(recon: Tensor, original: Tensor, filter_banks: list[Tensor]) -> Tensor:
    terms = []
    for filters in filter_banks:
        a, b = (_filtered_power(wave, filters) for wave in (recon, original))
        terms.append(F.l1_loss(a, b) + F.mse_loss(log_power(a), log_power(b)))
    return torch.stack(terms).mean() / 2


def audio_losses(
    recon: Tensor,
    original: Tensor,
    sample_rate: int,
    names: Collection[str] = NAMES,
    msspec: Callable[..., Tensor] = multi_scale_mel,  # or that function compiled
) -> dict[str, Tensor]:
    """Those of NAMES that are asked for. Lower is better, so "si_snr" is negated."""
    losses = {}
    if "l1" in names:
        losses["l1"] = F.l1_loss(recon, original)
    if "l2" in names:
        losses["l2"] = F.mse_loss(recon, original)
    if "mel" in names:
        mels = [log_power(mel_power(wave, sample_rate)) for wave in (recon, original)]
        losses["mel"] = F.l1_loss(mels[0], mels[1])
    if "msspec" in names:
        filter_banks = [_filters(sample_rate, n_fft, recon.device) for n_fft in MEL_FFTS]
        losses["msspec"] = msspec(recon, original, filter_banks)
    if "mrstft" in names:
        losses["mrstft"] = _multi_resolution_stft(recon, original)
    if "si_snr" in names:
        losses["si_snr"] = -si_snr(recon, original)
    return losses
