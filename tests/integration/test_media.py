"""Long files: a draw costs what it does in a short one, and memory stays flat."""

import subprocess
import sys
import time

import av
import numpy as np
import pytest
from scipy.io import wavfile

from lib import media
from lib.datasets.audio_files import random_segment
from tests import jobs
from tests.media_files import noise, numbered, write_audio, write_video

LIVE = {"live": "1"}  # as a browser records: no index and no length


def repeated(source, path, count, muxer):
    """The same packets again and again, which is quicker than encoding them."""
    with av.open(source) as short, av.open(path, "w", container_options=muxer) as long:
        streams = [long.add_stream_from_template(stream) for stream in short.streams]
        packets = [packet for packet in short.demux() if packet.size]
        seconds = max((packet.pts + packet.duration) * packet.time_base for packet in packets)
        seconds -= min(packet.pts * packet.time_base for packet in packets)
        for index in range(count):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.stream = streams[packet.stream.index]
                copy.time_base = packet.time_base
                copy.pts = copy.dts = packet.pts + round(index * seconds / packet.time_base)
                copy.duration = packet.duration
                copy.is_keyframe = packet.is_keyframe
                long.mux(copy)
    return path


def cost(draw, *paths):
    """The median CPU time for each file, taken in turns so that a busy machine is fair."""
    times = np.zeros((21, len(paths)))
    for seed, column in np.ndindex(times.shape):
        began = time.process_time()
        draw(paths[column], np.random.default_rng(seed))
        times[seed, column] = time.process_time() - began
    return np.median(times, 0)


def random_second(path, rng):
    assert random_segment(str(path), 16000, 1, 16000, rng).shape == (1, 16000)


def exact_second(path, rng):
    start = int(rng.uniform(0, media.audio_info(path).seconds - 2) * 16000)
    assert media.read_audio(path, 16000, 1, start, 16000).shape == (1, 16000)


@pytest.mark.parametrize(
    ("suffix", "codec", "muxer", "minutes"),
    [
        ("mp3", "libmp3lame", {}, 60),
        ("mp3", "libmp3lame", {"write_xing": "0"}, 60),
        ("aac", "aac", {}, 60),
        ("webm", "libopus", LIVE, 20),
    ],
)
def test_a_draw_from_a_long_file_costs_what_one_from_a_short_file_does(
    tmp_path, suffix, codec, muxer, minutes
):
    audio = noise(0, 20) * (np.arange(20 * 16000) % 50000 < 40000)
    variable = {"options": {"abr": "1"}} if suffix == "mp3" else {}
    short = write_audio(tmp_path / f"short.{suffix}", codec, audio, 16000, muxer, **variable)
    long = repeated(short, tmp_path / f"long.{suffix}", 3 * minutes, muxer)
    assert media.audio_info(long).seconds == pytest.approx(60 * minutes, rel=0.01)
    for draw in (random_second, exact_second):
        short_cost, long_cost = cost(draw, short, long)
        assert long_cost < 2.5 * short_cost


def test_a_segment_of_an_hour_of_flac_costs_what_one_of_a_minute_does(tmp_path):
    minute = np.random.default_rng(0).normal(0, 0.1, (1, 60 * 8000))
    for minutes in (1, 60):
        media.write_audio(tmp_path / f"{minutes}.flac", [minute] * minutes, 8000, 1)
    short_cost, long_cost = cost(exact_second, tmp_path / "1.flac", tmp_path / "60.flac")
    assert long_cost < 4 * short_cost


def test_the_first_draw_from_an_ordinary_mp3_does_not_pass_over_it(tmp_path, monkeypatch):
    audio = noise(0, 10, 44100, 2)
    short = write_audio(tmp_path / "short.mp3", "libmp3lame", audio, 44100, bit_rate=192000)
    monkeypatch.setattr("lib.media.timeline._find_parts", None)
    for name, muxer in (("header", {}), ("constant", {"write_xing": "0"})):
        path = repeated(short, tmp_path / f"{name}.mp3", 30, muxer)
        assert media.audio_info(path).seconds == pytest.approx(300, rel=0.01)
        cost(random_second, path)


@pytest.mark.parametrize(("suffix", "codec"), [("webm", "libvpx"), ("ts", "libx264")])
def test_a_draw_from_a_long_video_with_no_index_is_as_cheap(tmp_path, suffix, codec):
    def draw(path, rng):
        start = int(rng.integers(media.count_frames(path, 25) - 16))
        frames = media.read_frames(path, 25, start)
        assert all(next(frames).shape == (48, 64, 3) for _ in range(16))
        assert media.read_soundtrack(path, 16000, 640 * start, 640 * 16).any()

    tracks = [{"codec": "libopus", "audio": noise(0, 10), "rate": 16000}]
    options = {"g": "25", "bf": "0"}
    short = tmp_path / f"short.{suffix}"
    write_video(short, map(numbered, range(250)), codec, tracks=tracks, muxer=LIVE, options=options)
    long = repeated(short, tmp_path / f"long.{suffix}", 120, LIVE)
    short_cost, long_cost = cost(draw, short, long)
    assert long_cost < 2.5 * short_cost


COPY_A_VIDEO = """
import re, sys
from pathlib import Path
from lib import media
source, target = map(Path, sys.argv[1:])
audio = media.stream_soundtrack(source, 48000, 2)
media.write_video(target, media.read_frames(source, 5), 5, audio, 48000)
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.soak
@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
def test_copying_a_video_ten_times_as_long_takes_no_more_memory(tmp_path):
    tracks = [{"codec": "libopus", "audio": noise(0, 60), "rate": 16000}]
    short = tmp_path / "short.webm"
    write_video(short, map(numbered, range(300)), "libvpx", 5, tracks=tracks, muxer=LIVE)
    kilobytes = []
    for source in (short, repeated(short, tmp_path / "long.webm", 10, LIVE)):
        command = sys.executable, "-c", COPY_A_VIDEO, source, tmp_path / "copy.mp4"
        kilobytes.append(int(subprocess.check_output(command, cwd=jobs.ROOT)))
    assert media.audio_info(tmp_path / "copy.mp4").seconds == pytest.approx(600, abs=1)
    assert kilobytes[1] - kilobytes[0] < 20_000  # the samples alone would be 200 MB


@pytest.mark.soak
def test_a_wav_over_4_gib_states_its_true_length(tmp_path):
    path = tmp_path / "a.wav"
    count = 2**11 + 2
    pieces = (np.full((1, 2**20), index % 2 / 2, np.float32) for index in range(count))
    try:
        media.write_audio(path, pieces, 2**15, 1)
        samples = wavfile.read(path, mmap=True)[1]
        assert len(samples) == count * 2**20
        assert samples[-1] == 2**14
        assert media.audio_info(path).seconds == count * 2**5
        assert media.read_audio(path, 2**15, 1, len(samples) - 2, 9).tolist() == [[0.5, 0.5]]
    finally:
        path.unlink(missing_ok=True)
