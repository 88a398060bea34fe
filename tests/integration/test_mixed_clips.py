"""Portrait, landscape, short and still clips at several frame rates, with both architectures."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from lib import media
from tests import jobs
from tests.clips import WAN, write_mixed, write_wan
from tests.integration.test_dit import assert_each_close

pytestmark = pytest.mark.xdist_group("dit")

STEPS = 12
SAVED = 4


@pytest.fixture(scope="module", params=["stdit", "wan"])
def mixed(request, trainers, tmp_path_factory):
    """An unbroken run on two ranks. Wan's is a sharded LoRA that is also given first frames."""
    root = tmp_path_factory.mktemp(request.param)
    clips = write_mixed(root / "clips")
    (clips / "short.txt").write_text("a ball " * 4)  # with its end token, one too many
    settings = [f"data.{split}_data_dir={clips}" for split in ("train", "val")]
    settings += f"""data.fps=8 data.num_frames=8 data.num_val_samples=3 data.batch_size=1
        sample.prompts=[ball] run.max_train_steps={STEPS} encoders.cache_dir={root}/cache""".split()
    if request.param == "wan":
        settings += [*WAN.split(), f"model.pretrained={write_wan(root / 'base')}", "lora.rank=4"]
        settings += ["parallel.fsdp=true", "diffusion.first_frame=0.5"]
    trainer = trainers("dit")
    done = trainer.train(root / "run", *settings, ranks=2)
    return SimpleNamespace(
        name=request.param,
        root=root,
        run=root / "run",
        trainer=trainer,
        settings=settings,
        done=done,
    )


def test_start_up_counts_the_buckets_and_the_cut_captions(mixed):
    wide = {"stdit": "8 x 24 x 40", "wan": "9 x 16 x 48"}[mixed.name]
    assert f"{wide}: 3 files" in mixed.done.stdout and "1 x 32 x 32: 1 files" in mixed.done.stdout
    assert "1 of 8 captions are cut" in mixed.done.stdout
    assert not any(jobs.metrics(mixed.run, "train/skipped_files"))
    assert jobs.metrics(mixed.run, "val/files") == [3]


def test_a_killed_run_resumes_bit_for_bit(mixed, tmp_path):
    run = tmp_path / "run"
    settings = *mixed.settings, "encoders.cache_dir="
    job = mixed.trainer.fork(run, *settings, "run.max_train_steps=10000", ranks=2)
    jobs.wait_for((run / f"checkpoints/checkpoint-{SAVED}.pt").exists, job, pause=0.002)
    jobs.kill([rank.pid for rank in job.ranks])
    job.wait(jobs.TIMEOUT)
    for late in run.glob("checkpoints/checkpoint-??.pt"):  # if the kill was slow in coming
        late.unlink()
    assert "Resuming" in mixed.trainer.train(run, *settings, ranks=2).stdout
    jobs.assert_same_state(run, mixed.run, STEPS)
    for key in ("train/loss", "val/loss"):
        assert jobs.metrics(run, key) == jobs.metrics(mixed.run, key)


def test_it_goes_on_alike_in_another_layout(mixed, tmp_path):
    """Sequence parallelism cannot split a still. A validation on the way must change nothing."""
    ranks, layout = {
        "stdit": (2, "parallel.sequence=2 data.batch_size=2"),
        "wan": (1, "parallel.fsdp=false data.gradient_accumulation_steps=2 run.validation_steps=6"),
    }[mixed.name]
    source = f"ckpt.resume_ckpt_path={mixed.run}/checkpoints/checkpoint-{SAVED}.pt"
    mixed.trainer.train(tmp_path, *mixed.settings, source, *layout.split(), ranks=ranks)
    ours, theirs = (jobs.checkpoint(run, STEPS) for run in (tmp_path, mixed.run))
    assert_each_close(ours["optimizer"], theirs["optimizer"])
    assert_each_close(ours["ema"], theirs["ema"])
    expected = jobs.metrics(mixed.run, "val/loss")[-1]
    assert jobs.metrics(tmp_path, "val/loss")[-1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("mixed", ["wan"], indirect=True)
def test_a_lora_run_holds_only_the_adapter_and_exports_what_it_validated(mixed, tmp_path):
    saved = jobs.checkpoint(mixed.run, STEPS)
    assert all(".lora_" in name for part in ("state_dict", "ema") for name in saved[part])
    assert all(tensor.any() for tensor in saved["ema"].values())
    assert len(list(media.read_frames(mixed.run / f"samples/step-{STEPS}/0.mp4", 8))) == 9

    jobs.tool("export", mixed.run, tmp_path / "export")
    exported = load_file(tmp_path / "export/pytorch_lora_weights.safetensors")
    torch.testing.assert_close(exported, dict(saved["ema"]), rtol=0, atol=0)
    scoring = "run.validate_only=true", f"ckpt.init_from={tmp_path}/export"
    done = mixed.trainer.train(tmp_path / "none", *mixed.settings, *scoring)
    score = json.loads(done.stdout.splitlines()[-1])["val/loss"]
    assert [score] == pytest.approx(jobs.metrics(mixed.run, "val/loss"), rel=1e-6)

    image = mixed.root / "clips/still.png"
    options = "--num-frames=5", "--width=64", "--negative-prompt=blurry", f"--image={image}"
    jobs.tool("sample_video", mixed.run, "--prompt=ball", *options, "--out", tmp_path / "a.mp4")
    assert np.shape(list(media.read_frames(tmp_path / "a.mp4", 8))) == (5, 32, 64, 3)
