"""All decoding and encoding of sound and video, through PyAV.

Pictures are uint8 RGB arrays [height, width, 3], upright and with square pixels. Sound is
float32 [channels, samples]. A video's clock starts at its first frame, for picture and sound.
Anything wrong with a file raises BadFile.
"""

import itertools
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.video.reformatter import VideoReformatter

from lib.errors import BadFile
from lib.files import atomic_file

VIDEO_SUFFIXES = frozenset(
    ".3gp .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv .ts .webm .wmv".split()
)

KEYFRAME_INTERVAL = 16  # bounds what a seek decodes and throws away
SEEK_MARGIN = 0.2  # seconds decoded before a wanted sound, for the codec and resampler to settle
CLOCK_TOLERANCE = 0.02  # seconds; less is rounding in the container, more is a real gap


@contextmanager
def _open(path: Path | str) -> Iterator[InputContainer]:
    try:
        # An absolute path, or FFmpeg would take "take:1.mp4" for a protocol.
        with av.open(os.path.abspath(path), metadata_errors="replace") as container:
            yield container
    except av.FFmpegError as error:
        raise BadFile(path, f"cannot be read ({error.strerror})") from None


def _video_stream(container: InputContainer) -> av.VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic and stream.codec_context:
            stream.codec_context.thread_count = 1  # the callers are parallel already
            return stream
    raise BadFile(container.name, "has no picture")


def _audio_stream(container: InputContainer) -> av.AudioStream:
    if not container.streams.audio or not container.streams.audio[0].codec_context:
        raise BadFile(container.name, "has no sound")
    return container.streams.audio[0]


def _start_time(stream: Any) -> float:
    return float((stream.start_time or 0) * stream.time_base)


def _duration(container: InputContainer, stream: Any) -> float:
    if stream.duration:
        return float(stream.duration * stream.time_base)
    # Matroska states no length per stream, and a live recording none at all.
    if container.duration:
        container.seek(container.duration)
    packets = (p for p in container.demux(stream) if p.pts is not None)
    end = max((p.pts + (p.duration or 0) for p in packets), default=0)
    return float(end * stream.time_base) - _start_time(stream)


def count_frames(path: Path | str, fps: float) -> int:
    """The video's length in frames at `fps`, from its headers where they state it."""
    with _open(path) as container:
        return round(_duration(container, _video_stream(container)) * fps)


def _decode_from(container: InputContainer, stream: Any, time: float) -> Iterator[Any]:
    """Decoded frames, beginning at or before `time` on the container's clock."""
    if time <= _start_time(stream):
        return container.decode(stream)
    # Formats without an index, such as MPEG-TS, can land late; then try further back.
    for back in (0, 1, 4, 16, 64):
        container.seek(int((time - back) / stream.time_base), stream=stream)
        frames = container.decode(stream)
        first = next(frames, None)
        if first is not None and (first.time <= time or time - back <= _start_time(stream)):
            return itertools.chain([first], frames)
    raise BadFile(container.name, f"holds nothing at {time:.1f} s; it may be cut short")


def _on_screen(
    frames: Iterator[av.VideoFrame], times: Iterator[float], origin: float, period: float
) -> Iterator[av.VideoFrame]:
    """For each of the rising `times`, the frame that a player shows then."""
    time, shown, shown_at = next(times), None, origin - period
    for frame in frames:
        begins = shown_at + period if frame.pts is None else frame.time
        while shown is not None and time < begins:
            yield shown
            time = next(times)
        shown, shown_at = frame, begins
    while shown is not None and time < shown_at + period:
        yield shown
        time = next(times)


def read_frames(
    path: Path | str, fps: float, start: int = 0, size: tuple[int, int] | None = None
) -> Iterator[np.ndarray]:
    """Frames from number `start` on, at a constant `fps` whatever the file's own timing.

    `size` is (height, width).
    """
    with _open(path) as container:
        stream = _video_stream(container)
        origin = _start_time(stream)
        # Mid-frame times are safe from rounded timestamps, and add no lag on average.
        times = (origin + (number + 0.499) / fps for number in itertools.count(start))
        decoded = _decode_from(container, stream, origin + (start and start + 0.499) / fps)
        scaler = VideoReformatter()
        for frame in _on_screen(decoded, times, origin, 1 / float(stream.guessed_rate or fps)):
            turns = round(frame.rotation / 90) % 4
            if size:
                height, width = size[::-1] if turns % 2 else size
            else:
                height, width = frame.height, round(frame.width * (stream.sample_aspect_ratio or 1))
            rgb = scaler.reformat(frame, width, height, "rgb24", interpolation="AREA", threads=1)
            yield np.rot90(rgb.to_ndarray(), turns)


def resize(picture: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Scales as `read_frames` does."""
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
    return frame.reformat(size[1], size[0], interpolation="AREA", threads=1).to_ndarray()


def _resample(
    frames: Iterator[av.AudioFrame], rate: int, channels: int
) -> Iterator[tuple[float | None, np.ndarray]]:
    """Pieces of sound with their start times. Broadcasts change layout in mid-stream."""
    for (count, *_), run in itertools.groupby(
        frames, lambda frame: (frame.layout.nb_channels, frame.sample_rate, frame.format.name)
    ):
        # FFmpeg mixes surround well, but its stereo to mono is 3 dB louder than either side.
        layout = f"{channels}c" if channels != count > 2 else None
        resampler = av.AudioResampler("fltp", layout, rate, threads=1)
        for frame in itertools.chain(run, [None]):
            for piece in resampler.resample(frame):
                sound = piece.to_ndarray()
                if len(sound) != channels:
                    sound = sound.mean(0, keepdims=True).repeat(channels, 0)
                yield piece.time, sound


def read_soundtrack(path: Path | str, rate: int, start: int, length: int) -> np.ndarray:
    """Mono samples [length] from `start` on the picture's clock; silence where there are none."""
    wave = np.zeros(length, np.float32)
    with _open(path) as container:
        stream = _audio_stream(container)
        begin = _start_time(_video_stream(container)) + start / rate
        if stream.duration and begin >= _start_time(stream) + _duration(container, stream):
            return wave
        at = None
        for time, piece in _resample(_decode_from(container, stream, begin - SEEK_MARGIN), rate, 1):
            stamped = at or 0 if time is None else round((time - begin) * rate)
            if at is None or abs(stamped - at) > CLOCK_TOLERANCE * rate:
                at = stamped
            if at >= length:
                break
            kept = piece[0, max(-at, 0) : length - at]
            wave[max(at, 0) :][: len(kept)] = kept
            at += piece.shape[1]
    return wave


@contextmanager
def _create(path: Path) -> Iterator[OutputContainer]:
    try:
        with atomic_file(path) as temporary, av.open(os.path.abspath(temporary), "w") as container:
            yield container
    except av.FFmpegError as error:
        raise OSError(f"{path} cannot be written ({error.strerror})") from None


def _encode_sound(stream: av.AudioStream, pieces: Iterable[np.ndarray]) -> Iterator[av.Packet]:
    written = 0
    for piece in pieces:
        samples = np.ascontiguousarray(piece, np.float32)
        frame = av.AudioFrame.from_ndarray(samples, "fltp", stream.layout.name)
        frame.sample_rate, frame.time_base, frame.pts = (
            stream.rate,
            Fraction(1, stream.rate),
            written,
        )
        written += frame.samples
        yield from stream.encode(frame)
    yield from stream.encode(None)


def write_video(
    path: Path,
    frames: Iterable[np.ndarray],
    fps: float,
    sound: np.ndarray | None = None,
    rate: int = 16000,
) -> None:
    """H.264 that seeks cheaply (frequent keyframes, no B-frames), with mono `sound` as AAC."""
    frames = iter(frames)
    first = next(frames)
    options = {"crf": "18", "preset": "veryfast", "tune": "fastdecode", "bf": "0", "threads": "1"}
    with _create(path) as container:
        video = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        assert isinstance(video, av.VideoStream)
        video.height, video.width = (2 * math.ceil(side / 2) for side in first.shape[:2])
        video.pix_fmt, video.gop_size = "yuv420p", KEYFRAME_INTERVAL
        if sound is not None:
            audio = container.add_stream("aac", rate, layout="mono", bit_rate=64000)
            container.mux(list(_encode_sound(audio, [sound[None]])))
        for picture in itertools.chain([first], frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
