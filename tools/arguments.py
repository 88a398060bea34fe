"""Checks of the arguments that several tools take."""

import argparse
from collections.abc import Callable
from pathlib import Path

from lib import media
from lib.errors import BadFile, require

MODEL_HELP = "an export, a run folder or a checkpoint"


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def clip_size(text: str) -> int:
    if int(text) % 2 or not 16 <= int(text) <= 4096:
        raise argparse.ArgumentTypeError("must be an even number from 16 to 4096")
    return int(text)


def chart_path(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".jpg", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError("must end in .png, .jpg, .svg or .pdf")
    if Path(text).is_file() and b"atplotlib" not in Path(text).read_bytes():
        raise argparse.ArgumentTypeError(f"{text} exists and is not a chart, so it is left alone")
    return Path(text)


def check_replaceable(path: Path, kind: str, is_of_kind: Callable[[Path], object]) -> None:
    """An output may replace only a file of its own kind: any other is a slip of the hand."""
    try:
        replaceable = not path.exists() or not path.stat().st_size or is_of_kind(path)
    except (BadFile, OSError):
        replaceable = False
    require(replaceable, f"{path} exists and is not {kind}, so it is left alone")


def is_video(path: Path) -> bool:
    try:
        return media.frame_rate(path) > 0
    except BadFile:
        return False


def check_video_output(path: Path) -> None:
    require(path.suffix.lower() in media.VIDEO_SUFFIXES, f"{path} must end like .mp4")
    check_replaceable(path, "a video", is_video)


def check_audio_output(path: Path) -> None:
    require(path.suffix.lower() in media.AUDIO_SUFFIXES, f"{path} must end like .wav")
    check_replaceable(path, "an audio file", lambda p: media.has_audio(p) and not is_video(p))
