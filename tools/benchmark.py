"""Time the real scripts, data loading included, with the originals' settings and then with ours.

    python -m tools.benchmark --size small
    python -m tools.benchmark --size full --json syncnet dit

It uses one GPU, or one process on all the CPU's cores, and needs no network.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lib.config import make_parser, read_config
from lib.datasets.syncnet import TrainWindows
from lib.distributed import find_device
from lib.errors import require, run_main
from lib.metrics import read_metrics
from lib.schemas.syncnet import SyncNetConfig
from tools.benchmarks.workloads import EAGER, Workload, workloads, write_media

ROOT = Path(__file__).parent.parent
SCRIPTS = ("syncnet", "codec", "autoencoder", "dit", "avatar")
NEVER = 10**9
# Each column's heading, key and format.
COLUMNS = (
    ("script", "script", "{}"),
    ("variant", "variant", "{}"),
    ("baseline samples/s", "baseline_samples_per_second", "{:.1f}"),
    ("tuned samples/s", "tuned_samples_per_second", "{:.1f}"),
    ("speedup", "speedup", "{:.2f}"),
    ("peak GB", "peak_memory_gb", "{:.1f}"),
    ("data wait", "data_wait", "{:.0%}"),
    ("of matrix rate", "matrix_rate_share", "{:.0%}"),
    ("warm-up s", "warmup_seconds", "{:.0f}"),
)


def matrix_rate(device: torch.device) -> float:
    """FLOP/s of a large product: bf16 on a GPU, fp32 on a CPU."""
    side, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (2048, torch.float32)
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    times = []
    for _ in range(8):
        began = time.perf_counter()
        [matrix @ matrix for _ in range(4)][-1][0, 0].item()  # .item() waits for the GPU
        times.append(time.perf_counter() - began)
    return 4 * 2 * side**3 / min(times)


def loader_rate(clips: Path) -> float:
    """Full-size SyncNet windows per CPU-second, as a loader worker makes them."""
    cfg = read_config(SyncNetConfig, ROOT / "configs/syncnet/pixel_16.yaml").data
    cfg.train_data_dir = [str(clips)]
    dataset = TrainWindows(cfg, False, 1)
    threads = torch.get_num_threads()
    items = 64
    torch.set_num_threads(1)
    began = time.process_time()
    for index in range(items):
        dataset[index, index]
    seconds = time.process_time() - began
    torch.set_num_threads(threads)
    return items * cfg.windows_per_clip / seconds


def time_run(arguments: list[str], run: Path, seconds: float) -> dict[str, float]:
    """Leaves out start-up and the first logged window, which holds any compiling."""
    began = time.perf_counter()
    log = run.with_suffix(".log")
    endless = [
        f"{key}={NEVER}"
        for key in ("run.max_train_steps", "run.validation_steps", "ckpt.save_ckpt_steps")
    ]
    command = [sys.executable, *arguments, *endless, f"data.train_output_dir={run}"]
    with open(log, "w") as output:
        job = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output, process_group=0)
    try:
        warm = None
        while True:
            time.sleep(0.5)
            require(job.poll() is None, f"{arguments[0]} stopped:\n{log.read_text()[-2000:]}")
            rows = read_metrics(run / "metrics.jsonl")
            now = time.perf_counter()
            warm = warm or (now if rows else None)
            if warm and len(rows) > 1 and now > warm + seconds:
                break
    finally:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGKILL)  # a kinder signal would have it save a checkpoint
        job.wait()
    durations = [1 / row["speed/samples_per_second"] for row in rows[1:]]
    return {
        "samples_per_second": float(1 / np.mean(durations)),
        "peak_memory_gb": rows[-1]["speed/peak_memory_gb"],
        "data_wait": float(
            np.average([row["speed/data_wait"] for row in rows[1:]], weights=durations)
        ),
        "warmup_seconds": warm - began,
    }


def flop_per_sample(arguments: list[str], run: Path) -> float:
    """Of the tuned settings, without the work that gradient checkpointing repeats."""
    batch = 32 if arguments[0] == "train_syncnet.py" else 1
    settings = [
        f"data.train_output_dir={run}",
        f"data.batch_size={batch}",
        "data.num_workers=0",
        "run.compile=false",
    ]
    if arguments[0] in ("train_dit.py", "train_avatar.py"):
        settings.append("model.gradient_checkpointing=false")
    command = [sys.executable, "-m", "tools.benchmarks.count_flops", *arguments, *settings]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    require(done.returncode == 0, f"{arguments[0]} stopped:\n{done.stderr[-2000:]}")
    return int(done.stdout.split()[-1]) / batch


def compare(
    load: Workload, data: Path, settings: list[str], seconds: float, peak: float
) -> dict[str, Any]:
    tuned = [f"train_{load.script}.py", f"--config_path=configs/{load.script}/{load.config}.yaml"]
    tuned += [*settings, *load.both.split(), f"run.log_steps={load.log_steps}"]
    dtype = load.baseline_gpu_dtype if torch.cuda.is_available() else "fp32"
    baseline = [
        *tuned,
        *(word.format(data=data) for word in f"{EAGER} {load.baseline}".split()),
        f"run.dtype={dtype}",
    ]
    with tempfile.TemporaryDirectory() as runs:
        before = time_run(baseline, Path(runs, "baseline"), seconds)
        after = time_run(tuned, Path(runs, "tuned"), seconds)
        flop = flop_per_sample(tuned, Path(runs, "count"))
    rate = after.pop("samples_per_second")
    return {
        "script": load.script,
        "variant": load.variant,
        "tuned_samples_per_second": rate,
        "speedup": rate / before["samples_per_second"],
        "gflop_per_sample": flop / 1e9,
        "matrix_rate_share": rate * flop / peak,
        **after,
        **{f"baseline_{key}": value for key, value in before.items()},
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("scripts", nargs="*", metavar="SCRIPT", help=f"of {', '.join(SCRIPTS)}")
    parser.add_argument("--size", choices=("small", "full"), default="small")
    parser.add_argument("--json", action="store_true", help="a JSON line a row, with more figures")
    parser.add_argument("--seconds", type=float, default=15, help="to time each run for")
    args = parser.parse_args()
    for script in args.scripts:
        require(script in SCRIPTS, f"{script} is not one of {', '.join(SCRIPTS)}")

    device = find_device()
    peak = matrix_rate(device)
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"{os.cpu_count()} CPU cores"
    print(f"{name}: {peak / 1e12:.3g} TFLOP/s on a large matrix product", file=sys.stderr)
    if not args.json:
        print(f"| {' | '.join(heading for heading, _, _ in COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for script in args.scripts or SCRIPTS:
        with tempfile.TemporaryDirectory() as folder:
            settings = write_media(script, args.size, Path(folder))
            extra = {}
            if script == "syncnet":
                extra["loader_windows_per_cpu_second"] = rate = loader_rate(Path(folder, "train"))
                print(
                    f"SyncNet's loader: {rate:.0f} full-size windows per CPU-second",
                    file=sys.stderr,
                )
            for load in (load for load in workloads(args.size) if load.script == script):
                row = compare(load, Path(folder), settings, args.seconds, peak) | extra
                cells = " | ".join(style.format(row[key]) for _, key, style in COLUMNS)
                print(json.dumps(row) if args.json else f"| {cells} |", flush=True)


if __name__ == "__main__":
    run_main(main)
