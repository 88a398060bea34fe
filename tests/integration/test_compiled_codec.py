"""What train_codec.py compiles gives the eager losses and gradients."""

import functools

import pytest
import torch

from lib.models.codec.discriminators import AudioDiscriminator
from lib.models.codec.weight_norm import weight_norm
from lib.models.gan import compile_gan_losses, gradient_at
from lib.schemas.codec import CodecDiscriminatorConfig


@pytest.fixture(autouse=True)
def traced_without_a_compiler(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))


def test_losses_and_gradients_of_each_kind_of_discriminator():
    torch.manual_seed(0)
    cfg = CodecDiscriminatorConfig(kinds=["msstft", "msd", "mpd"], filters=1, n_ffts=[64])
    discriminator = AudioDiscriminator(cfg, 1).double()
    discriminator.judges = torch.nn.ModuleList(discriminator.judges[n] for n in (0, 2, 5))
    discriminator.judges[0].float()  # its STFT is fp32 whatever the wave
    real = torch.randn(2, 1, 400, dtype=torch.float64)
    fake = torch.randn_like(real, requires_grad=True)
    scaler = torch.GradScaler("cpu", init_scale=1024)
    results = []
    for compiling in (False, True):
        if compiling:
            compile_gan_losses(discriminator, scaler)
        own, losses = discriminator(real, fake)
        gradients = [gradient_at(fake, 3 * loss, scaler) for loss in losses.values()]
        gradients += torch.autograd.grad(own, list(discriminator.parameters()))
        results.append([own, *losses.values(), *gradients])
    for eager, compiled in zip(*results, strict=True):
        assert (compiled - eager).norm() <= 1e-3 * eager.norm() + 1e-6

    # As the first export does, when it imports transformers' models.
    torch.utils._pytree.register_pytree_node(type("Output", (), {}), list, list)
    with torch.compiler.set_stance("fail_on_recompile"):
        discriminator(real, fake)


@pytest.mark.parametrize("kind", [torch.nn.Conv1d, torch.nn.ConvTranspose1d])
def test_weight_norm_is_torchs_eager_or_compiled(kind):
    theirs = torch.nn.utils.parametrizations.weight_norm(kind(2, 3, 4))
    theirs.parametrizations.weight.original0.data.uniform_(1, 2)
    ours = weight_norm(kind(2, 3, 4))
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(1, 2, 9)
    for layer in (ours, torch.compile(ours)):
        torch.testing.assert_close(layer(x), theirs(x))
