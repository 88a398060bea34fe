"""Reading, resampling and writing audio."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from ..errors import BadFile
from .container import (
    audio_stream,
    decode_from,
    duration,
    open_input,
    start_time,
    video_stream,
)

SEEK_MARGIN = 0.2  # seconds decoded before a wanted audio, for the codec and resampler to settle
CLOCK_TOLERANCE = 0.02  # seconds; less is rounding in the container, more is a real gap


def _resample(
    frames: Iterator[av.AudioFrame], rate: int, channels: int
) -> Iterator[tuple[float | None, np.ndarray]]:
    """Pieces of audio with their start times. Broadcasts change layout in mid-stream."""
    for (count, *_), run in itertools.groupby(
        frames, lambda frame: (frame.layout.nb_channels, frame.sample_rate, frame.format.name)
    ):
        # FFmpeg mixes surround well, but its stereo to mono is 3 dB louder than either side.
        layout = f"{channels}c" if channels != count > 2 else None
        resampler = av.AudioResampler("flt", layout, rate, threads=1)
        for frame in itertools.chain(run, [None]):
            for piece in resampler.resample(frame):
                audio = piece.to_ndarray().reshape(piece.samples, -1).T
                if len(audio) != channels:
                    audio = audio.mean(0, keepdims=True).repeat(channels, 0)
                yield piece.time, audio


def read_soundtrack(path: Path | str, rate: int, start: int, length: int) -> np.ndarray:
    """Mono samples [length] from `start` on the video's clock; silence where there are none."""
    wave = np.zeros(length, np.float32)
    with open_input(path) as container:
        stream = audio_stream(container)
        begin = start_time(video_stream(container)) + start / rate
        if stream.duration and begin >= start_time(stream) + duration(container, stream):
            return wave
        at = None
        for time, piece in _resample(decode_from(container, stream, begin - SEEK_MARGIN), rate, 1):
            stamped = at or 0 if time is None else round((time - begin) * rate)
            if at is None or abs(stamped - at) > CLOCK_TOLERANCE * rate:
                at = stamped
            if at >= length:
                break
            kept = piece[0, max(-at, 0) : length - at]
            wave[max(at, 0) :][: len(kept)] = kept
            at += piece.shape[1]
    return wave


class AudioInfo(NamedTuple):
    seconds: float  # as the headers state it
    rate: int
    channels: int


def has_audio(path: Path | str) -> bool:
    with open_input(path) as container:
        return bool(container.streams.audio)


def audio_info(path: Path | str) -> AudioInfo:
    with open_input(path) as container:
        stream = audio_stream(container)
        if not stream.rate:
            raise BadFile(path, "has no audio")
        return AudioInfo(duration(container, stream), stream.rate, stream.channels)


def stream_audio(
    path: Path | str, rate: int, channels: int, start: int = 0
) -> Iterator[np.ndarray]:
    """The file's audio in pieces, from sample `start` to its end."""
    with open_input(path) as container:
        stream = audio_stream(container)
        begin = start_time(stream) + start / rate
        skip = None if start > SEEK_MARGIN * rate else start
        empty = True
        frames = decode_from(container, stream, begin - SEEK_MARGIN)
        for time, piece in _resample(frames, rate, channels):
            if skip is None:
                skip = max(round((begin - (time or 0)) * rate), 0)
            if not np.isfinite(piece).all():
                raise BadFile(path, "holds samples that are not numbers")
            if skip < piece.shape[1]:
                empty = False
                yield piece[:, skip:]
            skip = max(skip - piece.shape[1], 0)
        if empty:
            raise BadFile(path, f"holds no audio at {start / rate:.1f} s; it may be cut short")


def read_audio(path: Path | str, rate: int, channels: int, start: int, length: int) -> np.ndarray:
    """[channels, length], or shorter where the file ends first."""
    pieces = []
    missing = length
    for piece in stream_audio(path, rate, channels, start):
        pieces.append(piece[:, :missing])
        missing -= pieces[-1].shape[1]
        if not missing:
            break
    return np.concatenate(pieces, 1)


def audio_frames(pieces: Iterable[np.ndarray], rate: int) -> Iterator[av.AudioFrame]:
    at = 0
    for piece in pieces:
        interleaved = np.ascontiguousarray(piece.T, np.float32).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(interleaved, "flt", f"{len(piece)}c")
        frame.sample_rate = rate
        frame.time_base = Fraction(1, rate)
        frame.pts = at
        at += frame.samples
        yield frame


def resample(
    pieces: Iterable[np.ndarray], channels: int, rate: int, new_rate: int
) -> Iterator[np.ndarray]:
    return (piece for _, piece in _resample(audio_frames(pieces, rate), new_rate, channels))


def stream_soundtrack(
    path: Path | str, rate: int, channels: int = 1, start: int = 0, length: int | None = None
) -> Iterator[np.ndarray]:
    """A video's audio in pieces [channels, samples], from sample `start` on the video's clock.

    Gaps are silence. It gives `length` samples, or without that, ends where the audio does.
    """
    done = 0
    limit = sys.maxsize if length is None else length
    with open_input(path) as container:
        begin = start_time(video_stream(container)) + start / rate
        frames = decode_from(container, audio_stream(container), begin - SEEK_MARGIN)
        at = None
        for time, piece in _resample(frames, rate, channels):
            stamped = at or 0 if time is None else round((time - begin) * rate)
            if at is None or abs(stamped - at) > CLOCK_TOLERANCE * rate:
                at = stamped
            if at >= limit:
                break
            yield from _silence(channels, at - done)
            done = max(done, at)
            kept = piece[:, done - at : limit - at]
            if kept.size:
                yield kept
            done += kept.shape[1]
            at += piece.shape[1]
    yield from _silence(channels, (length or 0) - done)


def _silence(channels: int, length: int) -> Iterator[np.ndarray]:
    for at in range(0, length, 2**14):
        yield np.zeros((channels, min(length - at, 2**14)), np.float32)
