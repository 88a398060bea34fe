"""Turning a folder of videos into a folder of training data, in parallel and resumably.

A rerun redoes only the videos whose content or settings differ from their record.
"""

import argparse
import hashlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lib.config import make_parser
from lib.errors import BadFile, Unreadable, require
from lib.files import check_apart, find_files
from lib.media import VIDEO_SUFFIXES
from tools.arguments import clip_size, positive_int
from tools.prepared_folder import PreparedFolder, Record
from tools.source_videos import Video, match_videos
from tools.workers import Died, parallel_map

MAX_LISTED = 10  # of the videos that are gone, and of one video's reasons

Settings = dict[str, Any]  # all that a video's clips depend on, besides the video


@dataclass
class Clip:
    files: list[Path]  # one of each suffix
    facts: dict[str, Any]  # for the manifest


# Given a video, a folder to write in and settings, it returns the clips and why any were left out.
Prepare = Callable[[Path, Path, Settings], tuple[list[Clip], list[str]]]


@dataclass
class Job:
    video: Video
    settings: Settings
    scratch: Path


def preparation_parser(
    docstring: str | None, size: int, enlargement: int
) -> argparse.ArgumentParser:
    parser = make_parser(docstring)
    parser.add_argument("src", type=Path, help="a video, or a folder searched recursively")
    parser.add_argument("dst", type=Path, help="where the clips go, in the same subfolders")
    parser.add_argument("--models", type=Path, help="a folder with MediaPipe's model files")
    parser.add_argument("--size", type=clip_size, default=size, help="of a clip, in pixels")
    parser.add_argument(
        "--min-face",
        type=positive_int,
        help=f"skip faces narrower than this, in the video's pixels; unset: SIZE / {enlargement}",
    )
    parser.add_argument("--workers", type=positive_int, default=min(os.cpu_count() or 1, 32))
    parser.add_argument(
        "--prune", action="store_true", help="delete all clips in DST whose video is gone"
    )
    return parser


def common_settings(args: argparse.Namespace) -> Settings:
    # An unset --min-face adds no key, so clips from before that flag still count as finished.
    return {"size": args.size} | ({"min_face": args.min_face} if args.min_face else {})


def list_videos(args: argparse.Namespace) -> list[Path]:
    check_apart(args.src, args.dst)
    if args.src.is_file():
        return [args.src]
    return list(map(Path, find_files(args.src, VIDEO_SUFFIXES)))


def _work(job: Job, kind: str, prepare: Prepare) -> tuple[Record, list[Path]] | str:
    """The video's record and files, or why it could not be read."""
    shutil.rmtree(job.scratch, ignore_errors=True)  # a killed run may have left it
    record = job.video.described(Record(kind, job.video.name, settings=job.settings))
    try:
        record.sha256 = job.video.digest()
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    try:
        clips, reasons = prepare(job.video.path, job.scratch, job.settings)
    except Unreadable as error:
        return error.reason  # unrecorded, so a rerun tries again
    except BadFile as error:
        clips = []
        reasons = [error.reason]
    record.reasons = list(dict.fromkeys(reasons))[:MAX_LISTED]
    clips.sort(key=lambda clip: clip.facts["start"])
    for index, clip in enumerate(clips):
        record.outputs += [f".{index:03d}{file.suffix}" for file in clip.files]
        record.clips.append(clip.facts)
    return record, [file for clip in clips for file in clip.files]


def _distinct_videos(paths: list[Path], root: Path, skipped: dict[Path, str]) -> list[Video]:
    videos: dict[str, Video] = {}
    for path in sorted(paths, key=Path.is_symlink):
        try:
            video = Video(path, root)
        except BadFile as error:
            skipped[path] = error.reason
            continue
        if (first := videos.setdefault(video.source, video)) is not video:
            skipped[path] = f"is the same file as {first.path}"
    return list(videos.values())


def _job_for(video: Video, settings: Settings, folder: PreparedFolder) -> Job | None:
    record = folder.records.get(video.stem)
    if record and record.settings == settings and folder.is_whole(video.stem):
        return None
    folder.check_free(video.stem, [".000.mp4"])  # before the slow part
    name = hashlib.sha256(os.fsencode(video.source)).hexdigest()[:16]
    return Job(video, settings, folder.hidden / f".partial-{name}")


def _run_jobs(
    jobs: list[Job], prepare: Prepare, folder: PreparedFolder, workers: int
) -> tuple[dict[Path, str], list[Path]]:
    """Why videos were skipped, and those among them that killed a worker."""
    skipped = {}
    fatal = []
    work = partial(_work, kind=folder.kind, prepare=prepare)
    try:
        with parallel_map(work, jobs, workers) as results:
            for job, result in tqdm(results, total=len(jobs), unit="video", disable=not jobs):
                if isinstance(result, Died):
                    skipped[job.video.path] = result.reason
                    fatal.append(job.video.path)
                elif isinstance(result, str):
                    skipped[job.video.path] = result
                else:
                    try:
                        folder.publish(job.video.stem, *result)
                    except BadFile as error:
                        skipped[job.video.path] = error.reason
                shutil.rmtree(job.scratch, ignore_errors=True)
    except BaseException:
        for job in jobs:
            shutil.rmtree(job.scratch, ignore_errors=True)
        raise
    return skipped, fatal


def _report(videos: list[Video], skipped: dict[Path, str], folder: PreparedFolder) -> int:
    """Prints what was made and what was left out, and returns the number of clips."""
    clips = 0
    used = 0
    lines = []
    for video in videos:
        if video.path in skipped:
            continue
        record = folder.records[video.stem]
        if not record.videos:
            skipped[video.path] = "; ".join(record.reasons)
            continue
        clips += len(record.videos)
        used += 1
        lines += [f"  {video.path}, in part: {reason}" for reason in record.reasons]
    print(f"{clips} clips from {used} videos; {len(skipped)} videos skipped")
    for line in [f"  {path}: {reason}" for path, reason in sorted(skipped.items())] + lines:
        print(line)
    return clips


def _is_gone(source: str) -> bool:
    try:
        os.stat(source)
    except OSError as error:  # any other cause, such as a permission, may pass
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _review_leftovers(folder: PreparedFolder, prune: bool) -> None:
    """Reports the clips that no video stands behind, and with `prune` deletes them."""
    ours = {stem: record for stem, record in folder.records.items() if record.kind == folder.kind}
    gone = {stem: record for stem, record in ours.items() if _is_gone(record.source)}
    sources = [record.source or stem for stem, record in gone.items() if record.videos]
    fate = "were deleted" if prune else "are kept; --prune deletes them"
    if sources:
        clips = sum(len(record.videos) for record in gone.values())
        print(f"{clips} clips from {len(sources)} videos that are gone {fate}")
        for source in sources[:MAX_LISTED]:
            print(f"  {source}")
        if len(sources) > MAX_LISTED:
            print(f"  and {len(sources) - MAX_LISTED} more")
    if archives := list(folder.replaced.glob("*.zip")):
        print(f"The earlier clips of {len(archives)} changed videos, in {folder.replaced}, {fate}")
    if prune:
        for stem in gone:
            folder.delete(stem)
        for archive in archives:
            archive.unlink()


def prepare_folder(
    paths: list[Path],
    args: argparse.Namespace,
    kind: str,
    settings_for: Callable[[Path], Settings],
    prepare: Prepare,
) -> None:
    """`settings_for` raises BadFile to leave a video, and any clips that it has, as they are."""
    skipped: dict[Path, str] = {}
    videos = _distinct_videos(paths, args.src.parent if args.src.is_file() else args.src, skipped)
    folder = PreparedFolder(args.dst, kind)
    try:
        skipped |= match_videos(videos, folder)
        jobs = []
        for video in (video for video in videos if video.path not in skipped):
            try:
                if job := _job_for(video, settings_for(video.path), folder):
                    jobs.append(job)
            except BadFile as error:
                skipped[video.path] = error.reason
        failed, fatal = _run_jobs(jobs, prepare, folder, args.workers)
        skipped |= failed
        for video in videos:
            record = folder.records.get(video.stem)
            if video.path in skipped and record and record.videos:
                skipped[video.path] += "; its earlier clips stay"
        clips = _report(videos, skipped, folder)
        _review_leftovers(folder, args.prune)
    finally:
        folder.write_manifest()
    require(not fatal, f"a worker died on {', '.join(map(str, fatal))}; run this again to retry")
    require(clips, "no video gave a clip")
