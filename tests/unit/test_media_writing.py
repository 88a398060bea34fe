import av
import numpy as np
import pytest
from scipy.io import wavfile

from lib import media
from lib.errors import UserError
from lib.media import writing


@pytest.mark.parametrize("channels", [1, 2])
def test_a_soundtrack_is_read_in_step_with_the_frames(tmp_path, channels):
    seconds = 8
    times = np.arange(8000 * seconds) / 8000
    tones = 0.3 * np.sin(2 * np.pi * np.outer([300, 500][:channels], times))
    taken = []

    def pieces():
        for piece in np.split(tones, 4 * seconds, axis=1):
            taken.append(piece)
            yield piece

    def frames():
        for index in range(4 * seconds):
            assert abs(len(taken) - index) <= 3
            yield np.zeros((16, 16, 3), np.uint8)

    path = tmp_path / "a.mp4"
    media.write_video(path, frames(), 4, pieces(), 8000)
    with av.open(path) as container:
        assert container.streams.audio[0].channels == channels
    read = list(media.stream_soundtrack(path, 8000, channels, -4000, 100_000))
    assert max(piece.shape[1] for piece in read) < 20_000
    read = np.concatenate(read, axis=1)
    assert read.shape == (channels, 100_000)
    assert np.abs(read[:, 4000:68_000] - tones).mean() < 0.01
    assert not read[:, :4000].any()
    assert not read[:, 70_000:].any()


@pytest.mark.parametrize(
    ("name", "colours"), [("a.mov", 4), ("a.WEBM", 4), ("a.mkv", 4), ("a.webm", 3), ("a.mov", 3)]
)
def test_colour_alpha_and_stereo_come_back(tmp_path, name, colours):
    image = np.full((32, 64, 4), [20, 200, 60, 0], np.uint8)
    image[..., 3] = np.linspace(0, 255, 64) if colours == 4 else 255
    tones = 0.3 * np.sin(2 * np.pi * np.outer([300, 500], np.arange(16000) / 16000))
    path = tmp_path / name
    media.write_video(path, [image[..., :colours]] * 25, 25, tones, 16000)

    frames = np.stack(list(media.read_frames(path, 25)))  # over white
    alpha = image[..., 3:] / 255
    assert len(frames) == 25
    assert np.abs(frames - (alpha * image[..., :3] + (1 - alpha) * 255)).max() < 8
    audio = np.concatenate(list(media.stream_soundtrack(path, 16000, 2, length=16000)), 1)
    for heard, tone in zip(audio, tones, strict=True):
        assert np.abs(np.fft.rfft(heard)).argmax() == np.abs(np.fft.rfft(tone)).argmax()


def test_a_container_without_alpha_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"a\.mp4 cannot be transparent.*\.webm"):
        media.write_video(tmp_path / "a.mp4", np.zeros((1, 16, 16, 4), np.uint8), 25)
    assert not list(tmp_path.iterdir())


def test_a_wav_keeps_room_for_64_bit_sizes(tmp_path):
    media.write_audio(tmp_path / "a.wav", [np.full((1, 100), 0.5)], 8000, 1)
    assert (tmp_path / "a.wav").read_bytes()[12:20] == b"JUNK\x1c\0\0\0"  # EBU Tech 3306
    assert wavfile.read(tmp_path / "a.wav")[1].tolist() == [2**14] * 100


def test_an_aiff_too_large_for_its_header_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MAX_AIFF_BYTES", 1000)
    with pytest.raises(OSError, match=r"a\.aiff cannot be written .*4 GiB"):
        media.write_audio(tmp_path / "a.aiff", [np.zeros((1, 1000))], 8000, 1)
    assert not list(tmp_path.iterdir())
