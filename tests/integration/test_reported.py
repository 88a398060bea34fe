"""Inputs that people have reported against other tools, each through the command it broke.

The right answers are the clean twins and the FACTS.md beside the files.
"""

import shutil

import numpy as np
import pytest

from lib import media
from tests import jobs
from tests.integration.test_awkward import prepared
from tests.media_files import likeness


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "data/reported"


def gather(folder, target, names):
    target.mkdir()
    for name in names.split():
        shutil.copy(folder / name, target)
    return target


def frames_of(path):
    return np.stack(list(media.read_frames(path, media.frame_rate(path)))).astype(float)


def audio_of(path, first=0, count=60):
    return media.read_soundtrack(path, 16000, 640 * first, 640 * count)


def test_the_files_read_as_their_twins(folder):
    face = frames_of(folder / "twins/face.mp4")
    assert np.abs(frames_of(folder / "hdr.mov") - face).mean() < 2.5
    assert np.abs(frames_of(folder / "size_change.mkv") - face).mean((1, 2, 3)).max() < 4
    for name in ("alpha.png", "density.jpg"):
        twin = media.read_image(folder / "twins" / name)
        assert np.array_equal(media.read_image(folder / name), twin)
    for name in ("flv.flv", "uneven_rate.mp4", "animated.webp"):
        twin = frames_of((folder / "twins" / name).with_suffix(".mp4"))
        assert np.abs(frames_of(folder / name) - twin).mean() < 4, name
    assert media.audio_info(folder / "guessed_length.aac").seconds == pytest.approx(4.4, abs=0.05)


@pytest.mark.soak
def test_prepare_faces(shared, folder, tmp_path):
    names = "first_gop.ts joined.ts default_track.mkv hdr.mov opposite_phase.mp4"
    source = gather(folder, tmp_path / "raw", f"{names} twins/face.mp4 twins/other_face.mp4")
    prepared("prepare_faces", shared, source, tmp_path / "clips")
    expected = {  # for each clip: its twin, and the frame of that at which it starts
        "first_gop.ts": [("face.mp4", 10)],
        "joined.ts": [("face.mp4", 0), ("other_face.mp4", 0)],
        "default_track.mkv": [("face.mp4", 0)],
        "hdr.mov": [("face.mp4", 0)],
        "opposite_phase.mp4": [("face.mp4", 0)],
    }
    for name, twins in expected.items():
        clips = sorted(tmp_path.glob(f"clips/{name}.*.mp4"))
        for clip, (twin_name, first) in zip(clips, twins, strict=True):
            (twin,) = tmp_path.glob(f"clips/{twin_name}.*.mp4")
            ours = frames_of(clip)
            target = frames_of(twin)[first:]
            assert ours.shape == target.shape, name
            assert np.abs(ours - target).mean() < 5, name
            assert likeness(ours - ours.mean(0), target - target.mean(0)) > 0.7, name  # motion
            assert likeness(audio_of(clip), audio_of(twin, first)) > 0.9, name
            assert audio_of(clip).std() > 0.5 * audio_of(twin, first).std(), name


@pytest.mark.soak
def test_prepare_heads(shared, folder, tmp_path):
    source = gather(folder, tmp_path / "raw", "size_change.mkv twins/face.mp4")
    prepared("prepare_heads", shared, source, tmp_path / "clips")
    clips = sorted(tmp_path.glob("clips/size_change.mkv.*.mp4"))
    (twin,) = tmp_path.glob("clips/face.mp4.*.mp4")
    ours = np.concatenate([frames_of(clip) for clip in clips])
    assert np.abs(ours - frames_of(twin)).mean((1, 2, 3)).max() < 10


@pytest.mark.xdist_group("autoencoder")
def test_mel_latents(trainers, folder, tmp_path):
    alike = "opposite_phase_sound.wav surround_gain.flac many_channels.wav"
    source = gather(folder, tmp_path / "raw", f"{alike} empty_packet.ogg twins/speech.wav")
    export = trainers("autoencoder").unbroken / "export"
    jobs.tool("mel_latents", "encode", export, source, tmp_path / "latents")
    speech = np.load(tmp_path / "latents/speech.wav.npy")
    for name in alike.split():
        latent = np.load(tmp_path / f"latents/{name}.npy")
        assert np.linalg.norm(latent - speech) < 0.02 * np.linalg.norm(speech), name
    steps = np.load(tmp_path / "latents/empty_packet.ogg.npy").shape[-1]
    assert 0.9 * steps / speech.shape[-1] == pytest.approx(5, abs=0.2)


@pytest.mark.xdist_group("autoencoder")
def test_train_autoencoder(trainers, folder, tmp_path):
    source = gather(folder, tmp_path / "raw", "guessed_length.aac")
    settings = f"data.train_data_dir={source}", "data.batch_size=48", "run.max_train_steps=1"
    done = trainers("autoencoder").train(tmp_path / "run", *settings)
    assert "guessed_length.aac" not in done.stderr
    assert jobs.metrics(tmp_path / "run", "train/skipped_files") == [0]


def train_dit(trainers, run, paths, *settings, **options):
    table = run.with_suffix(".csv")
    table.write_text("".join(f"{path},a ball\n" for path in paths))
    settings = f"data.train_fileslist={table}", "run.max_train_steps=1", *settings
    return trainers("dit").train(run, "data.fps=0", "data.frame_interval=1", *settings, **options)


CLIP_FRAMES = {"flv.flv": 22, "uneven_rate.mp4": 48, "held_last_frame.mp4": 59, "animated.webp": 12}


@pytest.mark.xdist_group("dit")
@pytest.mark.parametrize("cache", ["false", pytest.param("true", marks=pytest.mark.soak)])
def test_train_dit_skips_no_draw(trainers, folder, tmp_path, cache):
    paths = [folder / name for name in CLIP_FRAMES]
    train_dit(trainers, tmp_path / "run", paths, f"encoders.cache={cache}", "data.batch_size=24")
    assert jobs.metrics(tmp_path / "run", "train/skipped_files") == [0]


@pytest.mark.soak
def test_train_dit_counts_the_frames(trainers, folder, tmp_path):
    paths = [folder / name for name in CLIP_FRAMES]
    settings = "data.num_frames=64", "data.buckets=false", f"data.val_fileslist={tmp_path}/run.csv"
    done = train_dit(trainers, tmp_path / "run", paths, *settings, check=False)
    jobs.assert_refused(done, *(f"{name}: gives {n} frames" for name, n in CLIP_FRAMES.items()))


@pytest.mark.soak
def test_train_dit_learns_from_stills_what_it_does_from_their_twins(trainers, folder, tmp_path):
    norms = []
    for source in (folder, folder / "twins"):
        run = tmp_path / source.name
        train_dit(trainers, run, [source / "alpha.png", source / "density.jpg"])
        norms.append(jobs.metrics(run, "train/grad_norm"))
    assert norms[0] == norms[1]
