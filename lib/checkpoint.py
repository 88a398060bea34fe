"""A run's checkpoints: resuming, saving and pruning."""

import fcntl
import math
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .config import FREE, to_yaml, walk
from .distributed import gather, print0
from .errors import BadFile, UserError, require
from .files import atomic_file
from .schemas.common import Config
from .weights import full_state_dict, is_sharded, load_weights, read_file, shard_like

FORMAT_VERSION = 1


def steps_to_keep(steps: Collection[int], last: int, tier_base: int, interval: int) -> set[int]:
    """The `last` newest and, with a base b, every b^k-th save among those b^k or more saves old."""
    keep = set(sorted(steps)[-last:])
    for step in steps if tier_base else ():
        age = (max(steps) - step) // interval
        spacing = 1
        while spacing * tier_base <= age:
            spacing *= tier_base
        if step % (spacing * interval) == 0:
            keep.add(step)
    return keep


def _experiment(cfg: Config, global_batch: int, train_files: int) -> dict[str, Any]:
    """What must not change within one run folder."""
    keys = {key: value for key, value, notes in walk(cfg) if FREE not in notes}
    for key in keys:
        if key.endswith(("_data_dir", "_fileslist")):
            keys[key] = [os.path.normpath(path) for path in keys[key]]
    batch = "the global batch (data.batch_size x data.gradient_accumulation_steps x ranks)"
    return keys | {batch: global_batch, "the number of training files": train_files}


def _check_replicas(name: str, module: nn.Module) -> None:
    sums = [p.detach().double().sum() for p in module.parameters() if not is_sharded(p)]
    if sums and len({repr(part) for part in gather(torch.stack(sums).tolist())}) > 1:
        raise RuntimeError(f"the ranks hold different parameters in {name!r}; nothing was saved")


def _load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any], path: Path) -> None:
    """The moments are the checkpoint's; betas and decay stay the config's."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if len(parameters) != sum(len(group["params"]) for group in saved["param_groups"]):
        raise BadFile(path, "trained other parameters; for its weights alone use ckpt.init_from")
    moments = {
        index: {name: shard_like(tensor, parameters[index]) for name, tensor in state.items()}
        for index, state in saved["state"].items()
    }
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})


class Checkpoints:
    """`state` names all that is saved; each value has state_dict() and load_state_dict()."""

    def __init__(
        self, cfg: Config, state: Mapping[str, Any], global_batch: int, train_files: int
    ) -> None:
        self.cfg = cfg
        self.state = state
        self.run_folder = Path(cfg.data.train_output_dir)
        self.experiment = _experiment(cfg, global_batch, train_files)
        self.written: list[int] = []  # only these are ever deleted
        self.best_step = 0
        self.best_error = math.inf
        if dist.get_rank() == 0:
            self._lock_folder()
        dist.barrier()

    def _lock_folder(self) -> None:
        (self.run_folder / "checkpoints").mkdir(parents=True, exist_ok=True)
        self.lock = os.open(self.run_folder / ".lock", os.O_CREAT | os.O_WRONLY, 0o666)
        try:
            fcntl.lockf(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # ends with this process
        except (BlockingIOError, PermissionError):
            raise UserError(f"another job is training in {self.run_folder}") from None
        except OSError as error:  # some cluster file systems have no locks
            print0(
                f"{self.run_folder} cannot be locked ({error.strerror}); start no second job in it"
            )
        for leftover in self.run_folder.glob("checkpoints/.partial-*.pt"):
            leftover.unlink()

    def _path(self, step: int) -> Path:
        return self.run_folder / "checkpoints" / f"checkpoint-{step}.pt"

    def _newest_whole(self) -> tuple[Path, dict[str, Any]] | None:
        names = os.listdir(self.run_folder / "checkpoints")
        steps = [int(m[1]) for name in names if (m := re.fullmatch(r"checkpoint-(\d+)\.pt", name))]
        for step in sorted(steps, reverse=True):
            try:
                return self._path(step), read_file(self._path(step))
            except BadFile as error:
                print0(f"Passing over {error}")
        require(not steps, f"no checkpoint in {self.run_folder} can be read; use a new folder")
        return None

    def resume(self) -> int:
        """Loads the newest whole checkpoint here, else ckpt.resume_ckpt_path. Gives its step."""
        step = 0
        if newest := self._newest_whole():
            path, saved = newest
            self._check_same_experiment(saved.get("experiment", {}))
            step = self._load(path, saved)
            self.written = saved.get("written", [])
            self.best_step, self.best_error = saved.get("best", (0, math.inf))
        elif other := self.cfg.ckpt.resume_ckpt_path:
            step = self._load(Path(other), read_file(other))
        if len(set(gather(step))) > 1:
            raise UserError(
                f"the ranks see different checkpoints; {self.run_folder} must be shared"
            )
        if dist.get_rank() == 0:
            with atomic_file(self.run_folder / "config.yaml") as temporary:
                temporary.write_text(to_yaml(self.cfg), encoding="utf-8")
        return step

    def _check_same_experiment(self, saved: dict[str, Any]) -> None:
        changes = [
            f"\n  {key}: {saved[key]} then, {value} now"
            for key, value in self.experiment.items()
            if saved.get(key, value) != value
        ]
        require(
            not changes,
            f"{self.run_folder} holds another experiment:{''.join(changes)}\n"
            "Undo the change, or set a new data.train_output_dir. From there, "
            "ckpt.resume_ckpt_path continues a checkpoint and ckpt.init_from takes its weights.",
        )

    def _load(self, path: Path, saved: dict[str, Any]) -> int:
        if saved.get("format_version", 0) > FORMAT_VERSION:
            raise BadFile(path, "was written by a newer Quintet")
        if not {"state_dict", "global_step"} <= saved.keys():
            raise BadFile(path, "holds no training state; for weights alone use ckpt.init_from")
        for name, part in self.state.items():
            if name not in saved:
                print0(f"{path} holds no {name}, which starts afresh")
            elif isinstance(part, nn.Module):
                load_weights(part, saved[name], str(path))
            elif isinstance(part, torch.optim.Optimizer):
                _load_optimizer(part, saved[name], path)
            elif saved[name]:  # a disabled GradScaler saves nothing
                part.load_state_dict(saved[name])
        step = int(saved["global_step"])
        last = self.cfg.run.max_train_steps
        done = f"; run.max_train_steps is {last}, so there is nothing to do" if step >= last else ""
        print0(f"Resuming from {path} at step {step}{done}")
        return step

    def update_best(self, step: int, error: float) -> None:
        """The main validation metric, turned so that lower is better."""
        if error < self.best_error:
            self.best_step = step
            self.best_error = error

    def save(self, step: int) -> None:
        """A collective."""
        for name, part in self.state.items():
            if isinstance(part, nn.Module):
                _check_replicas(name, part)
        ckpt = self.cfg.ckpt
        steps = {*self.written, step}
        keep = steps_to_keep(steps, ckpt.keep_last, ckpt.keep_tier_base, ckpt.save_ckpt_steps)
        self.written = sorted(keep | (steps & {self.best_step}))
        parts = {name: part.state_dict() for name, part in self.state.items()}
        content = full_state_dict(parts, keep=dist.get_rank() == 0) | {
            "format_version": FORMAT_VERSION,
            "global_step": step,
            "experiment": self.experiment,
            "best": (self.best_step, self.best_error),
            "written": self.written,
        }
        if dist.get_rank() == 0:
            self._write(content, self._path(step))
            for old in steps.difference(self.written):
                self._path(old).unlink(missing_ok=True)
        dist.barrier()

    @staticmethod
    def _write(content: dict[str, Any], path: Path) -> None:
        try:
            with atomic_file(path) as temporary, open(temporary, "wb") as file:
                torch.save(content, file)
        except (OSError, RuntimeError) as error:
            cause = error.__context__ or error  # torch hides a full disk behind its own error
            raise UserError(
                f"cannot save {path} ({cause}); earlier checkpoints are intact"
            ) from None
