"""Time the training scripts, the tools, and the libraries that could do the same work.

    python -m tools.benchmark --size small
    python -m tools.benchmark --size full --json syncnet dit
    python -m tools.benchmark --part tools --video talk.mp4 --models models/

It uses one GPU, or one process on the CPU, and needs no network. See docs/performance.md.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lib.config import make_parser
from lib.errors import require, run_main
from tools.benchmarks.commands import SIZES, Face, commands, time_command
from tools.benchmarks.inputs import ROOT, SCRIPTS, Inputs, full_size_configs
from tools.benchmarks.libraries import compare_with_library
from tools.benchmarks.table import markdown_table
from tools.benchmarks.training import ENDLESS, Job

Row = dict[str, Any]

FILES = {"small": 4, "full": 16}


def time_training(config: Path, inputs: Inputs, seconds: float) -> Iterator[Row]:
    script = config.parent.name
    arguments = [*inputs.timed_arguments(config), *ENDLESS]
    with Job(arguments, inputs.folder / f"timed-{config.stem}", inputs.environment) as job:
        warmup_seconds = job.warm_up()
        figures = job.measure(seconds)
    figures = {"tuned_samples_per_second": figures.pop("samples_per_second")} | figures
    yield {"script": script, "variant": config.stem, **figures, "warmup_seconds": warmup_seconds}


def untrained_export(config: Path, inputs: Inputs) -> Path:
    """A tool's speed does not depend on what its model has learned."""
    folder = inputs.folder / "one-step"
    arguments = [*inputs.arguments(config), "run.max_train_steps=1", "run.compile=false"]
    with Job(arguments, folder, inputs.environment) as job:
        job.finish()
    return folder / "export"


def time_tools(config: Path, inputs: Inputs, face: Face | None) -> Iterator[Row]:
    export = untrained_export(config, inputs)
    for name, size in SIZES.items():
        (inputs.folder / name).mkdir()
        for command in commands(config.parent.name, export, size, inputs.folder / name, face):
            yield time_command(command, inputs.environment)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("scripts", nargs="*", metavar="SCRIPT", help=f"of {', '.join(SCRIPTS)}")
    parser.add_argument("--size", choices=FILES, default="small", help="of the models")
    parser.add_argument("--part", choices=("training", "tools", "libraries"), default="training")
    parser.add_argument("--json", action="store_true", help="a JSON line a row")
    parser.add_argument("--seconds", type=float, default=15, help="to time each training run for")
    parser.add_argument("--video", type=Path, help="of a face, for the tools that track one")
    parser.add_argument("--models", type=Path, help="a folder with MediaPipe's model files")
    args = parser.parse_args()
    for script in args.scripts:
        require(script in SCRIPTS, f"{script} is not one of {', '.join(SCRIPTS)}")
    require(bool(args.video) == bool(args.models), "--video and --models go together")
    face = Face(args.video.resolve(), args.models.resolve()) if args.video else None
    if face:
        require(face.video.is_file(), f"--video: {args.video} is not a file")
    elif args.part == "tools":
        print("Without --video and --models, tools that track a face are left out", file=sys.stderr)

    rows = []
    for script in args.scripts or SCRIPTS:
        configs = [ROOT / f"configs/{script}/small.yaml"]
        if args.size == "full":
            configs = [config for config in full_size_configs() if config.parent.name == script]
        for config in configs[:1] if args.part == "tools" else configs:
            print(f"Timing {config.relative_to(ROOT)}", file=sys.stderr)
            with tempfile.TemporaryDirectory() as folder:
                inputs = Inputs(Path(folder), FILES[args.size])
                if args.part == "training":
                    timed = time_training(config, inputs, args.seconds)
                elif args.part == "tools":
                    timed = time_tools(config, inputs, face)
                else:
                    compared = compare_with_library(config, Path(folder))
                    timed = ({"variant": config.stem} | row for row in compared)
                for row in timed:
                    rows.append(row)
                    if args.json:
                        print(json.dumps(row), flush=True)
    require(rows, f"--part {args.part} has nothing to time for {', '.join(args.scripts)}")
    if not args.json:
        print(markdown_table(rows), end="")


if __name__ == "__main__":
    run_main(main)
