import itertools

import numpy as np
import pytest

from lib import media
from lib.errors import BadFile

SENTENCE = "data/faces/val/grid_s31/bgiq6p.mp4"
# The same sentence, and the frame of it at which each starts.
VARIANTS = {
    "face_29.97fps_stereo48k.mov": 0,
    "face_audio_starts_400ms_late.mp4": 0,
    "face_cut_by_edit_list.mp4": 15,
    "face_odd_size.webm": 0,
    "face_rotation_tag.mp4": 0,
    "face_variable_frame_rate.mp4": 0,
}


def lag(sound, reference):
    """How many samples later `sound` is."""
    return np.correlate(sound, reference, "full").argmax() - (len(reference) - 1)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
@pytest.mark.parametrize("fps", [10, 25, 30000 / 1001, 60])
def test_each_frame_is_the_one_on_screen_at_its_time(tmp_path, fps, suffix):
    path, count = tmp_path / f"take:1{suffix}", round(2 * fps)
    media.write_video(path, (np.full((16, 32, 3), 2 * n, np.uint8) for n in range(count)), fps)
    assert media.count_frames(path, 25) == 50
    whole = np.stack(list(media.read_frames(path, 25)))
    assert whole.shape == (50, 16, 32, 3)
    on_screen = np.floor((np.arange(50) + 0.499) / 25 * fps)
    assert np.abs(whole.mean((1, 2, 3)) / 2 - on_screen).max() < 1.3  # a grey level or two
    for start in (1, 15, 16, 33, 49):
        assert np.array_equal(list(media.read_frames(path, 25, start)), whole[start:])


def test_sound_read_from_anywhere_stays_in_place(tmp_path):
    sound = np.random.default_rng(0).normal(0, 0.1, 48000).astype(np.float32)
    media.write_video(tmp_path / "a.mp4", np.zeros((75, 16, 16, 3), np.uint8), 25, sound)
    for start in (0, 777, 20000, 44000):
        read = media.read_soundtrack(tmp_path / "a.mp4", 16000, start, 3000)
        assert lag(read, sound[start : start + 3000]) == 0
    assert not media.read_soundtrack(tmp_path / "a.mp4", 16000, -9000, 3000).any()
    assert not media.read_soundtrack(tmp_path / "a.mp4", 16000, 90000, 3000).any()


@pytest.mark.parametrize("name", VARIANTS)
def test_sound_stays_on_the_pictures_clock(shared, name):
    path, first = shared / "data/awkward/made" / name, VARIANTS[name]
    reference = media.read_soundtrack(shared / SENTENCE, 16000, 16000, 8000)
    read = media.read_soundtrack(path, 16000, 16000 - 640 * first, 8000)
    assert abs(lag(read, reference)) < 160  # a quarter of a frame
    assert media.count_frames(path, 25) == 75 - first


def test_a_rotation_tag_is_honoured(shared):
    turned = next(media.read_frames(shared / "data/awkward/made/face_rotation_tag.mp4", 25))
    assert turned.shape == (286, 256, 3)
    upright = next(media.read_frames(shared / SENTENCE, 25)).astype(float)
    difference = np.abs(media.resize(turned, (256, 256)) - upright).mean()
    assert difference < np.abs(media.resize(turned[::-1], (256, 256)) - upright).mean() / 2


@pytest.mark.parametrize(
    ("name", "frames"),
    [("av1_video.mkv", 125), ("edts.mp4", 225), ("h265_10bits.mp4", 25), ("no_duration.webm", 123)],
)
def test_length_and_seeking_in_found_files(shared, name, frames):
    path = shared / "data/awkward/found" / name
    whole = list(media.read_frames(path, 25, size=(16, 16)))
    assert abs(len(whole) - frames) <= 1 and abs(media.count_frames(path, 25) - frames) <= 1
    later = itertools.islice(media.read_frames(path, 25, frames - 9, (16, 16)), 4)
    assert np.array_equal(list(later), whole[frames - 9 : frames - 5])


def test_a_bad_file_is_named(tmp_path):
    (tmp_path / "text.mp4").write_text("not a video")
    for name in ("text.mp4", "absent.mp4"):
        with pytest.raises(BadFile, match=f"{name}: cannot be read"):
            media.count_frames(tmp_path / name, 25)
    media.write_video(tmp_path / "mute.mp4", np.zeros((2, 16, 16, 3), np.uint8), 25)
    with pytest.raises(BadFile, match="has no sound"):
        media.read_soundtrack(tmp_path / "mute.mp4", 16000, 0, 10)
