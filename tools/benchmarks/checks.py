"""Does each demo learn on a device, resume there, and take the step that the CPU takes?"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lib.config import read_config, walk
from lib.errors import UserError
from lib.models.avatar.rasterizer import MAX_DISAGREEMENT, choose_splatter, disagreement
from tools.benchmarks.inputs import ROOT, SCRIPTS
from tools.benchmarks.training import SharedDevice

STEPS = 120
DEMO_FILES = 16
DEMO_GB = 1  # nearly all CUDA's own
# The loss that shows learning. On a CPU its last tenth is 0.23 to 0.77 of its first.
LEARNING = {
    "syncnet": "train/loss",
    "codec": "train/loss_l2",
    "autoencoder": "train/l1",
    "dit": "train/loss",
    "avatar": "train/mouth",
}
MAX_LOSS_RATIO = 0.8
MAX_SKIPPED_SHARE = 0.25  # fp16 skips some steps while its scaler settles
MAX_GRADIENT_ERROR = 0.03  # another CPU's rounding gives the codec 1e-4, and bf16 gives it 0.08
# These start late in a demo, and must be at work in the steps that are compared.
SOONER = {
    "discriminator.start_step": STEPS - 20,
    "discriminator.warmup_steps": 5,
    "discriminator.ramp_steps": 10,
}


def loss_ratio(rows: list[dict[str, Any]], key: str) -> float:
    """Mean of the last tenth over mean of the first; NaN if the steps did not count."""
    losses = np.array([row[key] for row in rows], float)
    if sum(row["train/skipped_steps"] for row in rows) > MAX_SKIPPED_SHARE * len(rows):
        return np.nan
    tenth = len(losses) // 10
    return float(losses[-tenth:].mean() / losses[:tenth].mean())


def _gradients(before: Path, after: Path) -> Iterator[torch.Tensor]:
    """Each optimizer's gradient in the one step between checkpoints, from Adam's running mean."""
    old, new = (torch.load(path, "cpu", weights_only=True) for path in (before, after))
    for name in sorted(name for name in new if name.endswith("optimizer") and new[name]["state"]):
        beta = new[name]["param_groups"][0]["betas"][0]
        means = [(old[name]["state"][key], state) for key, state in new[name]["state"].items()]
        yield torch.cat([(b["exp_avg"] - beta * a["exp_avg"]).flatten() for a, b in means])


def gradient_error(before: Path, ours: Path, reference: Path) -> float:
    """How far two steps from one checkpoint differ, relative to the second; the worst optimizer."""
    pairs = zip(_gradients(before, ours), _gradients(before, reference), strict=True)
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()


def check_splatter(name: str, device: torch.device) -> dict[str, Any]:
    row = {"script": "avatar", "check": f"{name} splats as PyTorch does"}
    try:
        error = disagreement(choose_splatter(name, device), device)
    except UserError as refusal:  # stderr has the cause
        return row | {"passed": False, "error": str(refusal)}
    shown = error if np.isfinite(error) else None
    return row | {"passed": error < MAX_DISAGREEMENT, "value": shown, "limit": MAX_DISAGREEMENT}


class DemoChecks:
    def __init__(
        self, script: str, folder: Path, device: str, overrides: Sequence[str], shared: SharedDevice
    ) -> None:
        """`folder` holds the script's demo data in data/demo/SCRIPT."""
        self.script = script
        self.folder = folder
        self.device = device
        self.overrides = overrides
        self.shared = shared
        config = ROOT / f"configs/{script}/demo.yaml"
        self.arguments = [str(ROOT / f"train_{script}.py"), f"--config_path={config}"]
        self.arguments += ["run.log_steps=1", "run.deterministic=true", "data.num_workers=0"]
        self.arguments += [f"run.max_train_steps={STEPS}", f"run.validation_steps={STEPS}"]
        self.arguments += [f"ckpt.save_ckpt_steps={STEPS - 1}"]
        for key, value, _ in walk(read_config(SCRIPTS[script], config)):
            first = value[0] if isinstance(value, list) and value else value
            if key in SOONER:
                self.arguments.append(f"{key}={SOONER[key]}")
            elif str(first).startswith("data/demo/"):
                self.arguments.append(f"{key}={folder / first}")

    def _checkpoint(self, run: str, step: int) -> Path:
        return self.folder / f"{self.script}-{run}/checkpoints/checkpoint-{step}.pt"

    def _train(self, run: str, *settings: str) -> list[dict[str, Any]]:
        # TF32 would hide a small fault, and threads would crowd the runs beside this one.
        environment = {"NVIDIA_TF32_OVERRIDE": "0", "OMP_NUM_THREADS": "1"}
        arguments = [*self.arguments, f"run.device={self.device}", *settings, *self.overrides]
        folder = self.folder / f"{self.script}-{run}"
        with self.shared.job(arguments, folder, environment, DEMO_GB) as job:
            job.finish()
            return job.rows()

    def _last_step(self, run: str, *settings: str) -> Path:
        self._train(run, f"ckpt.resume_ckpt_path={self._checkpoint('bf16', STEPS - 1)}", *settings)
        return self._checkpoint(run, STEPS)

    def _row(self, check: str, limit: float, measure: Callable[[], float]) -> dict[str, Any]:
        row = {"script": self.script, "check": check}
        try:
            value = measure()
        except UserError as error:
            return row | {"passed": False, "error": str(error)}
        shown = value if np.isfinite(value) else None
        return row | {"passed": value < limit, "value": shown, "limit": limit}

    def run(self, pool: ThreadPoolExecutor) -> list[dict[str, Any]]:
        def learns(dtype: str) -> dict[str, Any]:
            def measure() -> float:
                return loss_ratio(self._train(dtype, f"run.dtype={dtype}"), LEARNING[self.script])

            return self._row(f"learns in {dtype}", MAX_LOSS_RATIO, measure)

        def agrees(check: str, reference: Callable[[], Path], run: str, *settings: str) -> dict:
            def measure() -> float:
                ours = self._last_step(run, *settings)
                return gradient_error(self._checkpoint("bf16", STEPS - 1), ours, reference())

            return self._row(check, MAX_GRADIENT_ERROR, measure)

        bf16 = pool.submit(learns, "bf16")
        fp16 = pool.submit(learns, "fp16")
        bf16.result()  # the others go on from its last checkpoint but one
        cpu = pool.submit(self._last_step, "cpu", "run.device=cpu", "run.dtype=fp32")
        unbroken = self._checkpoint("bf16", STEPS)
        compiled = "compiled", "run.dtype=fp32", "run.compile=true"
        compared = [
            pool.submit(agrees, "compiled step equals the CPU's", cpu.result, *compiled),
            pool.submit(agrees, "step equals the CPU's", cpu.result, "eager", "run.dtype=fp32"),
            pool.submit(agrees, "resumes", lambda: unbroken, "resumed", "run.dtype=bf16"),
        ]
        return [future.result() for future in (bf16, fp16, *compared)]
