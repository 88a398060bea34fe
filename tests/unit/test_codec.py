import numpy as np
import pytest
import torch

import quintet
from lib.errors import UserError
from lib.inference.codec import AudioCodec
from lib.metrics import validation_means
from lib.models.codec import encodec as seanet
from lib.models.codec.balancer import Balancer
from lib.models.codec.discriminators import AudioDiscriminator
from lib.models.codec.formats import (
    describe_codec,
    export_codec,
    init_codec,
    load_codec,
    read_codec,
)
from lib.models.codec.losses import NAMES, audio_losses, audio_scores, si_snr
from lib.models.codec.model import Codec
from lib.models.codec.quantizer import ResidualQuantizer
from lib.schemas.codec import (
    CodecConfig,
    CodecDiscriminatorConfig,
    CodecModelConfig,
    QuantizerConfig,
)
from lib.schemas.common import CheckpointConfig
from tests import jobs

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
    export_codec(folder, describe_codec(CodecConfig(model=model.cfg), model), jobs.CPU)
    return str(folder)


def as_trained(model):
    return AudioCodec(describe_codec(CodecConfig(model=model.cfg), model), jobs.CPU)


def opened(source):
    return load_codec(read_codec(source), jobs.CPU)


def start_from(model, source, *may_differ):
    ckpt = CheckpointConfig(init_from=source, init_may_differ=list(may_differ))
    init_codec(model, CodecConfig(model=model.cfg, ckpt=ckpt))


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
def test_stock_transformers_gives_the_same_codes_and_audio(tmp_path, settings):
    from transformers import EncodecModel

    model = tiny_codec(**settings)
    stock, report = EncodecModel.from_pretrained(export(model, tmp_path), output_loading_info=True)
    assert not any(report.values())
    for length in (3, 1777):
        wave = 0.1 * torch.randn(2, model.cfg.channels, length)
        for kbps in (2, 6):
            theirs = stock(wave, bandwidth=kbps)
            codes = torch.cat(list(model.encode_stream([wave], model.cfg.codebooks_at(kbps))), -1)
            assert torch.equal(codes, theirs.audio_codes[0])
            torch.testing.assert_close(
                next(model.decode_stream([codes]))[..., :length], theirs.audio_values
            )

    stock.save_pretrained(tmp_path / "stock")
    torch.testing.assert_close(
        opened(str(tmp_path / "stock")).state_dict(), opened(str(tmp_path)).state_dict()
    )


def test_init_from_names_the_settings_that_no_shape_shows(tmp_path):
    source = export(tiny_codec(causal=False), tmp_path)
    with pytest.raises(UserError, match=r"Add model\.causal=false,"):
        start_from(tiny_codec(), source)
    fewer = Codec(tiny_codec(bandwidths=[2]).cfg)
    start_from(fewer, source, "model.causal")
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


def test_revived_codes_stay_in_use_in_many_dimensions(one_rank):
    torch.manual_seed(0)
    quantizer = ResidualQuantizer(1, 16, 96)
    quantizer.codebooks[0, 1:] = 9
    for _ in range(40):
        one_step(torch.randn(400, 96), quantizer)
    assert quantizer.encode(torch.randn(1, 96, 4000)).flatten().bincount(minlength=16).min() > 40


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
    quantizer, balancer = ResidualQuantizer(1, 4, 2), Balancer(0.9, jobs.CPU)
    one_step(torch.full((8, 2), torch.nan), quantizer, ~TRUE)
    detached = torch.ones(1, 1, 4, requires_grad=True)
    balancer({"l1": (detached * torch.nan).mean()}, {"l1": 1}, detached, detached, NO_SCALER)
    balancer.update(~TRUE)
    torch.testing.assert_close(
        *(list(q.buffers()) for q in (quantizer, ResidualQuantizer(1, 4, 2)))
    )
    assert balancer.running.shape == (2, 1) and not balancer.running.any()
    assert not balancer.seen.any()


def test_a_relative_balancer_pulls_as_hard_on_quiet_audio(one_rank):
    def pull(level, relative):
        torch.manual_seed(0)
        wave, noise = level * torch.randn(2, 2, 1, 2400)
        gain = torch.ones((), requires_grad=True)
        recon = gain * (wave + noise)
        detached = recon.detach().requires_grad_()
        losses = audio_losses(detached, wave, 8000, ["snr"])
        Balancer(0.9, jobs.CPU, relative)(losses, {"snr": 1}, detached, recon, NO_SCALER).backward()
        return gain.grad.item()

    assert pull(0.05, True) == pytest.approx(pull(0.5, True), rel=0.01)
    assert pull(0.05, False) == pytest.approx(pull(0.5, False) / 10, rel=0.01)


def test_the_balancers_norms_follow_their_losses_by_name():
    old = Balancer(0.9, jobs.CPU)
    old.load_state_dict({"running": torch.arange(16.0).view(2, 8)})  # version 1 has no names
    new = Balancer(0.9, jobs.CPU)
    new.load_state_dict({"names": ["mine", "adv"], "running": torch.ones(2, 2)})
    new.load_state_dict(old.state_dict())
    norms = dict(zip(new.names, new.running[0].tolist(), strict=True))
    assert (norms["mine"], norms["l1"], norms["msspec"], norms["adv"]) == (1, 0, 3, 6)


@pytest.mark.parametrize("silent", ["original", "reconstructed", "both"])
def test_silence_gives_finite_losses_and_gradients(one_rank, silent):
    wave = torch.randn(2, 2, 2400) * (silent == "reconstructed")
    detached = (torch.randn(2, 2, 2400) * (silent == "original")).requires_grad_()
    cfg = CodecDiscriminatorConfig(kinds=["msstft", "msd", "mpd"], filters=1)
    d_loss, losses = AudioDiscriminator(cfg, 2)(wave, detached)
    losses |= audio_losses(detached, wave, 8000)
    assert losses.keys() == {*NAMES, "adv", "feat"}
    weights = dict.fromkeys(losses, 1.0)
    Balancer(0.9, jobs.CPU)(losses, weights, detached, detached, NO_SCALER).backward()
    assert all(value.isfinite().all() for value in (d_loss, detached.grad, *losses.values()))


def test_si_snr_is_the_planted_ratio_at_any_gain():
    times = torch.arange(8000) / 8000
    tone, other = (torch.sin(2 * np.pi * hertz * times) for hertz in (100, 300))
    assert si_snr(7 * (tone + other / 10), tone) == pytest.approx(20, abs=1e-3)
    assert si_snr(0 * tone, tone) == -80


def test_silence_is_left_out_of_si_snr(one_rank):
    torch.manual_seed(0)
    wave, noise = torch.randn(2, 1, 2, 80000)
    wave[:, 1] = 0
    files = [audio_scores(x + 0.1 * noise, x, 8000) for x in (wave, 0 * wave)]
    means = validation_means(dict(enumerate(files)))
    assert means["val/si_snr"] == pytest.approx(20, abs=0.1) and means["val/files"] == 2


def test_loading_neither_minds_nor_changes_the_callers_settings(tmp_path):
    folder = export(tiny_codec(), tmp_path)
    state = torch.get_rng_state()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert quintet.load(folder).sample_rate == 8000
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(torch.get_rng_state(), state)


def test_a_replaced_layer_is_used():
    model, wave = tiny_codec(), torch.randn(1, 1, 100)
    before = model.encoder(wave)
    model.encoder.layers[2] = torch.nn.Tanh()
    assert not torch.allclose(model.encoder(wave), before)
