import itertools
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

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


def lag(audio, reference):
    """How many samples later `audio` is."""
    return np.correlate(audio, reference, "full").argmax() - (len(reference) - 1)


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


def write_greys(path, codec, rate, stamps, clock, **options):
    """Frame n has the grey level 4 n."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, options)
        stream.width, stream.height, stream.pix_fmt = 32, 32, "yuv420p"
        stream.codec_context.time_base = clock
        for n, stamp in enumerate(stamps):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 4 * n, np.uint8), "rgb24")
            frame.pts, frame.time_base = stamp, clock
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def numbers(frames):
    return [round(frame.mean() / 4) for frame in frames]


@pytest.mark.parametrize("b_frames", ["0", "2"])
@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_an_avi_gives_its_frames_in_order_from_anywhere(tmp_path, codec, b_frames):
    path = tmp_path / "a.avi"
    write_greys(
        path, codec, 25, range(50), Fraction(1, 25), bf=b_frames, g="12", qmin="1", qmax="2"
    )
    for start in range(50):
        assert numbers(media.read_frames(path, 25, start)) == list(range(start, 50)), start


def test_a_recording_that_states_no_rate_has_it_measured(tmp_path):
    stamps = 33 * np.arange(60) + np.random.default_rng(0).integers(8, size=60)
    write_greys(tmp_path / "a.webm", "libvpx", 1000, stamps.tolist(), Fraction(1, 1000))
    assert media.frame_rate(tmp_path / "a.webm") == pytest.approx(30.3, abs=0.2)


def test_an_mp3_with_padding_or_a_tag_inside_is_read_whole(tmp_path):
    path = tmp_path / "a.mp3"
    media.write_audio(path, [np.random.default_rng(0).normal(0, 0.1, (1, 44100))], 44100, 1)
    clean = path.read_bytes()
    for content, seconds in ((clean + bytes(3000), 1), (clean + clean, 2)):
        path.write_bytes(content)
        length = sum(piece.shape[1] for piece in media.stream_audio(path, 8000, 1))
        assert length / 8000 == pytest.approx(seconds, abs=0.15)


def test_a_name_may_be_as_long_as_names_go(tmp_path):
    path = tmp_path / f"{'語' * 83}.png"
    media.write_image(path, np.zeros((2, 2, 3), np.uint8))
    assert list(tmp_path.iterdir()) == [path]


def test_audio_read_from_anywhere_stays_in_place(tmp_path):
    audio = np.random.default_rng(0).normal(0, 0.1, 48000).astype(np.float32)
    media.write_video(tmp_path / "a.mp4", np.zeros((75, 16, 16, 3), np.uint8), 25, audio)
    for start in (0, 777, 20000, 44000):
        read = media.read_soundtrack(tmp_path / "a.mp4", 16000, start, 3000)
        assert lag(read, audio[start : start + 3000]) == 0
    assert not media.read_soundtrack(tmp_path / "a.mp4", 16000, -9000, 3000).any()
    assert not media.read_soundtrack(tmp_path / "a.mp4", 16000, 90000, 3000).any()


@pytest.mark.parametrize("name", VARIANTS)
def test_audio_stays_on_the_images_clock(shared, name):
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
    with pytest.raises(BadFile, match="has no audio"):
        media.read_soundtrack(tmp_path / "mute.mp4", 16000, 0, 10)


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".mp3", ".m4a", ".opus"])
def test_a_segment_is_that_part_of_the_whole_audio(tmp_path, suffix):
    noise = np.random.default_rng(0).normal(0, 0.1, (1, 5 * 8000)).astype(np.float32)
    path = tmp_path / f"audio{suffix}"
    media.write_audio(path, media.resample([noise], 1, 8000, 44100), 44100, 1)
    assert media.audio_info(path).seconds == pytest.approx(5, abs=0.1)
    for start in (0, 100, 21000):
        segment = media.read_audio(path, 8000, 2, start, 2000)
        assert segment.shape == (2, 2000) and abs(lag(segment[1], noise[0, start:][:2000])) <= 1
        assert segment.std() == pytest.approx(0.1, rel=0.25)
    assert 900 < media.read_audio(path, 8000, 1, 39000, 4000).shape[1] < 1500


@pytest.mark.parametrize(
    "name",
    ["24bit_48k.wav", "5.1_centre_only.wav", "8k_mulaw.wav", "cover_art.mp3", "float32_22k.wav"],
)
def test_speech_however_it_was_saved(shared, name):
    clean = media.read_audio(
        shared / "data/audio/val/speech_vctk48k/vctk_0.flac", 8000, 1, 0, 10**5
    )
    audio = media.read_audio(shared / f"data/awkward/made/speech_{name}", 8000, 1, 0, 6000)[0]
    at = np.correlate(clean[0], audio).argmax()
    assert np.corrcoef(audio, clean[0, at:][: len(audio)])[0, 1] > 0.95


@pytest.mark.parametrize("suffix", [".jpg", ".PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_stands_as_pillow_shows_it(tmp_path, suffix, orientation):
    blocks = np.random.default_rng(0).integers(256, size=(2, 3), dtype=np.uint8)
    image, path = Image.fromarray(blocks).resize((48, 32), 0), tmp_path / f"100%d{suffix}"
    (exif := image.getexif())[0x0112] = orientation
    image.save(path, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    assert np.abs(media.read_image(path) - np.asarray(expected, float)).max() < 4
    square = np.asarray(ImageOps.fit(expected, (16, 16), Image.Resampling.BOX), float)
    assert np.abs(media.read_image(path, (16, 16)) - square).mean() < 4
