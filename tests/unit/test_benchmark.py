import pytest
import torch
import torch.nn.functional as F

from lib.config import read_config
from tests import jobs
from tests.unit.test_config import SCHEMAS
from tools.benchmarks.count_flops import Counter
from tools.benchmarks.workloads import EAGER, workloads


@pytest.mark.parametrize("size", ["small", "full"])
def test_every_workloads_settings_are_valid(size):
    assert {load.script for load in workloads(size)} == SCHEMAS.keys()
    for load in workloads(size):
        path = jobs.ROOT / f"configs/{load.script}/{load.config}.yaml"
        tuned = read_config(SCHEMAS[load.script], path, load.both.split())
        baseline = read_config(
            SCHEMAS[load.script], path, f"{load.both} {EAGER} {load.baseline}".split()
        )
        assert tuned != baseline and tuned.data.batch_size == baseline.data.batch_size


def test_arithmetic_is_counted_as_by_hand():
    x = torch.ones(1, 2, 5, 8)
    with Counter() as counter:
        F.linear(x, torch.ones(3, 8))
        F.scaled_dot_product_attention(x, x, x)
    assert counter.total == 2 * 10 * 8 * 3 + 2 * 2 * (2 * 5 * 5 * 8)
