import math

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lib import media
from lib.config import read_config
from lib.datasets.autoencoder import stream_mel
from lib.errors import UserError
from lib.models.autoencoder.formats import init_autoencoder
from lib.models.autoencoder.model import MelAutoencoder
from lib.models.gan import AdaptiveWeight, surrogate_loss
from lib.schemas.autoencoder import AutoencoderConfig
from tests import jobs

pytestmark = pytest.mark.xdist_group("autoencoder")


def adaptive_weight(inputs, targets):
    """For a linear layer, an L2 loss, and a judge whose logit is three times the output."""
    rank, layer = dist.get_rank(), torch.tensor([1.0, -2.0], requires_grad=True)
    adaptive, scaler = AdaptiveWeight(), torch.GradScaler("cpu")
    for x, target in zip(inputs[rank], targets[rank], strict=True):  # micro-batches
        output = x @ layer
        detached = output.detach().requires_grad_()
        surrogate = surrogate_loss(-(3 * detached).mean(), detached, output, scaler)
        adaptive.measure((output - target).square().mean(), surrogate, layer, scaler)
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
        recon = stock.decode(mean).sample[0, 0]
        errors.append((recon[:, :-1] - mel).abs().mean())
        latent = np.load(tmp_path / f"latents/val/{path.name}.npy")
        assert np.abs(latent - stock.config.scaling_factor * mean[0].numpy()).max() < 1e-3
        assert np.abs(np.load(tmp_path / f"out/{path.name}.mel.npy") - recon.numpy()).max() < 1e-3
        assert media.audio_info(tmp_path / f"out/{path.name}.wav").seconds == 126 * 256 / 16000
    assert np.mean(errors) == pytest.approx(jobs.metrics(trainer.unbroken)[-1]["val/l1"], rel=1e-4)
    spread = np.std([np.load(path) for path in (tmp_path / "latents/train").iterdir()])
    assert spread == pytest.approx(1, abs=0.1)


def test_init_from_an_export_or_a_checkpoint(trainers, tmp_path):
    run = trainers("autoencoder").unbroken
    cfg = read_config(AutoencoderConfig, run / "config.yaml")
    saved = jobs.checkpoint(run, jobs.STEPS)["state_dict"] | {"logvar": torch.zeros(())}
    for source in ("export", f"checkpoints/checkpoint-{jobs.STEPS}.pt"):
        model = MelAutoencoder(cfg)
        cfg.ckpt.init_from = str(run / source)
        init_autoencoder(model, cfg)
        torch.testing.assert_close(dict(model.state_dict()), dict(saved))
    cfg.model.norm_groups = 4
    cfg.mel.hop = 128
    for source in ("export", f"checkpoints/checkpoint-{jobs.STEPS}.pt"):
        cfg.ckpt.init_from = str(run / source)
        with pytest.raises(UserError, match=r"Add mel\.hop=256 model\.norm_groups=2,"):
            init_autoencoder(MelAutoencoder(cfg), cfg)
