"""Measure how far a video's audio is from its lips.

    python -m tools.score_sync runs/syncnet-small/export talk.mp4 more_videos/ > scores.jsonl

Prints a JSON line a video: path, offset_frames (at 25 fps; positive: the audio is late) and
confidence. Videos that cannot be scored are named on stderr, and the exit status is then 1.
"""

import json
import sys
from pathlib import Path

import numpy as np

from lib import media
from lib.config import make_parser
from lib.distributed import find_device
from lib.errors import BadFile, UserError, run_main
from lib.files import find_files
from lib.inference.syncnet import Scorer
from lib.models.saved import read_saved
from lib.plotting import chart
from tools.arguments import MODEL_HELP, chart_path

MAX_PLOTTED = 24


def plot_curves(offsets: np.ndarray, curves: dict[Path, np.ndarray], path: Path) -> None:
    with chart(path, 1, 1, (8, 4.5)) as axes:
        axis = axes[0, 0]
        shown = list(curves)[:MAX_PLOTTED]
        lines = [axis.plot(offsets, curves[video])[0] for video in shown]
        axis.set(xlabel="offset in frames (positive: the audio is late)", ylabel="mean cosine")
        axis.legend(lines, map(str, shown), fontsize="x-small")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("export", type=Path, help=MODEL_HELP)
    parser.add_argument("videos", type=Path, nargs="+", help="videos, or folders of them")
    parser.add_argument("--models", type=Path, help="a folder with face_landmarker.task")
    parser.add_argument("--cropped", action="store_true", help="the videos are aligned faces")
    parser.add_argument(
        "--plot", type=chart_path, help=f"an image of the first {MAX_PLOTTED} curves"
    )
    args = parser.parse_args()

    videos: list[Path] = []
    for given in args.videos:
        videos += map(Path, find_files(given, media.VIDEO_SUFFIXES)) if given.is_dir() else [given]
    scorer = Scorer(read_saved(args.export), find_device(), args.models)
    curves = {}
    skipped = 0
    for video in videos:
        try:
            curve = curves[video] = scorer.curve(video, args.cropped)
        except BadFile as error:
            print(f"Skipping {video}: {error.reason}", file=sys.stderr)
            skipped += 1
            continue
        print(json.dumps({"path": str(video)} | scorer.summarise(curve)), flush=True)
    if args.plot and curves:
        plot_curves(scorer.offsets, curves, args.plot)
    if skipped:
        raise UserError(f"{skipped} of {len(videos)} videos could not be scored")


if __name__ == "__main__":
    run_main(main)
