"""Opening files, choosing streams and seeking."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer

from ..errors import BadFile, Unreadable

MAX_PIXELS = 250_000_000
MAX_BAD_PACKETS = 25  # in a row


@contextmanager
def open_input(path: Path | str) -> Iterator[InputContainer]:
    try:
        # An absolute path, or FFmpeg would take "take:1.mp4" for a protocol.
        # And no patterns, or it would take "100%d.jpg" for a numbered series.
        # Without fastseek, a seek in an MP3 reads all that comes before.
        name = os.path.abspath(path)
        options = {"pattern_type": "none", "fflags": "+fastseek"}
        with av.open(name, container_options=options, metadata_errors="replace") as container:
            yield container
    except av.FFmpegError as error:
        raise Unreadable(path, f"cannot be read ({error.strerror})") from None


def video_stream(container: InputContainer) -> av.VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic and stream.codec_context:
            if stream.width * stream.height > MAX_PIXELS:
                raise BadFile(
                    container.name, f"has frames above the limit of {MAX_PIXELS:,} pixels"
                )
            stream.codec_context.thread_count = 1  # the callers are parallel already
            return stream
    raise BadFile(container.name, "has no video")


def audio_stream(container: InputContainer) -> av.AudioStream:
    if not container.streams.audio or not container.streams.audio[0].codec_context:
        raise BadFile(container.name, "has no audio")
    return container.streams.audio[0]


def start_time(stream: Any) -> float:
    return float((stream.start_time or 0) * stream.time_base)


def duration(container: InputContainer, stream: Any) -> float:
    if stream.duration:
        return float(stream.duration * stream.time_base)
    # Matroska states no length per stream, and a live recording none at all.
    if container.duration:
        container.seek(container.duration)
    packets = (p for p in container.demux(stream) if p.pts is not None)
    end = max((p.pts + (p.duration or 0) for p in packets), default=0)
    return float(end * stream.time_base) - start_time(stream)


def _decode(container: InputContainer, stream: Any) -> Iterator[Any]:
    """As players do, it passes over a few bad packets, such as a tag inside an MP3."""
    bad_in_a_row = 0
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
            bad_in_a_row = 0
        except av.InvalidDataError:
            frames = []
            bad_in_a_row = bad_in_a_row + 1
            if bad_in_a_row > MAX_BAD_PACKETS:
                raise
        for frame in frames:
            if container.format.name == "avi" and stream.type == "video":
                # AVI stores only decoding times, and FFmpeg's guesses for B-frames are wrong.
                delay = stream.codec_context.reorder_depth
                frame.pts = None if frame.dts is None else frame.dts - delay
            yield frame


def decode_from(container: InputContainer, stream: Any, time: float) -> Iterator[Any]:
    """Decoded frames, beginning at or before `time` on the container's clock."""
    if time <= start_time(stream):
        return _decode(container, stream)
    # Formats without an index, such as MPEG-TS, can land late; then try further back.
    for back in (0, 1, 4, 16, 64):
        target = max(time - back, start_time(stream))
        container.seek(int(target / stream.time_base), stream=stream)
        frames = _decode(container, stream)
        first = next(frames, None)
        if first is None or first.pts is None:
            continue
        if first.time <= time or target == start_time(stream):
            return itertools.chain([first], frames)
    raise BadFile(container.name, f"holds nothing at {time:.1f} s; it may be cut short")
