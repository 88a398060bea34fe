"""Cut videos into matted, tracked head-and-shoulders clips for train_avatar.py.

    python -m tools.prepare_heads videos/ data/heads

Each clip gets a .jpg to check by eye: green is background, and the dots should lie on the face.
Stop it and run it again at will: finished videos are not redone. SRC is never altered.
"""

import itertools
from functools import partial
from pathlib import Path

from lib import media
from lib.errors import run_main
from lib.faces.clips import frame_track, matted_crops, write_clip
from lib.faces.download import LANDMARKER, SEGMENTER, model_path
from lib.faces.tracking import FPS, long_tracks, mesh_triangles
from tools.preparation import Job, clip_pieces, list_jobs, preparation_parser, run_jobs

MIN_FRAMES = 25


def prepare(job: Job, landmarker: Path, segmenter: Path) -> list[Path]:
    clips: list[list[Path]] = []
    for track in long_tracks(job.video, FPS, landmarker, MIN_FRAMES):
        squares, landmarks = frame_track(track, media.read_image(job.video).shape)
        frames = media.read_frames(job.video, FPS, track.start)
        for piece in clip_pieces(len(track)):
            size = job.settings["size"]
            crops = list(matted_crops(frames, squares[piece], landmarks[piece], size, segmenter))
            stem = f"{job.stem}.{len(clips):03d}"
            clips.append(write_clip(stem, crops, landmarks[piece], mesh_triangles()))
    return list(itertools.chain(*clips))


def main() -> None:
    args = preparation_parser(__doc__, 512).parse_args()
    jobs = list_jobs(args.src, args.dst, lambda _: {"kind": "heads", "size": args.size})
    landmarker, segmenter = (model_path(model, args.models) for model in (LANDMARKER, SEGMENTER))
    run_jobs(jobs, partial(prepare, landmarker=landmarker, segmenter=segmenter), args.workers)


if __name__ == "__main__":
    run_main(main)
