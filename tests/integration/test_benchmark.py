import json

import pytest

from tests import jobs


def test_the_benchmark_times_a_real_script():
    row = json.loads(jobs.tool("benchmark", "--json", "--seconds", 1, "autoencoder").stdout)
    rates = row["tuned_samples_per_second"], row["baseline_samples_per_second"]
    assert row["script"] == "autoencoder" and row["speedup"] == pytest.approx(rates[0] / rates[1])
    assert (
        0 < row["data_wait"] < 1 and 0 < row["matrix_rate_share"] < 2 and row["warmup_seconds"] > 1
    )
