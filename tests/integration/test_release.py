"""Files that a released version wrote still open, and give what they gave then."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from lib import media
from lib.faces.clips import read_crop, read_track
from tests import jobs
from tests.jobs import STEPS

FIXTURES = jobs.ROOT / "tests/fixtures/version-1"
EXPECTED = load_file(FIXTURES / "expected/outputs.safetensors")
WRITTEN_IN = "/tmp/release"


@pytest.fixture
def release(tmp_path):
    folder = shutil.copytree(FIXTURES, tmp_path / "release")
    config = folder / "runs/dit/export/quintet.yaml"  # it names its encoders by absolute path
    config.write_text(config.read_text().replace(WRITTEN_IN, str(folder)))
    return folder


def assert_near(ours, expected, tolerance=1e-3):
    """By the norm, which holds on any CPU."""
    ours, expected = (torch.as_tensor(x).double() for x in (ours, expected))
    assert ours.shape == expected.shape
    assert (ours - expected).norm() <= tolerance * expected.norm()


def train(release, name, *overrides):
    script = jobs.ROOT / f"train_{name}.py"
    return jobs.python(script, f"--config_path=runs/{name}/config.yaml", *overrides, cwd=release)


@pytest.mark.parametrize("name", jobs.TINY)
def test_a_run_resumes_from_its_own_config(release, name):
    run = release / "runs" / name
    train(release, name, f"run.max_train_steps={STEPS + 2}", "run.log_steps=1")
    lines = (release / f"expected/{name}-resumed.jsonl").read_text().splitlines()
    for ours, theirs in zip(jobs.metrics(run)[-2:], map(json.loads, lines), strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=0.02, abs=1e-4)


def test_prepared_clips_read_as_they_did():
    clip = FIXTURES / "faces/portrait.mp4.000.mp4"
    assert_near(np.stack(list(media.read_frames(clip, 25)))[::13], EXPECTED["faces/frames"], 0.01)
    assert_near(media.read_soundtrack(clip, 16000, 8000, 4000), EXPECTED["faces/wave"], 0.01)
    track = str(FIXTURES / "heads/portrait.mp4.000.npz")
    assert_near(read_track(track)[0][::13], EXPECTED["heads/landmarks"])
    assert_near(read_crop(track, 13, 64), EXPECTED["heads/crop"], 0.01)


def assert_files_decode(release):
    runs = release / "runs"
    jobs.tool("codec", "decode", runs / "codec/export", release / "tune.qnt", release / "a.wav")
    ours, theirs = (
        media.read_audio(release / name, 16000, 1, 0, 10**6)
        for name in ("a.wav", "expected/tune.wav")
    )
    assert_near(ours, theirs, 0.003)
    export = runs / "autoencoder/export"
    jobs.tool("mel_latents", "decode", export, release / "tune.npy", release / "b.wav")
    assert_near(np.load(release / "b.mel.npy"), EXPECTED["autoencoder/mel"])


def test_coded_audio_and_a_latent_decode_as_they_did(release):
    assert_files_decode(release)


def test_the_avatar_animates_as_it_did(shared, release):
    inputs = "runs/avatar/export", "portrait.png", "videos/portrait.mp4"
    options = "--out", release / "a.mp4", "--models", shared / "models"
    jobs.tool("animate", *(release / name for name in inputs), *options)
    ours, theirs = (
        np.stack(list(media.read_frames(release / name, 25)))
        for name in ("a.mp4", "expected/animated.mp4")
    )
    assert_near(ours, theirs, 0.02)
