import json
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lib import media
from lib.config import read_config
from lib.datasets import mels
from lib.datasets.mels import TrainCrops, batch_mels, masked_mean, stream_mel
from lib.errors import BadFile, UserError
from lib.losses.adversarial import AdaptiveWeight, carry
from lib.mel import log_mel
from lib.models import vocoder
from lib.models.autoencoder import MelAutoencoder, init_autoencoder
from lib.schemas.autoencoder import AutoencoderConfig, MelConfig, VocoderConfig
from tests import jobs
from tools.demo.sounds import tune

pytestmark = pytest.mark.xdist_group("autoencoder")
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def sound():
    return torch.tensor(tune(np.random.default_rng(0)), dtype=torch.float32)


def test_the_mel_matches_transformers(sound):
    from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

    filters = mel_filter_bank(513, 80, 0, 8000, 16000, "slaney", "slaney")
    padded, window = np.pad(sound, 384, "reflect"), window_function(1024)
    options = {"center": False, "mel_filters": filters, "mel_floor": 1e-5, "log_mel": "log"}
    expected = spectrogram(padded, window, 1024, 256, **options)
    assert np.abs(log_mel(sound[None], MelConfig())[0].numpy() - expected).max() < 1e-3


def test_a_streamed_mel_equals_one_pass(sound, tmp_path, monkeypatch):
    monkeypatch.setattr(mels, "BLOCK_FRAMES", 31)
    media.write_sound(tmp_path / "a.wav", [sound[None, :31900].numpy()], 16000, 1)
    whole = torch.tensor(media.read_sound(tmp_path / "a.wav", 16000, 1, 0, 10**6))
    streamed = torch.cat(list(stream_mel(tmp_path / "a.wav", MelConfig())), -1)
    torch.testing.assert_close(streamed, log_mel(whole, MelConfig())[0], atol=1e-3, rtol=0)


def test_sound_and_arrays_mix_and_padding_does_not_count(sound, tmp_path):
    short = sound[None, :2560]
    expected = log_mel(short, MelConfig())[0]
    media.write_sound(tmp_path / "a/short.wav", [short.numpy()], 16000, 1)
    (tmp_path / "b").mkdir()
    np.save(tmp_path / "b/1.npy", expected.double())
    np.save(tmp_path / "b/2.npy", expected.T)
    cfg = AutoencoderConfig()
    cfg.data.train_data_dir, cfg.data.crop_frames = [tmp_path / "a", tmp_path / "b"], 32
    dataset = TrainCrops(cfg, 1)
    mel, mask = batch_mels(
        torch.utils.data.default_collate([dataset[0, 0], dataset[1, 0]]), cfg.mel
    )
    assert mask.sum((1, 2, 3)).tolist() == [10, 10] and (mel[..., 10:] == math.log(1e-5)).all()
    assert (mel[..., :8] - expected[:, :8]).abs().mean() < 0.02
    assert masked_mean(mel, mask) == pytest.approx(mel[..., :10].mean())
    with pytest.raises(
        BadFile, match=r"2.npy: holds float32 \(10, 80\), not floats \(80, length\)"
    ):
        dataset.load(2, np.random.default_rng(0))


def adaptive_weight(inputs, targets):
    """For a linear layer, an L2 loss, and a judge whose logit is three times the output."""
    rank, layer = dist.get_rank(), torch.tensor([1.0, -2.0], requires_grad=True)
    adaptive, scaler = AdaptiveWeight(), torch.GradScaler("cpu")
    for x, target in zip(inputs[rank], targets[rank], strict=True):  # micro-batches
        output = x @ layer
        copy = output.detach().requires_grad_()
        carried = carry(-(3 * copy).mean(), copy, output, scaler)
        adaptive.measure((output - target).square().mean(), carried, layer, scaler)
    adaptive.update(torch.tensor(True))
    return adaptive.value


def test_the_adaptive_weight_is_the_hand_computed_one_on_all_ranks(tmp_path):
    torch.manual_seed(0)
    inputs, targets = torch.rand(2, 2, 5, 2), torch.randn(2, 2, 5)
    x, errors = inputs.reshape(-1, 2), (inputs @ torch.tensor([1.0, -2.0]) - targets).flatten()
    expected = (2 * errors @ x / len(x)).norm() / ((3 * x.mean(0)).norm() + 1e-4)
    first, second = jobs.on_ranks(2, tmp_path, adaptive_weight, inputs, targets)
    assert (
        first == second
        and first.item() == pytest.approx(expected.item(), rel=1e-5)
        and 0 < first < 10
    )


def test_the_discriminator_learns_before_it_counts(trainers):
    rows = jobs.metrics(trainers("autoencoder").unbroken)
    first = [
        min(r["step"] for r in rows if f"train/{k}" in r) for k in ("d_loss", "adaptive_weight")
    ]
    assert first == [30, 32] and rows[-1]["train/adaptive_weight"] > 0


def test_stock_diffusers_and_the_tool_give_the_validation_figure(trainers, tmp_path):
    from diffusers import AutoencoderKL

    trainer = trainers("autoencoder")
    export = trainer.unbroken / "export"
    stock = AutoencoderKL.from_pretrained(export, low_cpu_mem_usage=False).requires_grad_(False)
    cfg = read_config(AutoencoderConfig, export / "quintet.yaml")
    jobs.tool("mel_latents", "encode", export, trainer.data, tmp_path / "latents")
    jobs.tool("mel_latents", "decode", export, tmp_path / "latents/val", tmp_path / "out")
    errors = []
    for path in (trainer.data / "val").iterdir():
        (mel,) = stream_mel(path, cfg.mel)
        padded = torch.nn.functional.pad(mel, (0, 1), value=math.log(1e-5))  # 125 frames to 126
        mean = stock.encode(padded[None, None]).latent_dist.mean
        rebuilt = stock.decode(mean).sample[0, 0]
        errors.append((rebuilt[:, :-1] - mel).abs().mean())
        latent = np.load(tmp_path / f"latents/val/{path.name}.npy")
        assert np.abs(latent - stock.config.scaling_factor * mean[0].numpy()).max() < 1e-3
        assert np.abs(np.load(tmp_path / f"out/{path.name}.mel.npy") - rebuilt.numpy()).max() < 1e-3
        assert media.sound_info(tmp_path / f"out/{path.name}.wav").seconds == 126 * 256 / 16000
    assert np.mean(errors) == pytest.approx(jobs.metrics(trainer.unbroken)[-1]["val/l1"], rel=1e-4)
    spread = np.std([np.load(path) for path in (tmp_path / "latents/train").iterdir()])
    assert spread == pytest.approx(1, abs=0.1)


def test_init_from_an_export_or_a_checkpoint(trainers, tmp_path):
    run = trainers("autoencoder").unbroken
    cfg = read_config(AutoencoderConfig, run / "config.yaml")
    saved = jobs.checkpoint(run, jobs.STEPS)["state_dict"] | {"logvar": torch.zeros(())}
    for source in ("export", f"checkpoints/checkpoint-{jobs.STEPS}.pt"):
        model = MelAutoencoder(cfg)
        init_autoencoder(model, str(run / source), [])
        torch.testing.assert_close(dict(model.state_dict()), dict(saved))
    cfg.model.norm_groups = 4
    with pytest.raises(UserError, match=r"needs model\.norm_groups=2"):
        init_autoencoder(MelAutoencoder(cfg), str(run / "export"), [])


def test_a_long_array_is_written_in_pieces(tmp_path):
    from tools.mel_latents import save_array

    whole = torch.rand(2, 3, 100_001)
    save_array(tmp_path / "a.npy", whole.tensor_split([1, 10, 5000], -1))
    assert np.array_equal(np.load(tmp_path / "a.npy"), whole)


def test_griffin_lim_gives_the_mel_back_across_blocks(sound, monkeypatch):
    monkeypatch.setattr(vocoder, "BLOCK_FRAMES", 128)
    mel = log_mel(sound.repeat(3)[None], MelConfig())[0]
    wave = np.concatenate(list(vocoder.Vocoder(VocoderConfig(), MelConfig(), CPU)([mel])), 1)
    errors = (log_mel(torch.tensor(wave), MelConfig())[0] - mel).abs().mean(0)
    assert errors.mean() < 0.25 and errors[[127, 128, 255, 256]].max() < 0.4


def test_a_hifigan_gets_the_mel_that_it_was_trained_on(sound, tmp_path):
    from transformers import SpeechT5FeatureExtractor, SpeechT5HifiGan, SpeechT5HifiGanConfig

    SpeechT5HifiGan(SpeechT5HifiGanConfig(upsample_initial_channel=16)).save_pretrained(tmp_path)
    speak, seen = vocoder.Vocoder(VocoderConfig(str(tmp_path)), MelConfig(), CPU), []
    speak.hifigan.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    (wave,) = speak([log_mel(sound[None], MelConfig())[0]])
    theirs = SpeechT5FeatureExtractor()(audio_target=sound[128:].numpy(), sampling_rate=16000)
    assert (
        wave.shape == (1, 32000) and np.abs(seen[0].numpy() - theirs.input_values[0]).mean() < 0.08
    )

    settings = json.loads((tmp_path / "config.json").read_text()) | {"sampling_rate": 22050}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match=r"needs mel\.sample_rate=22050"):
        vocoder.Vocoder(VocoderConfig(str(tmp_path)), MelConfig(), CPU)
