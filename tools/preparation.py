"""Turning a folder of videos into a folder of training data, in parallel and resumably.

Each finished video leaves a record, DST/.prepared/<its path>.json, of what was made from what.
A rerun redoes only the videos whose file or settings differ from their record.
"""

import argparse
import json
import math
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from lib.config import make_parser
from lib.errors import BadFile, Unreadable, UserError, require
from lib.files import atomic_file, check_apart, find_files
from lib.media import VIDEO_SUFFIXES
from tools.arguments import clip_size, positive_int

RECORD_VERSION = 1
MAX_FRAMES = 250  # training draws clips evenly, so a long take should be many clips


@dataclass
class Job:
    video: Path
    stem: Path  # each output is this plus ".<number>.<kind>"
    record: Path
    settings: dict[str, Any]  # all that the outputs depend on, besides the video


def preparation_parser(docstring: str | None, size: int) -> argparse.ArgumentParser:
    parser = make_parser(docstring)
    parser.add_argument("src", type=Path, help="a video, or a folder searched recursively")
    parser.add_argument("dst", type=Path, help="where the clips go, in the same subfolders")
    parser.add_argument("--models", type=Path, help="a folder with MediaPipe's model files")
    parser.add_argument("--size", type=clip_size, default=size, help="of a clip, in pixels")
    parser.add_argument("--workers", type=positive_int, default=min(os.cpu_count() or 1, 32))
    return parser


def clip_pieces(frames: int) -> list[np.ndarray]:
    """A track's frame numbers, as clips of nearly equal length."""
    return np.array_split(np.arange(frames), math.ceil(frames / MAX_FRAMES))


def list_jobs(source: Path, target: Path, settings: Callable[[Path], dict[str, Any]]) -> list[Job]:
    check_apart(source, target)
    root = source.parent if source.is_file() else source
    videos = [source] if source.is_file() else map(Path, find_files(source, VIDEO_SUFFIXES))
    jobs = []
    for video in videos:
        name = video.relative_to(root)
        jobs.append(
            Job(video, target / name, target / ".prepared" / f"{name}.json", settings(video))
        )
    return jobs


def _run_job(job: Job, prepare: Callable[[Job], list[Path]]) -> dict[str, Any]:
    if not job.video.exists():
        return {"outputs": [], "skipped": "is a broken link"}
    stat = job.video.stat()
    made_from = {"bytes": stat.st_size, "modified": stat.st_mtime_ns, **job.settings}
    source = os.path.realpath(job.video)
    old: dict[str, Any] = {"outputs": []}
    if job.record.exists():
        old = json.loads(job.record.read_bytes())
        require(old["version"] <= RECORD_VERSION, f"{job.record} was written by a newer Quintet")
        whole = all(job.stem.with_name(name).exists() for name in old["outputs"])
        if old["made_from"] == made_from and whole:
            return old
        if old["source"] != source and os.path.exists(old["source"]):
            clash = f"its name is taken by {old['source']}; prepare it into another subfolder"
            return {"outputs": [], "skipped": clash}

    record = {"version": RECORD_VERSION, "source": source, "made_from": made_from}
    try:
        outputs = [path.name for path in prepare(job)]
        skipped = ""
    except Unreadable as error:
        return {"outputs": [], "skipped": error.reason}  # unrecorded, so a rerun tries again
    except BadFile as error:
        outputs = []
        skipped = error.reason
    for name in set(old["outputs"]) - set(outputs):
        job.stem.with_name(name).unlink(missing_ok=True)
    record |= {"outputs": outputs, "skipped": skipped}
    with atomic_file(job.record) as temporary:
        temporary.write_text(json.dumps(record))
    return record


def run_jobs(jobs: list[Job], prepare: Callable[[Job], list[Path]], workers: int) -> None:
    """`prepare` returns the files it wrote, or raises BadFile to skip the video."""
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        futures = [pool.submit(_run_job, job, prepare) for job in jobs]
        for future in tqdm(as_completed(futures), total=len(jobs), unit="video"):
            future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    records = [future.result() for future in futures]
    pool.shutdown()

    skipped = [(job, r["skipped"]) for job, r in zip(jobs, records, strict=True) if r["skipped"]]
    clips = sum(name.endswith(".mp4") for record in records for name in record["outputs"])
    print(f"{clips} clips from {len(jobs) - len(skipped)} videos; {len(skipped)} videos skipped")
    for job, reason in skipped:
        print(f"  {job.video}: {reason}")
    if not clips:
        raise UserError("no video gave a clip")
