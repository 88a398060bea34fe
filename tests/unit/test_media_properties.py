"""Over generated files: a read from anywhere is that part of one unbroken read, and a file is
as long as it is counted. QUINTET_SEEDS=20 tries more files of each kind."""

import itertools
import os
import zlib
from fractions import Fraction

import numpy as np
import pytest

from lib import media
from lib.media import audio as audio_module
from lib.media import timeline
from tests.media_files import (
    best_match,
    join,
    noise,
    numbered,
    numbers,
    whole_audio,
    write_audio,
    write_video,
)

SEEDS = range(int(os.environ.get("QUINTET_SEEDS", 1)))
LIVE = {"live": "1"}
VIDEOS = [  # suffix, video codec, audio codec, the muxer's options
    ("mp4", "libx264", "aac", {}),
    ("mp4", "libx264", "aac", {"movflags": "frag_keyframe+delay_moov"}),
    ("mp4", "mpeg4", "libmp3lame", {}),
    ("mov", "libx265", "pcm_s16le", {}),
    ("mkv", "libx264", "flac", {}),
    ("mkv", "libx264", "ac3", LIVE),
    ("webm", "libvpx", "libopus", LIVE),
    ("webm", "libvpx-vp9", "libopus", {}),
    ("ts", "libx264", "aac", {}),
    ("ts", "libx265", "ac3", {}),
    ("m2ts", "mpeg2video", "ac3", {}),
    ("mpg", "mpeg2video", "mp2", {}),
    ("flv", "libx264", "aac", {}),
    ("flv", "flv", "libmp3lame", {"flvflags": "no_duration_filesize"}),
    ("avi", "mpeg4", "pcm_s16le", {}),
    ("avi", "libx264", "pcm_s16le", {}),
    ("wmv", "wmv2", "wmav2", {}),
    ("mxf", "mpeg2video", "pcm_s16le", {}),
    ("ogv", "libvpx", "libopus", {}),
]
AUDIO = [  # suffix, codec, the muxer's options
    ("wav", "pcm_s24le", {}),
    ("wav", "adpcm_ima_wav", {}),
    ("aiff", "pcm_s16be", {}),
    ("caf", "alac", {}),
    ("flac", "flac", {}),
    ("wv", "wavpack", {}),
    ("mp3", "libmp3lame", {}),
    ("mp3", "libmp3lame", {"write_xing": "0"}),
    ("mp2", "mp2", {}),
    ("aac", "aac", {}),
    ("ac3", "ac3", {}),
    ("m4a", "aac", {}),
    ("ogg", "vorbis", {}),
    ("oga", "flac", {}),
    ("opus", "libopus", {}),
    ("mka", "flac", {}),
    ("webm", "libopus", LIVE),
    ("ts", "mp2", {}),
    ("wma", "wmav2", {}),
]


@pytest.fixture
def rng(request, monkeypatch):
    """It also has some of these short files read as long ones are."""
    rng = np.random.default_rng(zlib.crc32(request.node.name.encode()))
    monkeypatch.setattr(timeline, "HEAD_PACKETS", 10)
    if rng.random() < 0.5:
        monkeypatch.setattr(timeline, "MAX_UNINDEXED", 0.5)
        monkeypatch.setattr(audio_module, "MAX_UNINDEXED", 0.5)
        monkeypatch.setitem(timeline.SEEK_POINT_SPACING, "audio", 0.3)
    return rng


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("suffix", "codec", "audio_codec", "muxer"), VIDEOS)
def test_video(tmp_path, rng, suffix, codec, audio_codec, muxer, seed):
    fps = Fraction(25 if suffix == "mxf" else rng.choice(["25", "30000/1001", "24", "50"]))
    rate = 44100 if suffix == "flv" else 48000
    counts = rng.integers(30, 70, rng.integers(1, 4) if suffix in ("ts", "m2ts", "mpg") else 1)
    firsts = np.cumsum(counts) - counts
    audio = noise(seed, counts.sum() / fps, rate)
    options = {"g": str(rng.choice([1, 5, 12, 40, 250]))}
    if codec in ("libx264", "libx265", "mpeg4", "mpeg2video") and options["g"] != "1":
        options["bf"] = str(rng.choice([0, 2, 3]))
    if codec == "libx264" and rng.random() < 0.5:
        options["x264-params"] = "open-gop=1:scenecut=0:b-adapt=0"
    if not codec.startswith("lib"):
        options["qmax"] = "4"
    parts = []
    for first, count in zip(firsts, counts, strict=True):
        own = audio[:, round(first / fps * rate) : round((first + count) / fps * rate)]
        images = [numbered(index) for index in range(first, first + count)]
        if suffix == "mpg":  # FFmpeg mistimes frames that are far smaller than a pack
            images = [
                np.vstack([rng.integers(256, size=(64, 64, 3), dtype="u1"), i]) for i in images
            ]
        parts.append(tmp_path / f"{first}.{suffix}")
        write_video(
            parts[-1],
            images,
            codec,
            fps,
            start=0 if suffix in ("avi", "mxf", "ogv") else int(rng.choice([0, 600, 30000])) / fps,
            tracks=[{"codec": audio_codec, "audio": own, "rate": rate}],
            muxer=muxer,
            options=options,
        )
    path = join(tmp_path / f"whole.{suffix}", *parts)

    assert media.frame_rate(path) == pytest.approx(fps, rel=0.01)
    assert numbers(media.read_frames(path, float(fps))) == list(range(counts.sum()))
    for read_fps in (float(fps), 11):
        whole = list(media.read_frames(path, read_fps))
        assert media.count_frames(path, read_fps) == len(whole)
        for start in [1, len(whole) - 1, len(whole), *rng.integers(len(whole), size=3)]:
            read = list(itertools.islice(media.read_frames(path, read_fps, start), 6))
            assert np.array_equal(read, whole[start : start + 6]), start

    soundtrack = whole_audio(media.stream_soundtrack(path, rate))[0]
    for first, count in zip(firsts, counts, strict=True):
        start = int((first + rng.uniform(6, count - 6)) / fps * rate)
        read = media.read_soundtrack(path, rate, start, 500)
        _, error = best_match(read, soundtrack, start, rate // 1000)
        assert error < 0.2
        lag, error = best_match(read, audio[0], start, rate // 25)
        assert error < 0.5
        assert abs(lag) < 0.03 * rate  # not all containers state the codec's delay


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("suffix", "codec", "muxer"), AUDIO)
def test_audio(tmp_path, rng, suffix, codec, muxer, seed):
    rate = 48000 if codec == "libopus" else int(rng.choice([32000, 44100, 48000]))
    joinable = suffix in ("mp3", "mp2", "aac", "ac3", "ts", "ogg", "opus", "webm")
    lengths = rng.uniform(1, 2, rng.integers(1, 3) if joinable else 1)
    parts = []
    for index, seconds in enumerate(lengths):
        audio = noise(index, seconds, rate, 2)
        audio[:, : rate // 3] = 0  # so that the first bitrate misleads
        parts.append(write_audio(tmp_path / f"{index}.{suffix}", codec, audio, rate, muxer))
    path = join(tmp_path / f"whole.{suffix}", *parts)

    whole = whole_audio(media.stream_audio(path, rate, 2))[0]
    assert len(whole) / rate == pytest.approx(lengths.sum(), abs=0.08 * len(parts))
    assert media.audio_info(path).seconds == pytest.approx(len(whole) / rate, abs=0.07)
    reach = rate // 500 if suffix in ("mka", "webm", "wma") else 1  # these count milliseconds
    if suffix == "ac3":
        reach = 20  # FFmpeg rounds the length of each packet
    if suffix == "mp3" and len(parts) > 1:
        reach = 1152  # the packet that holds the second file's tag is lost
    for start in rng.integers(rate // 2, len(whole) - rate // 10, 4).tolist():
        rest = whole_audio(media.stream_audio(path, rate, 2, start))[0]
        assert abs(start + len(rest) - len(whole)) <= reach
        assert np.array_equal(media.read_audio(path, rate, 2, start, 500)[0], rest[:500])
        if np.abs(whole[start : start + 500]).mean() > 0.01:
            lag, error = best_match(rest[:500], whole, start, reach)
            assert error < 0.1
            assert reach > 1 or lag == 0
