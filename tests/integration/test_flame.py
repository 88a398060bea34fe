"""FLAME needs a licence, so these use a stand-in with its layout."""

import numpy as np
import pytest

from tests import jobs
from tests.unit.test_flame import (
    write_clip,
    write_flame,
)


@pytest.mark.xdist_group("avatar")
def test_a_flame_data_set_trains(trainers, tmp_path):
    flame = write_flame(tmp_path)
    for seed, split in enumerate(("train", "val")):
        write_clip(tmp_path / split, flame, np.random.default_rng(seed))
    lists = [f"data.{split}_fileslist={tmp_path}/{split}.json" for split in ("train", "val")]
    rig = "rig.kind=flame", f"rig.flame_path={tmp_path}/flame.pkl"
    trainers("avatar").train(
        tmp_path / "run", *lists, *rig, "run.max_train_steps=20", "run.validation_steps=10"
    )
    losses, (before, after) = (
        jobs.metrics(tmp_path / "run", key) for key in ("train/loss", "val/psnr")
    )
    assert np.mean(losses[-3:]) < 0.6 * np.mean(losses[:3]) and after > before
