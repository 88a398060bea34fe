import math

import pytest
import torch
from safetensors.torch import load_file

from lib.errors import UserError
from tools.benchmarks.checks import gradient_error, loss_ratio
from tools.benchmarks.inputs import full_size_configs
from tools.benchmarks.libraries import side_by_side
from tools.benchmarks.pretrained import write_hollow_weights
from tools.gpu_check import MEMORY_GB


def test_configs_are_found_and_those_with_a_memory_figure_exist():
    names = {path.stem for path in full_size_configs()}
    assert names >= {"16x256x256", *MEMORY_GB} and not names & {"demo", "small", "shapes"}


def test_safetensors_reads_a_hollow_file(tmp_path):
    tensors = {"a": torch.ones(3, dtype=torch.bfloat16), "b": torch.ones(2, 5)}
    write_hollow_weights(tensors, tmp_path / "w.safetensors")
    zeros = {name: 0 * tensor for name, tensor in tensors.items()}
    torch.testing.assert_close(load_file(tmp_path / "w.safetensors"), zeros)


def test_only_a_loss_that_falls_in_steps_that_count_is_learning():
    def ratio(losses, skipped=0):
        return loss_ratio([{"loss": x, "train/skipped_steps": skipped} for x in losses], "loss")

    assert ratio([4] * 2 + [3] * 16 + [1] * 2) == 0.25
    assert math.isnan(ratio([4] * 10 + [1] * 10, skipped=1))
    assert math.isnan(ratio([4] * 19 + [None]))


def test_a_steps_gradient_is_recovered_from_two_checkpoints(tmp_path):
    def save(name, *gradients):
        weight = torch.nn.Parameter(torch.zeros(2))
        optimizer = torch.optim.AdamW([weight])
        for gradient in gradients:
            weight.grad = torch.tensor(gradient)
            optimizer.step()
        torch.save({"optimizer": optimizer.state_dict()}, tmp_path / name)
        return tmp_path / name

    first = [70.0, -20]
    error = gradient_error(save("0", first), save("a", first, [3.0, 5]), save("b", first, [3.0, 4]))
    assert error == pytest.approx(1 / 5, rel=1e-3)


def test_unequal_work_is_not_compared():
    with pytest.raises(UserError, match="differ by 50%"):
        side_by_side(lambda: torch.ones(3), lambda: torch.full((3,), 2.0))
