"""Run configs as rank 0 of 8, on a stand-in for CUDA that computes nothing. It needs no GPU.

    python -m tools.dry_run
    python -m tools.dry_run configs/dit/16x256x256.yaml data.batch_size=16

Each goes through start-up, steps, validation and a save, and gets a JSON line. The exit status is 1
if one fails or misses a limit. See docs/performance.md.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from lib.config import make_parser
from lib.errors import require, run_main
from tools.benchmarks.inputs import ROOT, SCRIPTS, Inputs, full_size_configs
from tools.dry_run import driver, schedule

MEMORY_LIMIT_GB = 72
SMALLER_LIMITS_GB = {"wan_1.3b_lora": 21}  # for a 24 GB GPU
WAITS_ONCE = "model.splatter=torch"  # it has to ask how many tiles the Gaussians cover
SCRIPT_SETTINGS = {"dit": ["sample.steps=2"], "avatar": ["model.splatter=triton"]}  # no fallback
CACHE = ROOT / "runs/dry-run"  # Inductor's; it holds kernels that are not built, so it is apart


def misses(figures: dict[str, Any], name: str, allowed_syncs: int) -> list[str]:
    found = []
    limit = SMALLER_LIMITS_GB.get(name, MEMORY_LIMIT_GB)
    if figures["peak_gb"] >= limit:
        found.append(f"it needs {figures['peak_gb']} GB, and the limit is {limit}")
    if figures["recompiles"]:
        found.append("it compiles again after the first step; TORCH_LOGS=recompiles says why")
    if figures["host_syncs"] > allowed_syncs:
        places = ", ".join(figures["syncs_at"]) or "an event, or a large copy that is not pinned"
        found.append(f"a plain step waits for the GPU, at {places}")
    return found


def measure(command: list[str], environment: dict[str, str], verbose: bool) -> dict[str, Any]:
    """The figures of a backend, a script and its arguments; or their `error`."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        meter = [sys.executable, "-X", "faulthandler", "-m", "tools.dry_run.meter", str(report)]
        done = subprocess.run(
            [*meter, *command, f"data.train_output_dir={folder}/run"],
            cwd=ROOT,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if verbose or done.returncode:
            print(done.stdout, file=sys.stderr)
        if done.returncode:
            return {"error": f"the script ended with status {done.returncode}"}
        return json.loads(report.read_text())


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "words", nargs="*", metavar="CONFIG | key=value", help="by default, all full-size configs"
    )
    parser.add_argument("--script", type=Path, help="an edited copy of the config's script")
    parser.add_argument(
        "--backend",
        choices=("inductor", "eager"),
        default="inductor",
        help="of torch.compile; eager is quick, and overstates memory and launches",
    )
    parser.add_argument("--verbose", action="store_true", help="show what each script prints")
    args = parser.parse_intermixed_args()
    overrides = [word for word in args.words if "=" in word]
    configs = [Path(word) for word in args.words if "=" not in word] or full_size_configs()
    for config in configs:
        require(config.is_file(), f"{config} is not a file")
        require(
            config.resolve().parent.name in SCRIPTS,
            f"{config} must be in a folder named for its script: {', '.join(SCRIPTS)}",
        )

    failed = False
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(Path(folder), files=1, hollow=True)
        environment = driver.build(Path(folder)) | inputs.environment
        environment |= {
            "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
            "OMP_NUM_THREADS": "1",
            "PYTORCH_KERNEL_CACHE_PATH": str(CACHE),
            "TORCHINDUCTOR_CACHE_DIR": str(CACHE),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TRITON_CACHE_DIR": str(CACHE / "triton"),
        }
        CACHE.mkdir(parents=True, exist_ok=True)
        for config in configs:
            model = config.resolve().parent.name
            arguments = inputs.arguments(config.resolve(), overrides)
            arguments += [*schedule.SETTINGS, *SCRIPT_SETTINGS.get(model, []), *overrides]
            if args.script:
                arguments[0] = str(args.script.resolve())
            figures = measure([args.backend, *arguments], environment, args.verbose)
            print(json.dumps({"config": os.path.relpath(config)} | figures), flush=True)
            error = figures.get("error")
            allowed_syncs = int(WAITS_ONCE in overrides)
            for problem in [error] if error else misses(figures, config.stem, allowed_syncs):
                print(f"error: {os.path.relpath(config)}: {problem}", file=sys.stderr)
                failed = True
    sys.exit(int(failed))


if __name__ == "__main__":
    run_main(main)
