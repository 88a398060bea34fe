"""Measure how far a video's audio is from its lips.

    python -m tools.score_sync runs/syncnet-small/export talk.mp4 more_videos/ > scores.jsonl

Prints a JSON line a video: path, offset_frames (at 25 fps; positive: the audio is late) and
confidence. Videos that cannot be scored are named on stderr, and the exit status is then 1.
"""

import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lib import media
from lib.config import make_parser
from lib.datasets.syncnet import mel_windows, visible_part
from lib.distributed import find_device
from lib.errors import BadFile, UserError, run_main
from lib.faces.alignment import CROP_SIZE, face_clips
from lib.faces.download import LANDMARKER, model_path
from lib.faces.tracking import FPS
from lib.files import find_files
from lib.models.syncnet.inputs import FrameStacker
from lib.models.syncnet.losses import MAX_OFFSET
from lib.models.syncnet.model import build_syncnet
from lib.plotting import chart
from lib.schemas.syncnet import SyncNetConfig
from lib.weights import load_weights, read_export
from tools.arguments import chart_path

WINDOWS_AT_ONCE = 64
MIN_WINDOWS = 8
MAX_PLOTTED = 24
OFFSETS = np.arange(-MAX_OFFSET, MAX_OFFSET + 1)


class Scorer:
    def __init__(self, export: Path, landmarker: Path | None) -> None:
        """Without a landmarker, videos are taken to be cropped faces already."""
        self.cfg, weights = read_export(export, SyncNetConfig)
        self.landmarker = landmarker
        self.device = find_device()
        self.stack_frames = FrameStacker(self.cfg, self.device)
        self.model = build_syncnet(self.cfg, self.stack_frames.shape).to(self.device).eval()
        load_weights(self.model, weights, str(export))

    def _tracks(self, path: Path) -> Iterator[tuple[int, Iterable[np.ndarray]]]:
        """Each face track's first frame number and its crops, made as training's were."""
        fps = self.cfg.data.video_fps
        size = (self.cfg.data.resolution,) * 2
        if not self.landmarker:
            yield 0, media.read_frames(path, fps, size=size)
            return
        frames = media.read_frames(path, fps)
        for clip in face_clips(frames, fps, self.landmarker, max(CROP_SIZE, *size)):
            yield clip.start, (media.resize(crop, size) for crop in clip.crops)

    @torch.no_grad()
    def _embed(self, path: Path, start: int, crops: Iterable[np.ndarray]) -> Iterator[Tensor]:
        """[windows, image or audio, width] for every window, a few at a time."""
        data = self.cfg.data
        crops = iter(crops)
        frames = list(itertools.islice(crops, data.num_frames - 1))
        while fresh := list(itertools.islice(crops, WINDOWS_AT_ONCE)):
            frames += fresh
            pixels = torch.from_numpy(np.stack([visible_part(frame, data) for frame in frames]))
            windows = torch.arange(len(frames), device=self.device).unfold(0, data.num_frames, 1)
            stacked = self.stack_frames(pixels[None].to(self.device), windows[None])
            mels = mel_windows(path, start + np.arange(len(fresh)), data)
            self.heard |= bool(mels.max() > -4)
            yield torch.stack(self.model(stacked, mels.to(self.device)), dim=1).cpu()
            frames = frames[len(fresh) :]
            start = start + len(fresh)

    def curve(self, path: Path) -> np.ndarray:
        """The mean cosine at each of OFFSETS over all tracks; NaN where too few windows overlap."""
        media.read_soundtrack(path, self.cfg.data.audio_sample_rate, 0, 1)  # fails early if mute
        self.heard = False
        sums = np.zeros(len(OFFSETS))
        pairs = np.zeros(len(OFFSETS))
        for start, crops in self._tracks(path):
            if not (parts := list(self._embed(path, start, crops))):
                continue
            visual, audio = torch.cat(parts).unbind(1)
            for n, offset in enumerate(OFFSETS):
                overlap = max(len(visual) - abs(offset), 0)
                seen = visual[max(-offset, 0) :][:overlap]
                heard = audio[max(offset, 0) :][:overlap]
                sums[n] += (seen * heard).sum().item()
                pairs[n] += overlap
        if pairs.max() < MIN_WINDOWS:
            needed = self.cfg.data.num_frames + MIN_WINDOWS - 1
            raise BadFile(path, f"no face stays in view for {needed} frames")
        if not self.heard:
            raise BadFile(path, "is silent while the face is in view")
        return sums / np.where(pairs >= pairs.max() / 2, pairs, np.nan)


def plot_curves(offsets: np.ndarray, curves: dict[Path, np.ndarray], path: Path) -> None:
    with chart(path, 1, 1, (8, 4.5)) as axes:
        axis = axes[0, 0]
        shown = list(curves)[:MAX_PLOTTED]
        lines = [axis.plot(offsets, curves[video])[0] for video in shown]
        axis.set(xlabel="offset in frames (positive: the audio is late)", ylabel="mean cosine")
        axis.legend(lines, map(str, shown), fontsize="x-small")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("export", type=Path, help="the export folder of a train_syncnet.py run")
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
    scorer = Scorer(args.export, None if args.cropped else model_path(LANDMARKER, args.models))
    offsets = OFFSETS * FPS / scorer.cfg.data.video_fps  # prepare_faces shifts by these frames
    curves = {}
    skipped = 0
    for video in videos:
        try:
            curve = curves[video] = scorer.curve(video)
        except BadFile as error:
            print(f"Skipping {video}: {error.reason}", file=sys.stderr)
            skipped += 1
            continue
        offset = round(offsets[np.nanargmax(curve)])
        confidence = round(float(np.nanmax(curve) - np.nanmedian(curve)), 4)
        score = {"path": str(video), "offset_frames": offset, "confidence": confidence}
        print(json.dumps(score), flush=True)
    if args.plot and curves:
        plot_curves(offsets, curves, args.plot)
    if skipped:
        raise UserError(f"{skipped} of {len(videos)} videos could not be scored")


if __name__ == "__main__":
    run_main(main)
