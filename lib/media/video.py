"""Reading and writing frames."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from ..errors import BadFile
from .container import decode_from, duration, open_input, start_time, video_stream

IMAGE_SUFFIXES = frozenset(".bmp .jpeg .jpg .png .tif .tiff .webp".split())
# A browser's recording states no frame rate, and FFmpeg then reports the rate of its clock.
CLOCK_RATE = 1000


def frame_rate(path: Path | str) -> float:
    with open_input(path) as container:
        stream = video_stream(container)
        rate = float(stream.guessed_rate or stream.average_rate or 25)
        if rate < CLOCK_RATE:
            return rate
        packets = itertools.islice(container.demux(stream), 100)
        times = [packet.pts for packet in packets if packet.pts is not None]
        span = float(np.ptp(times or [0]) * stream.time_base)
        return (len(times) - 1) / span if span else 25


def count_frames(path: Path | str, fps: float) -> int:
    """The video's length in frames at `fps`, from its headers where they state it."""
    with open_input(path) as container:
        return round(duration(container, video_stream(container)) * fps)


def _on_screen(
    frames: Iterator[av.VideoFrame], times: Iterator[float], origin: float, period: float
) -> Iterator[av.VideoFrame]:
    """For each of the rising `times`, the frame that a player shows then.

    Where a camera dropped frames, holding the last one would make lips late on average, so the
    next one comes up to a period early.
    """
    time = next(times)
    shown = None
    shown_at = origin - period
    for frame in frames:
        begins = shown_at + period if frame.pts is None else frame.time
        early = min(max(begins - shown_at - period, 0) / 2, period)
        while shown is not None and time < begins - early:
            yield shown
            time = next(times)
        shown = frame
        shown_at = begins
    while shown is not None and time < shown_at + period:
        yield shown
        time = next(times)


def _orientation(frame: av.VideoFrame) -> tuple[bool, int]:
    """Whether to flip it upside down, and then how many quarter turns make it upright."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    mirrored = False
    if matrix is not None:
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        mirrored = a * d < b * c
    return mirrored, round(frame.rotation / 90) % 4


def read_frames(
    path: Path | str,
    fps: float,
    start: int = 0,
    size: tuple[int, int] | None = None,
    crop: bool = False,
) -> Iterator[np.ndarray]:
    """Frames from number `start` on, at a constant `fps` whatever the file's own timing.

    They are squeezed to `size` (height, width) or, with `crop`, scaled to cover it and cut.
    """
    with open_input(path) as container:
        stream = video_stream(container)
        origin = start_time(stream)
        # Mid-frame times are safe from rounded timestamps, and add no lag on average.
        times = (origin + (index + 0.499) / fps for index in itertools.count(start))
        decoded = decode_from(container, stream, origin + (start and start + 0.499) / fps)
        scaler = VideoReformatter()
        orientation = None
        for frame in _on_screen(decoded, times, origin, 1 / float(stream.guessed_rate or fps)):
            mirrored, turns = orientation = orientation or _orientation(frame)
            height = frame.height
            width = round(frame.width * (stream.sample_aspect_ratio or 1))
            wanted = (height, width) if not size else size[::-1] if turns % 2 else size
            zoom = max(wanted[0] / height, wanted[1] / width)
            height, width = (round(height * zoom), round(width * zoom)) if crop else wanted
            rgb = scaler.reformat(frame, width, height, "rgb24", interpolation="AREA", threads=1)
            top = (height - wanted[0]) // 2
            left = (width - wanted[1]) // 2
            image = rgb.to_ndarray()[top : top + wanted[0], left : left + wanted[1]]
            yield np.rot90(image[::-1] if mirrored else image, turns)


def read_image(path: Path | str, size: tuple[int, int] | None = None) -> np.ndarray:
    """A still, or a video's first frame; with `size`, scaled to cover it and cut."""
    for frame in read_frames(path, 1000, 0, size, crop=True):
        return frame
    raise BadFile(path, "holds no frame")


def resize(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Scales as `read_frames` does."""
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
    return frame.reformat(size[1], size[0], interpolation="AREA", threads=1).to_ndarray()


def is_still(path: Path | str) -> bool:
    """Whether it is one image. An animated GIF, PNG or WebP is a video."""
    if os.path.splitext(path)[1].lower() not in IMAGE_SUFFIXES | {".gif"}:
        return False
    try:
        with Image.open(path, formats=["GIF", "PNG", "WEBP"]) as image:
            return not getattr(image, "is_animated", False)
    except (OSError, Image.DecompressionBombError):
        return True  # another kind of image, or a bad one that reading will name
