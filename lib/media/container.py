"""Opening files, choosing their streams, and remembering what was measured of them."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import av
from av.container import InputContainer
from av.stream import Disposition

from ..errors import BadFile, Unreadable

FILES_REMEMBERED = 2048
SIDE_TRACK = Disposition.comment | Disposition.visual_impaired

Result = TypeVar("Result")


@contextmanager
def open_input(path: Path | str, probe: bool = True) -> Iterator[InputContainer]:
    """To `probe` is to decode a few frames for what the headers leave out."""
    # No patterns, or FFmpeg would take "100%d.jpg" for a numbered series.
    options = {"pattern_type": "none"}
    options["merge_pmt_versions"] = "1"  # a later part of a broadcast may renumber its streams
    if not probe:
        options["codec_whitelist"] = "none"  # it does not bind the decoders that PyAV opens
    try:
        name = os.path.abspath(path)  # or FFmpeg would take "take:1.mp4" for a protocol
        with av.open(name, container_options=options, metadata_errors="replace") as container:
            yield container
    except av.FFmpegError as error:
        raise Unreadable(path, f"cannot be read ({error.strerror})") from None


def format_name(container: InputContainer) -> str:
    name = container.format.name.partition(",")[0]  # "mov" is MP4 too, and "matroska" WebM
    stream = find_stream(container, "audio") if name == "wav" else None
    return "compressed wav" if stream and not stream.name.startswith("pcm") else name


def find_stream(container: InputContainer, kind: str) -> Any:
    """The "video" or "audio" stream that a player would pick, or None."""
    usable = [
        stream
        for stream in getattr(container.streams, kind)
        if stream.codec_context and not stream.disposition & Disposition.attached_pic
    ]

    def rank(stream: Any) -> tuple[bool, ...]:
        return (
            kind == "video" or stream.rate > 0,  # a broadcast may list a track that it never sends
            Disposition.default in stream.disposition,
            not stream.disposition & SIDE_TRACK,
        )

    return max(usable, key=rank, default=None)


def main_stream(container: InputContainer, kind: str) -> Any:
    stream = find_stream(container, kind)
    if stream is None:
        raise BadFile(container.name, f"has no {kind}")
    stream.codec_context.thread_count = 1  # the callers are parallel already
    return stream


def start_time(stream: Any) -> float:
    return float((stream.start_time or 0) * stream.time_base)


def remembered(measure: Callable[[Path | str], Result]) -> Callable[[Path | str], Result]:
    """Keeps a file's result in this process, until the file changes."""

    @functools.lru_cache(FILES_REMEMBERED)
    def cached(path: Path | str, *version: int) -> Result:
        return measure(path)

    @functools.wraps(measure)
    def checked(path: Path | str) -> Result:
        try:
            status = os.stat(path)
        except OSError as error:
            raise Unreadable(path, f"cannot be read ({error.strerror})") from None
        return cached(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    return checked
