"""From a photo and a voice to a talking head. test_contract.py has what all scripts promise."""

import itertools
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import quintet
from experiments.speech_to_motion.animation import blinks, speak, voice_activity
from experiments.speech_to_motion.config import MotionModelConfig, SpeechDataConfig
from experiments.speech_to_motion.data import Clips, TrainWindows
from experiments.speech_to_motion.formats import load_motion, load_whisper
from experiments.speech_to_motion.lips import MM, lip_error, opening, opening_correlation
from experiments.speech_to_motion.model import SpeechEncoder, SpeechToMotion
from lib import media
from lib.errors import UserError
from lib.faces.clips import read_track
from lib.faces.landmark_rig import fit_expressions
from lib.models.avatar.formats import saved_rig
from lib.models.saved import read_saved
from tests import jobs
from tests.media_files import best_match, noise
from tests.speech_data import AVATAR, hum, write_humming_head

pytestmark = pytest.mark.xdist_group("speech_to_motion")
PHOTO = jobs.ROOT / "tests/fixtures/version-1/portrait.png"


@pytest.fixture
def trainer(trainers):
    return trainers("speech_to_motion")


@pytest.fixture
def model(trainer):
    return load_motion(read_saved(trainer.unbroken), jobs.CPU)


@pytest.fixture
def rig():
    return saved_rig(read_saved(AVATAR))


def test_speech_beats_a_still_mouth_on_other_clips_and_shuffled_speech_does_not(trainer):
    scores = jobs.metrics(trainer.unbroken)[-1]
    assert scores["val/lip_error"] < 0.8 * scores["val/lip_error_still"]
    assert scores["val/lip_error_shuffled"] > scores["val/lip_error_still"]
    assert scores["val/opening_correlation"] > 0.7


def test_the_measures_on_a_case_worked_by_hand():
    tracked = torch.zeros(4, 478, 3)
    tracked[:, 14, 1] = torch.tensor([0, 4, 0, 4])  # the lower lip
    tracked[:, 61, 0] = torch.tensor([3, 0, -3, 0])  # a corner
    tracked[0, 10] = 99  # the forehead
    assert lip_error(0 * tracked, tracked) == (3 + 2 + 3 + 2) / 4
    assert lip_error(tracked + 7, tracked) == 0
    other = torch.randn(4, 478, 3, generator=torch.Generator().manual_seed(0))
    expected = np.corrcoef(other[:, 14, 1] - other[:, 13, 1], [0, 4, 0, 4])[0, 1]
    assert opening_correlation(other, tracked) == pytest.approx(expected, abs=1e-5)


def test_on_thirty_seconds_the_encoder_is_transformers_own(trainer):
    from transformers import WhisperFeatureExtractor

    whisper = load_whisper(
        MotionModelConfig(encoder=str(trainer.data / "whisper"), encoder_blocks=2)
    )
    wave = noise(0, 30)[0]
    wave *= 0.5 / np.abs(wave).max()
    mel = WhisperFeatureExtractor()(wave, sampling_rate=16000, return_tensors="pt").input_features
    ours = SpeechEncoder(whisper)(torch.tensor(wave)[None] / 7)[0, :16]
    first_block = whisper(mel, output_hidden_states=True).hidden_states[1][0]
    theirs = first_block.view(750, 2, 16).mean(1).T
    assert (ours - (theirs - theirs.mean(1, keepdim=True))).norm() < 1e-3 * ours.norm()


def test_a_window_at_any_speed_keeps_its_audio_in_step(trainer, rig):
    cfg = SpeechDataConfig([str(trainer.data / "train")], num_frames=16)
    windows = TrainWindows(cfg, "train", rig.template.numpy())
    items = [windows[n, n] for n in range(16)]

    def agreement(shift):
        loudness = [item["wave"].roll(shift).view(16, 640).std(1)[item["mask"]] for item in items]
        openings = [opening(item["moves"])[item["mask"]] for item in items]
        return np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(loudness, openings, strict=True)])

    assert agreement(0) > max(0.8, agreement(-320), agreement(320))


@pytest.mark.parametrize("samples", [1, 640, 2560, 2561, 5120, 7000, 30000])
def test_following_gives_each_frame_once_however_the_speech_is_cut(samples):
    class FirstSamples:
        window = 8
        basis = torch.zeros(1)

        def __call__(self, wave):
            return wave[:, ::640, None]

    wave = torch.arange(float(samples))
    for size in (999, samples):
        followed = torch.cat(list(SpeechToMotion.follow(FirstSamples(), wave.split(size))))
        assert torch.equal(followed[:, 0], wave[::640])
        assert len(list(voice_activity(wave.split(size)))) == len(followed)


def test_endless_speech_is_read_only_a_little_ahead(model):
    for stream in (
        lambda pieces: itertools.chain.from_iterable(model.follow(pieces)),
        voice_activity,
    ):
        read = itertools.count()
        frames = stream(torch.ones(640) for _ in read)
        assert len(list(itertools.islice(frames, 300))) == 300 and next(read) < 450


@pytest.mark.parametrize("hiss", [0, 0.003])
def test_an_open_mouth_closes_in_silence_and_blinks_and_sway_follow_the_seed(
    trainer, model, rig, tmp_path, hiss
):
    faces, _ = read_track(trainer.data / "val/000.npz")
    neutrals, expressions, poses = fit_expressions(rig, faces)
    basis = rig.expression_basis.numpy()
    widest = opening(neutrals + np.tensordot(expressions, basis, (1, 2))).argmax()
    head = SimpleNamespace(
        rig=rig, neutral=neutrals[widest], expression=expressions[widest], pose=poses[widest]
    )
    voice = np.concatenate([hum([0, 0, 1, 1] * 8), np.zeros(130 * 640), hum([0, 0, 1, 1] * 8)])
    voice += np.random.default_rng(0).normal(0, hiss, len(voice))
    media.write_audio(tmp_path / "voice.wav", [voice[None].astype("f4")], 16000, 1)

    def spoken(seed):
        expressions, poses = zip(*speak(model, head, tmp_path / "voice.wav", seed), strict=True)
        return MM * (head.neutral + np.tensordot(expressions, basis, (1, 2))), np.stack(poses)

    shapes, poses = spoken(0)
    assert MM * opening(head.neutral + basis @ head.expression) > 10
    assert np.abs(opening(shapes)[42:152]).max() < 1.5
    assert opening(shapes)[:32].max() > 5 and opening(shapes).min() > -1.5
    turns = np.degrees(np.linalg.norm(poses[:, :, :3] - head.pose[:, :3], axis=(1, 2)) / 2**0.5)
    assert turns[0] < 1e-3 and 0.3 < turns.max() < 3
    assert np.array_equal(spoken(0)[1], poses) and not np.allclose(spoken(1)[1], poses)


def test_a_blink_shuts_the_eyes_and_leaves_the_mouth(model, tmp_path):
    basis = torch.zeros(478, 3, 3)
    basis[159, 1, 0] = basis[386, 1, 1] = basis[14, 1, 2] = 1  # two upper lids and a lower lip
    neutral = np.zeros((478, 3))
    neutral[[145, 374], 1] = 0.01
    rig = SimpleNamespace(expression_basis=basis)
    head = SimpleNamespace(rig=rig, neutral=neutral, expression=np.zeros(3), pose=np.eye(3, 4))
    media.write_audio(tmp_path / "a.wav", [np.zeros((1, 6 * 16000), "f4")], 16000, 1)
    expressions = np.stack([x for x, _ in speak(model, head, tmp_path / "a.wav")])
    assert expressions.max(0) == pytest.approx([0.01, 0.01, 0], abs=1e-4)
    assert (expressions[:, 0] == 0).mean() > 0.85
    minute = list(itertools.islice(blinks(np.random.default_rng(0)), 60 * 25))
    assert 10 <= minute.count(1.0) <= 30


def talk(export, voice, out, *options, **settings):
    arguments = export, PHOTO, voice, "--out", out, *options
    return jobs.python("-m", "experiments.speech_to_motion.talk", *arguments, **settings)


def test_talk_writes_the_video_with_its_audio(shared, trainer, tmp_path):
    voice = noise(0, 0.9, 22050, channels=2) * np.hanning(round(0.9 * 22050)).astype("f4")
    media.write_audio(tmp_path / "my voice.flac", [voice], 22050, 2)
    out = tmp_path / "talk.mp4"
    talk(trainer.unbroken, tmp_path / "my voice.flac", out, "--models", shared / "models")
    frames = np.stack(list(media.read_frames(out, 25)))
    assert len(frames) == 23 and frames.std(0).max() > 1
    heard = np.concatenate(list(media.stream_soundtrack(out, 22050, 2, 0, 19000)), 1)
    for ours, theirs in zip(heard, voice, strict=True):
        shift, error = best_match(ours[8000:12000], theirs, 8000, 500)
        assert shift == 0 and error < 0.1


def test_the_wrong_kind_of_model_is_named(trainer, tmp_path):
    voice = trainer.data / "val/000.mp4"
    done = talk(AVATAR, voice, tmp_path / "a.mp4", check=False)
    jobs.assert_refused(done, AVATAR, "experiments/speech_to_motion")
    done = trainer.train(tmp_path / "run", f"model.avatar={tmp_path / 'absent'}", check=False)
    jobs.assert_refused(done, "model.avatar", "absent")
    with pytest.raises(UserError, match="experiments/speech_to_motion"):
        quintet.load(trainer.unbroken)


def test_clips_without_audio_are_named(trainer, rig, tmp_path, capsys):
    old = jobs.ROOT / "tests/fixtures/version-1/heads"
    done = trainer.train(tmp_path / "run", f"data.train_data_dir={old}", check=False)
    jobs.assert_refused(done, "portrait.mp4.000.mp4", "prepare it again")

    mixed = shutil.copytree(trainer.data / "val", tmp_path / "mixed")
    write_humming_head(mixed / "mute", np.random.default_rng(0), mute=True)
    windows = TrainWindows(SpeechDataConfig([str(mixed)]), "train", rig.template.numpy())
    assert sum(windows[n, 0]["skipped_files"] for n in range(4)) > 0
    assert "mute.mp4: has no audio; prepare it again" in capsys.readouterr().err


def test_the_linear_fit_alone_follows_other_clips(trainer, model, rig):
    model.linear_share = 1
    clips = Clips(
        SpeechDataConfig(val_data_dir=[str(trainer.data / "val")]), "val", rig.template.numpy()
    )
    clip = clips[0, 0]
    predicted = model.moves(torch.cat(list(model.follow([clip["wave"]]))))
    assert opening_correlation(predicted, clip["moves"]) > 0.5
    assert lip_error(predicted, clip["moves"]) < lip_error(0 * predicted, clip["moves"])
