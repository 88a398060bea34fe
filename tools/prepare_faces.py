"""Cut videos into aligned 25 fps, 16 kHz face clips for train_syncnet.py.

    python -m tools.prepare_faces videos/ data/faces
    python -m tools.prepare_faces videos/ data/faces --scores scores.jsonl --min-confidence 0.2

Stop it and run it again at will: finished videos are not redone. SRC is never altered.
"""

import argparse
import itertools
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lib import media
from lib.errors import BadFile, UserError, run_main
from lib.faces.alignment import CROP_SIZE, aligned_frames
from lib.faces.download import LANDMARKER, model_path
from lib.faces.tracking import FPS, long_tracks
from lib.files import read_text
from tools.preparation import Job, clip_pieces, list_jobs, preparation_parser, run_jobs

SAMPLE_RATE = 16000
SAMPLES_PER_FRAME = SAMPLE_RATE // FPS
MIN_FRAMES = 32  # room for eight 16-frame windows, two frames apart


def prepare(job: Job, model: Path) -> list[Path]:
    if job.settings["dropped"]:
        raise BadFile(job.video, job.settings["dropped"])
    media.read_soundtrack(job.video, SAMPLE_RATE, 0, 1)  # fails before the slow part if mute
    clips: list[Path] = []
    for track in long_tracks(job.video, FPS, model, MIN_FRAMES):
        crops = aligned_frames(job.video, FPS, track, job.settings["size"])
        for piece in clip_pieces(len(track)):
            frames = list(itertools.islice(crops, len(piece)))
            first = track.start + int(piece[0]) + job.settings["offset_frames"]
            audio = media.read_soundtrack(
                job.video, SAMPLE_RATE, first * SAMPLES_PER_FRAME, len(piece) * SAMPLES_PER_FRAME
            )
            if np.abs(audio).max() > 1e-4:
                clips.append(Path(f"{job.stem}.{len(clips):03d}.mp4"))
                media.write_video(clips[-1], frames, FPS, audio, SAMPLE_RATE)
    if not clips:
        raise BadFile(job.video, "is silent while the face is in view")
    return clips


def read_scores(path: Path) -> dict[str, tuple[int, float]]:
    """score_sync's output, as (offset, confidence) by each video's real path."""
    scores = {}
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            score = int(row["offset_frames"]), float(row["confidence"])
            scores[os.path.realpath(row["path"])] = score
        except (ValueError, KeyError, TypeError):
            raise BadFile(
                path, f"line {line_number} is not a line that score_sync writes"
            ) from None
    return scores


def settings_for(
    video: Path, args: argparse.Namespace, scores: dict[str, tuple[int, float]] | None
) -> dict[str, Any]:
    offset = 0
    dropped = ""
    if scores is not None:
        offset, confidence = scores.get(os.path.realpath(video), (0, None))
        if confidence is None:
            dropped = "has no score"
        elif confidence < args.min_confidence:
            dropped = f"sync confidence {confidence} is below {args.min_confidence}"
    return {"size": args.size, "offset_frames": offset, "dropped": dropped}


def main() -> None:
    parser = preparation_parser(__doc__, CROP_SIZE)
    parser.add_argument("--scores", type=Path, help="score_sync's output: corrects each offset")
    parser.add_argument(
        "--min-confidence", type=float, default=0.2, help="with --scores, drop videos below this"
    )
    args = parser.parse_args()

    scores = read_scores(args.scores) if args.scores else None
    jobs = list_jobs(args.src, args.dst, partial(settings_for, args=args, scores=scores))
    if scores is not None and not any(os.path.realpath(job.video) in scores for job in jobs):
        raise UserError(
            f"{args.scores} names no video of {args.src}; run this where score_sync was run"
        )
    run_jobs(jobs, partial(prepare, model=model_path(LANDMARKER, args.models)), args.workers)


if __name__ == "__main__":
    run_main(main)
