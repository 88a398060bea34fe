"""Make videos from text with a trained diffusion transformer.

    python -m tools.sample_video runs/dit-small/export --prompt "a man waves" --seed 1 --out a.mp4
    python -m tools.sample_video runs/dit-small/export --prompts prompts.txt --out videos/clip.mp4

With a file of prompts, one a line, the videos are numbered: clip-000.mp4, clip-001.mp4 and so on.
"""

from pathlib import Path

import torch

from lib import media
from lib.config import make_parser
from lib.distributed import find_device, set_numerics
from lib.errors import require, run_main
from lib.files import read_text
from lib.models.dit.encoders import Encoders
from lib.models.dit.sampling import sample_latents
from lib.models.dit.stdit import STDiT
from lib.schemas.dit import DiTConfig
from lib.weights import load_weights, read_export
from tools.arguments import positive_int


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("export", type=Path, help="the export folder of a train_dit.py run")
    text = parser.add_mutually_exclusive_group(required=True)
    text.add_argument("--prompt")
    text.add_argument("--prompts", type=Path, help="a text file")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0, help="of the first prompt; each next adds 1")
    parser.add_argument("--guidance", type=float, help="1 is none; unset: the run's")
    parser.add_argument("--steps", type=positive_int, help="unset: the run's")
    parser.add_argument(
        "--scheduler", help="euler or dpm++ for flow; ddim, ddpm or dpm++ for iddpm"
    )
    args = parser.parse_args()

    lines = read_text(args.prompts).splitlines() if args.prompts else [args.prompt]
    prompts = [line.strip() for line in lines if line.strip()]
    require(prompts, f"{args.prompts or '--prompt'} holds no prompt")
    require(args.out.suffix.lower() in media.VIDEO_SUFFIXES, f"{args.out} must end like .mp4")
    cfg, weights = read_export(args.export, DiTConfig)
    for key in ("guidance", "steps", "scheduler"):
        if getattr(args, key) is not None:
            setattr(cfg.sample, key, getattr(args, key))
    cfg.check()

    device = find_device()
    cfg.run.dtype = "auto"
    dtype, _ = set_numerics(cfg.run, device)
    encoders = Encoders(cfg, device, dtype)
    model = STDiT(cfg.model, encoders.sizes).to(device)
    load_weights(model, weights, str(args.export))
    for index, prompt in enumerate(prompts):
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            latents = sample_latents(model, encoders, cfg, prompt, args.seed + index)
        path = args.out.with_stem(f"{args.out.stem}-{index:03d}") if args.prompts else args.out
        media.write_video(path, encoders.decode(latents), cfg.sample.fps)
        print(f"{path}: {prompt}", flush=True)


if __name__ == "__main__":
    run_main(main)
