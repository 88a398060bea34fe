"""Reading and writing frames."""

import itertools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from ..errors import BadFile
from ..files import atomic_file
from .audio import encode_audio
from .container import decode_from, duration, open_input, open_output, start_time, video_stream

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


def write_image(path: Path, image: np.ndarray) -> None:
    with atomic_file(path) as temporary:
        Image.fromarray(image).save(temporary)


def resize(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Scales as `read_frames` does."""
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
    return frame.reformat(size[1], size[0], interpolation="AREA", threads=1).to_ndarray()


def write_video(
    path: Path,
    frames: Iterable[np.ndarray],
    fps: float,
    sound: np.ndarray | None = None,
    rate: int = 16000,
    keyframe_interval: int = 16,  # bounds what a seek decodes and throws away
) -> None:
    """H.264 that seeks cheaply (frequent keyframes, no B-frames), with mono `audio` as AAC."""
    frames = iter(frames)
    first = next(frames)
    options = {"crf": "18", "preset": "veryfast", "tune": "fastdecode", "bf": "0", "threads": "1"}
    with open_output(path) as container:
        video = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        assert isinstance(video, av.VideoStream)
        video.height, video.width = (2 * math.ceil(side / 2) for side in first.shape[:2])
        video.pix_fmt = "yuv420p"
        video.gop_size = keyframe_interval
        if sound is not None:
            audio = container.add_stream("aac", rate, layout="mono", bit_rate=64000)
            container.mux(list(encode_audio(audio, [sound[None]], rate)))
        for image in itertools.chain([first], frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
