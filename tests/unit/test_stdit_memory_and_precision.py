import pytest
import torch

from lib.models.dit.stdit import Sizes, STDiT
from lib.schemas.dit import STDiTConfig
from train_dit import shard


def model_and_inputs(**settings):
    torch.manual_seed(0)
    model = STDiT(STDiTConfig(width=16, depth=3, heads=2, **settings), Sizes((4, 2, 4, 4), (3, 8)))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    mask = torch.ones(2, 3, dtype=torch.bool)
    latents = torch.randn(2, 4, 2, 4, 4)
    return model, (latents, torch.tensor([9.0, 900]), torch.randn(2, 3, 8), mask, ~mask[:, 0])


@pytest.mark.parametrize("fsdp", [False, True])
def test_the_residual_stream_is_fp32_under_bf16(one_rank, fsdp):
    model, inputs = model_and_inputs()
    exact = model(*inputs)
    if fsdp:
        shard(model, torch.bfloat16, torch.device("cpu"))
    stream = []
    products = []
    for block in model.blocks:
        block.register_forward_hook(lambda _, given, output: stream.extend([given[0], output]))
        block.mlp.register_forward_hook(lambda _, __, output: products.append(output))
    with torch.autocast("cpu", torch.bfloat16):
        output = model(*inputs)
    assert [x.dtype for x in stream] == [torch.float32] * 6
    assert [x.dtype for x in products] == [torch.bfloat16] * 3
    assert 0 < (output - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(("blocks", "passes"), [(0, [2, 2, 2]), (1, [2, 1, 1]), (9, [2, 2, 2])])
def test_the_first_blocks_are_recomputed_and_no_gradient_changes(blocks, passes):
    plain, inputs = model_and_inputs()
    saving, _ = model_and_inputs(gradient_checkpointing=True, recomputed_blocks=blocks)
    calls = []
    for block in saving.blocks:
        block.attn.register_forward_hook(lambda attention, *_: calls.append(attention))
    gradients = [
        torch.autograd.grad(model(*inputs).square().sum(), list(model.parameters()))
        for model in (plain, saving)
    ]
    assert [calls.count(block.attn) for block in saving.blocks] == passes
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
