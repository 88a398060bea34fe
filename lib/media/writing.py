"""Writing audio, images and video, whole or not at all."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import OutputContainer
from PIL import Image

from ..errors import require
from ..files import atomic_file
from .samples import audio_frames, layout_for

MAX_AIFF_BYTES = 2**32 - 2**10  # its header counts in 32 bits, and it has no larger form


class VideoCodec(NamedTuple):
    name: str
    pixel_format: str
    options: dict[str, str]


H264 = VideoCodec(
    "libx264", "yuv420p", {"crf": "18", "preset": "veryfast", "tune": "fastdecode", "bf": "0"}
)
VP9 = VideoCodec("libvpx-vp9", "yuv420p", {"crf": "18", "b": "0", "cpu-used": "5"})
ALPHA_CODECS = {
    ".mov": VideoCodec("prores_ks", "yuva444p10le", {"profile": "4444"}),  # for editors
    ".webm": VP9._replace(pixel_format="yuva420p"),  # for browsers
    ".mkv": VideoCodec("ffv1", "bgra", {}),  # lossless
}
OPUS_RATE = 48000
BT601 = 6  # the matrix that FFmpeg converts RGB by; without the tag, players may assume BT.709


@contextmanager
def _open_output(path: Path) -> Iterator[OutputContainer]:
    options = {"rf64": "auto"}  # a WAV that outgrows 4 GiB gets 64-bit sizes
    try:
        with (
            atomic_file(path) as temporary,
            av.open(os.path.abspath(temporary), "w", container_options=options) as container,
        ):
            yield container
    except (av.FFmpegError, ValueError) as error:  # the second: a suffix that FFmpeg cannot write
        raise OSError(f"{path} cannot be written ({getattr(error, 'strerror', error)})") from None


def _encode_audio(
    stream: av.AudioStream, pieces: Iterable[np.ndarray], rate: int
) -> Iterator[av.Packet]:
    for frame in itertools.chain(audio_frames(pieces, rate), [None]):
        yield from stream.encode(frame)


def write_audio(
    path: Path, pieces: Iterable[np.ndarray], rate: int, channels: int, bit_rate: int = 0
) -> int:
    """In the format that the suffix names. Returns the bytes of coded audio."""
    size = 0
    with _open_output(path) as container:
        codec = av.Codec(container.default_audio_codec, "w")
        fitting = min(codec.audio_rates or [rate], key=lambda other: abs(other - rate))
        stream = container.add_stream(codec.name, fitting, layout=layout_for(channels))
        assert isinstance(stream, av.AudioStream)
        stream.bit_rate = bit_rate
        limit = MAX_AIFF_BYTES if container.format.name == "aiff" else math.inf
        for packet in _encode_audio(stream, pieces, rate):
            size += packet.size
            if size > limit:
                raise ValueError("AIFF holds at most 4 GiB; write .wav or .flac")
            container.mux(packet)
    return size


def write_image(path: Path, image: np.ndarray) -> None:
    with atomic_file(path) as temporary:
        Image.fromarray(image).save(temporary)


def _add_soundtrack(
    container: OutputContainer, audio: np.ndarray | Iterable[np.ndarray] | None, rate: int
) -> Iterator[av.Packet]:
    """Adds the stream now, and encodes only as its packets are taken."""
    if audio is None:
        return iter([])
    pieces = map(np.atleast_2d, [audio] if isinstance(audio, np.ndarray) else audio)
    first = next(pieces, None)
    if first is None:
        return iter([])
    channels = len(first)
    is_webm = container.format.name == "webm"  # which holds neither AAC nor H.264
    stream = container.add_stream(
        "libopus" if is_webm else "aac",
        OPUS_RATE if is_webm else rate,
        layout=layout_for(channels),
        bit_rate=64000 * channels,
    )
    assert isinstance(stream, av.AudioStream)
    return _encode_audio(stream, itertools.chain([first], pieces), rate)


def video_codec(path: Path, transparent: bool) -> VideoCodec:
    suffix = Path(path).suffix.lower()
    if not transparent:
        return VP9 if suffix == ".webm" else H264
    require(
        suffix in ALPHA_CODECS,
        f"{path} cannot be transparent; end it in one of {', '.join(ALPHA_CODECS)}",
    )
    return ALPHA_CODECS[suffix]


def write_video(
    path: Path,
    frames: Iterable[np.ndarray],
    fps: float,
    audio: np.ndarray | Iterable[np.ndarray] | None = None,
    rate: int = 16000,
    keyframe_interval: int = 16,  # bounds what a seek decodes and throws away
) -> None:
    """H.264 that seeks cheaply (frequent keyframes, no B-frames), with AAC; WebM gets VP9 and Opus.

    Frames are RGB, or RGBA that is not premultiplied, for which see ALPHA_CODECS.
    `audio` is an array [samples] or [channels, samples], or an iterable of such pieces, which
    is read in step with the frames.
    """
    frames = iter(frames)
    first = next(frames)
    transparent = first.shape[-1] == 4
    codec = video_codec(path, transparent)
    options = codec.options | {"threads": "1"}
    with _open_output(path) as container:
        video = container.add_stream(codec.name, Fraction(fps).limit_denominator(1001), options)
        assert isinstance(video, av.VideoStream)
        video.height = 2 * math.ceil(first.shape[0] / 2)
        video.width = 2 * math.ceil(first.shape[1] / 2)
        video.pix_fmt = codec.pixel_format
        video.gop_size = keyframe_interval
        if codec.pixel_format.startswith("yuv"):
            video.colorspace = BT601
        audio_packets = _add_soundtrack(container, audio, rate)
        audio_seconds = 0.0
        for index, image in enumerate(itertools.chain([first], frames)):
            while audio_seconds <= index / fps and (packet := next(audio_packets, None)):
                audio_seconds += float((packet.duration or 0) * packet.time_base)
                container.mux(packet)
            frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(image), format="rgba" if transparent else "rgb24"
            )
            frame = frame.reformat(video.width, video.height, codec.pixel_format, threads=1)
            frame.colorspace = video.colorspace  # ProRes takes its tag from each frame
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
        for packet in audio_packets:
            container.mux(packet)
