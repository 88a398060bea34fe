import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from lib.errors import UserError
from lib.losses.adversarial import verdict_losses
from lib.losses.audio import NAMES, audio_losses, audio_scores, si_snr
from lib.losses.balancer import Balancer
from lib.metrics import validation_means
from lib.models import seanet
from lib.models.audio_discriminators import AudioDiscriminator
from lib.models.codec import Codec
from lib.models.codec_formats import export_codec, init_codec, load_codec
from lib.models.quantizer import ResidualQuantizer
from lib.schemas.codec import (
    CodecConfig,
    CodecDiscriminatorConfig,
    CodecModelConfig,
    QuantizerConfig,
)
from tests import jobs

pytestmark = pytest.mark.xdist_group("codec")
TRUE, NO_SCALER = torch.tensor(True), torch.GradScaler("cpu", enabled=False)


def tiny_codec(**settings):
    torch.manual_seed(0)
    sizes = {"filters": 4, "dimension": 8, "strides": [5, 4], "codebook_size": 32}
    model = Codec(
        CodecModelConfig(**{"sample_rate": 8000, "bandwidths": [2.0, 6.0]} | sizes | settings)
    )
    model.quantizer.codebooks.normal_(0, 0.05)
    return model


def export(model, folder):
    cfg = CodecConfig(model=model.cfg)
    cfg.data.train_output_dir = "run"
    export_codec(folder, cfg, model)
    return str(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "causal": False,
            "channels": 2,
            "conv_skip": True,
            "pad_mode": "reflect",
            "residual_layers": 2,
        },
    ],
)
def test_stock_transformers_gives_the_same_codes_and_sound(tmp_path, settings):
    from transformers import EncodecModel

    model = tiny_codec(**settings)
    stock, report = EncodecModel.from_pretrained(export(model, tmp_path), output_loading_info=True)
    assert not any(report.values())
    for length in (3, 1777):
        wave = 0.1 * torch.randn(2, model.cfg.channels, length)
        for kbps in (2, 6):
            theirs = stock(wave, bandwidth=kbps)
            (codes,) = model.encode([wave], model.cfg.codebooks_at(kbps))
            assert torch.equal(codes, theirs.audio_codes[0])
            torch.testing.assert_close(
                next(model.decode([codes]))[..., :length], theirs.audio_values
            )

    stock.save_pretrained(tmp_path / "stock")
    torch.testing.assert_close(
        load_codec(str(tmp_path / "stock")).state_dict(), load_codec(str(tmp_path)).state_dict()
    )


def test_init_from_names_the_settings_that_no_shape_shows(tmp_path):
    source = export(tiny_codec(causal=False), tmp_path)
    with pytest.raises(UserError, match=r"Add model\.causal=false,"):
        init_codec(tiny_codec(), source, [])
    fewer = Codec(tiny_codec(bandwidths=[2]).cfg)
    init_codec(fewer, source, ["model.causal"])
    assert torch.equal(fewer.quantizer.codebooks, tiny_codec().quantizer.codebooks[:1])


@pytest.mark.parametrize("causal", [True, False])
def test_only_a_causal_model_ignores_the_future(causal):
    model, wave = tiny_codec(causal=causal), torch.randn(1, 1, 1000)
    changed = torch.cat([wave[..., :600], torch.randn(1, 1, 400)], -1)
    a, b = (model(x, None)[0][..., :600] for x in (wave, changed))
    assert torch.equal(a, b) == causal


@pytest.mark.parametrize("settings", [{}, {"causal": False, "pad_mode": "reflect"}])
@pytest.mark.parametrize("length", [19, 2001, 7777])
def test_streaming_equals_one_pass(monkeypatch, settings, length):
    monkeypatch.setattr(seanet, "BLOCK_FRAMES", 50)
    model, wave = tiny_codec(**settings), torch.randn(2, 1, length)
    latent = model.encoder(wave)
    for stack, signal in ((model.encoder, wave), (model.decoder, latent)):
        torch.testing.assert_close(
            torch.cat(list(stack.stream(signal.split(37, -1))), -1), stack(signal)
        )


def one_step(vectors, quantizer, finite=TRUE):
    quantizer(vectors.T[None], torch.tensor([1]))
    return quantizer.update(QuantizerConfig(decay=0.5), 0, finite)


def test_a_dead_code_is_used_again(one_rank):
    torch.manual_seed(0)
    quantizer, vectors = ResidualQuantizer(1, 4, 2), torch.randn(400, 2)
    quantizer.codebooks[0] = torch.tensor([[0.0, 0], [90, 0], [0, 90], [90, 90]])
    assert len(quantizer.encode(vectors.T[None]).unique()) == 1
    assert sum(one_step(vectors + torch.randn(2) / 9, quantizer) for _ in range(20)) >= 3
    assert quantizer.encode(vectors.T[None]).flatten().bincount(minlength=4).min() > 40


def test_k_means_finds_clusters_and_the_first_update_leaves_them_in_place(one_rank):
    torch.manual_seed(0)
    vectors = torch.tensor([[5.0, 5], [-9, 9]]).repeat(50, 1) + torch.randn(100, 2) / 10
    quantizer = ResidualQuantizer(1, 2, 2)
    quantizer.fit(vectors)
    one_step(vectors, quantizer)
    found = quantizer.codebooks[0, quantizer.codebooks[0, :, 1].argsort()]
    torch.testing.assert_close(found, vectors.view(50, 2, 2).mean(0))


def test_a_skipped_step_leaves_codebooks_and_balancer_clean(one_rank):
    quantizer, balancer = ResidualQuantizer(1, 4, 2), Balancer(["l1"], 0.9)
    one_step(torch.full((8, 2), torch.nan), quantizer, ~TRUE)
    copy = torch.ones(1, 1, 4, requires_grad=True)
    balancer({"l1": (copy * torch.nan).mean()}, {"l1": 1}, copy, copy, NO_SCALER)
    balancer.update(~TRUE)
    for used, fresh in ((quantizer, ResidualQuantizer(1, 4, 2)), (balancer, Balancer(["l1"], 0.9))):
        torch.testing.assert_close(list(used.buffers()), list(fresh.buffers()))


def gradients_and_codebooks():
    """Of one step on this rank's part of a fixed batch."""
    model, part = tiny_codec(), slice(dist.get_rank(), None, dist.get_world_size())
    discriminator = AudioDiscriminator(CodecDiscriminatorConfig(filters=2, n_ffts=[128]), 1)
    wave = (torch.randn(4, 1, 2400) * torch.tensor([0.01, 0.3, 0.02, 0.5])[:, None, None])[part]
    ddp, d_ddp = DDP(model), DDP(discriminator)
    rebuilt, commitment = ddp(wave, torch.tensor([1, 2, 3, 3])[part])
    copy = rebuilt.detach().requires_grad_()
    d_loss, losses = verdict_losses(*d_ddp(wave, copy))
    losses |= audio_losses(copy, wave, 8000)
    weights = dict.fromkeys(losses, 1.0)
    balanced, _ = Balancer(weights, 0.9)(losses, weights, copy, rebuilt, NO_SCALER)
    (balanced + commitment).backward()
    d_loss.backward()
    model.quantizer.update(QuantizerConfig(decay=0.5, dead_below=0.6), 0, TRUE)
    parameters = [*model.parameters(), *discriminator.parameters()]
    return [parameter.grad for parameter in parameters] + [model.quantizer.codebooks]


def test_two_ranks_have_one_ranks_gradients_and_codebooks(one_rank, tmp_path):
    first, second = jobs.on_ranks(2, tmp_path, gradients_and_codebooks)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for ours, alone in zip(first, gradients_and_codebooks(), strict=True):
        # The floor is fp32's: the real and fake halves of a hinge gradient nearly cancel.
        assert (ours - alone).norm() <= 1e-3 * alone.norm() + 1e-6


@pytest.mark.parametrize("silent", ["original", "rebuilt", "both"])
def test_silence_gives_finite_losses_and_gradients(one_rank, silent):
    wave = torch.randn(2, 2, 2400) * (silent == "rebuilt")
    copy = (torch.randn(2, 2, 2400) * (silent == "original")).requires_grad_()
    cfg = CodecDiscriminatorConfig(kinds=["msstft", "msd", "mpd"], filters=1)
    d_loss, losses = verdict_losses(*AudioDiscriminator(cfg, 2)(wave, copy))
    losses |= audio_losses(copy, wave, 8000)
    assert losses.keys() == {*NAMES, "adv", "feat"}
    weights = dict.fromkeys(losses, 1.0)
    Balancer(weights, 0.9)(losses, weights, copy, copy, NO_SCALER)[0].backward()
    assert all(value.isfinite().all() for value in (d_loss, copy.grad, *losses.values()))


def test_si_snr_is_the_planted_ratio_at_any_gain():
    times = torch.arange(8000) / 8000
    tone, other = (torch.sin(2 * np.pi * hertz * times) for hertz in (100, 300))
    assert si_snr(7 * (tone + other / 10), tone) == pytest.approx(20, abs=1e-3)
    assert si_snr(0 * tone, tone) == -80


def test_fine_tuning_warms_the_discriminator_up_first(trainers, tmp_path):
    trainer = trainers("codec")
    overrides = "discriminator.start_step=1 quantizer.start_step=1 run.max_train_steps=4"
    trainer.train(tmp_path, f"ckpt.init_from={trainer.unbroken}/export", *overrides.split())
    rows, scratch = jobs.metrics(tmp_path), jobs.metrics(trainer.unbroken)
    assert "train/d_loss" in rows[0] and rows[0]["train/loss_mel"] < scratch[0]["train/loss_mel"]
    assert ["train/share_adv" in row for row in rows] == [False, False, True, True]


def test_silence_is_left_out_of_si_snr(one_rank):
    torch.manual_seed(0)
    wave, noise = torch.randn(2, 1, 2, 80000)
    wave[:, 1] = 0
    files = [audio_scores(x + 0.1 * noise, x, 8000) for x in (wave, 0 * wave)]
    means = validation_means(dict(enumerate(files)))
    assert means["val/si_snr"] == pytest.approx(20, abs=0.1) and means["val/files"] == 2
