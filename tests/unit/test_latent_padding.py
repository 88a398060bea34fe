import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import quintet
from lib import media
from lib.media.spectral import log_mel
from tests.jobs import ROOT
from tools import mel_latents

FIXTURES = ROOT / "tests/fixtures/version-1"


@pytest.fixture(scope="module")
def model():
    return quintet.load(FIXTURES / "runs/autoencoder/export")


def clip(length):
    path = FIXTURES / "data/demo/codec/val/000.wav"
    return torch.tensor(media.read_audio(path, 16000, 1, 0, length))


@pytest.mark.parametrize("length", [100, 5000, 10240])
@pytest.mark.parametrize("dither", [0, 2**-15])
def test_padding_moves_neither_latents_nor_the_reconstruction(model, length, dither):
    wave = clip(length)
    padded = torch.cat([wave, dither * torch.tensor([[1.0, 0, -1]]).repeat(1, 10000)], 1)
    alone, latents = model.encode(wave), model.encode(padded)
    steps = alone.shape[-1]
    assert latents.shape[-1] == math.ceil(padded.shape[1] / 512)
    torch.testing.assert_close(latents[..., :steps], alone, atol=1e-4, rtol=0)
    mel = model.decode_mel(latents.half())
    torch.testing.assert_close(mel[..., : 2 * steps], model.decode_mel(alone), atol=0.02, rtol=0)
    assert (mel[..., 2 * steps :] == math.log(1e-5)).all() and mel.shape[-1] == 2 * latents.shape[
        -1
    ]
    (control,) = model.encode_mels([log_mel(padded, model.cfg.mel)])
    assert (control[..., :steps] - alone).square().mean().sqrt() > 0.1


def test_each_clip_of_a_batch_is_as_it_is_alone(model):
    waves = torch.cat([F.pad(clip(9000)[:, :n], (0, 9000 - n)) for n in (9000, 3000, 0, 9000)])
    latents = model.encode(waves)
    mels = model.decode_mel(latents)
    for wave, latent, mel in zip(waves, latents, mels, strict=True):
        torch.testing.assert_close(model.encode(wave[None])[0], latent, atol=1e-3, rtol=0)
        torch.testing.assert_close(model.decode_mel(latent[None])[0], mel, atol=1e-3, rtol=0)


@pytest.mark.parametrize("length", [0, 20000])
def test_the_tool_agrees_for_audio_and_for_stored_mels(model, tmp_path, length):
    wave = F.pad(clip(20000)[:, :length], (0, 40000))
    media.write_audio(tmp_path / "a.wav", [wave.numpy()], 16000, 1)
    mel_latents.encode(model, tmp_path / "a.wav", tmp_path / "a.npy")
    latents = torch.tensor(np.load(tmp_path / "a.npy"))
    torch.testing.assert_close(latents, model.encode(wave)[0], atol=1e-3, rtol=0)

    mel_latents.decode(model, tmp_path / "a.npy", tmp_path / "b.wav")
    mel = np.load(tmp_path / "b.mel.npy")
    np.testing.assert_allclose(mel, model.decode_mel(latents[None])[0], atol=1e-3)
    np.save(tmp_path / "short.npy", mel[:, :82])
    for name in ("b.mel.npy", "short.npy"):
        mel_latents.encode(model, tmp_path / name, tmp_path / f"{name}.npy")
    long, short = (np.load(tmp_path / f"{name}.npy.npy") for name in ("b.mel", "short"))
    np.testing.assert_allclose(long[..., :41], short, atol=1e-4)


def test_padding_in_a_file_at_another_rate(model, tmp_path):
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, (2, 3 * 256 * 21))  # ends with a frame
    for name, padding in (("a", 0), ("b", 48000)):
        media.write_audio(
            tmp_path / f"{name}.flac", [np.pad(noise, ((0, 0), (0, padding)))], 48000, 2
        )
        mel_latents.encode(model, tmp_path / f"{name}.flac", tmp_path / f"{name}.npy")
    alone = np.load(tmp_path / "a.npy")
    np.testing.assert_allclose(np.load(tmp_path / "b.npy")[..., :11], alone, atol=1e-4)
    wave = media.read_audio(tmp_path / "a.flac", 16000, 1, 0, 10**6)
    np.testing.assert_allclose(model.encode(wave)[0], alone, atol=1e-3)
