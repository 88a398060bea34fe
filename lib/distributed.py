"""Devices, collectives, seeds, and stopping all ranks together."""

import hashlib
import inspect
import os
import secrets
import shutil
import signal
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from .errors import UserError, require
from .schemas.common import RunConfig

T = TypeVar("T")
Module = TypeVar("Module", bound=nn.Module)


def find_device(name: str = "auto") -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    count = torch.cuda.device_count()
    require(
        index < count,
        f"local rank {index} needs a GPU, and there are {count}; "
        "lower --nproc_per_node, or set run.device=cpu",
    )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def backend_for(device: torch.device) -> str:
    # Gloo beside NCCL lets ranks agree on small things without waiting for the GPU.
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def rendezvous() -> dict[str, Any]:
    """init_process_group's arguments: torchrun's group, or a group of one that needs no port."""
    if "RANK" not in os.environ:
        return {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    store, rank, world_size = next(dist.rendezvous("env://"))
    return {"store": restart_store(store, rank, world_size), "rank": rank, "world_size": world_size}


def restart_store(store: dist.Store, rank: int, world_size: int) -> dist.Store:
    """torchrun keeps its store over a restart, and ranks would dial the dead ones' addresses.

    Nodes count restarts differently, so rank 0 names this attempt, in answer to a question
    that no earlier attempt asked.
    """
    attempt = secrets.token_hex(8)
    if rank > 0:
        store.set(f"question/{rank}", attempt)
        attempt = store.get(f"answer/{attempt}").decode()
        store.add(f"heard/{attempt}", 1)
    while rank == 0 and store.add(f"heard/{attempt}", 0) < world_size - 1:
        for other in range(1, world_size):
            store.set(f"answer/{store.get(f'question/{other}').decode()}", attempt)
        time.sleep(0.02)
    return dist.PrefixStore(attempt, store)


def auto_dtype(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float16


def set_numerics(run: RunConfig, device: torch.device) -> tuple[torch.dtype, bool]:
    """Sets torch's switches. Returns the dtype to autocast to, and whether to be deterministic."""
    deterministic = device.type == "cpu" if run.deterministic is None else run.deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not deterministic
    if not run.mixed_precision_training or (run.dtype, device.type) == ("auto", "cpu"):
        return torch.float32, deterministic
    torch.backends.cuda.matmul.allow_tf32 = True
    if run.dtype == "auto":
        return auto_dtype(device), deterministic
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
    return dtypes[run.dtype], deterministic


def ddp_options(deterministic: bool) -> dict[str, Any]:
    # DDP regroups its sums after the first step, unless it has to search for unused parameters.
    # That changes the last bit of a sum of three or more, and so would a resume.
    search = deterministic and dist.get_world_size() > 2
    options = {"find_unused_parameters": search, "gradient_as_bucket_view": True}
    if "batched_grad_copy" in inspect.signature(nn.parallel.DistributedDataParallel).parameters:
        options["batched_grad_copy"] = True  # two kernels a bucket, and not one a parameter
    return options


def prepare_model(model: Module, run: RunConfig, device: torch.device) -> Module:
    """Moves a model to the device, with its 2D convolutions in the configured memory layout."""
    for layer in model.modules():
        if not (run.channels_last and isinstance(layer, nn.Conv2d)):
            continue
        if device.type == "cpu" and layer.out_channels > 512:
            # A CPU reorders channels-last weights at every call, which costs more than it gains.
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        else:
            layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model.to(device)


@contextmanager
def eager_mode() -> Iterator[None]:
    """For inputs whose shapes will not come again, and are not worth compiling or tuning for."""
    tuning = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = False
    try:
        compiling = "torch._dynamo" in sys.modules  # importing it takes seconds
        with torch.compiler.set_stance("force_eager") if compiling else nullcontext():
            yield
    finally:
        torch.backends.cudnn.benchmark = tuning


def derive_seed(*parts: int | str) -> int:
    """Unrelated seeds for different parts, the same on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def print0(message: str) -> None:
    """Prints once for the whole job."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(message, flush=True)


def mean_over_ranks(tensor: Tensor) -> Tensor:
    total = tensor.detach().clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def gather_by_index(results: dict[int, T]) -> list[T]:
    """All ranks' results in the order of their items, so sums match at any world size."""
    merged = {index: result for part in gather(results) for index, result in part.items()}
    require(merged, "no validation file could be read")
    return [merged[index] for index in sorted(merged)]


def broadcast_buffers(model: nn.Module) -> None:
    """Gives all ranks rank 0's BatchNorm statistics, the ones that a checkpoint holds."""
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)


def count_parameters(module: nn.Module) -> str:
    return f"{sum(parameter.numel() for parameter in module.parameters()):,} parameters"


SIGNALS = (signal.SIGTERM, signal.SIGINT)


class StopSignal:
    def __init__(self) -> None:
        self.received = False
        for signum in SIGNALS:
            signal.signal(signum, self._receive)

    def _receive(self, *_: object) -> None:
        self.received = True

    def should_stop(self, failed: bool = False) -> bool:
        """Whether any rank was signalled or has failed. A collective on the CPU, once a step."""
        votes = torch.tensor(int(self.received or failed))
        dist.all_reduce(votes)
        return bool(votes)


def ignore_stop_signals(_worker_id: int) -> None:
    """torchrun signals the loader workers too, and a dead worker would end its rank unsaved."""
    for signum in SIGNALS:
        signal.signal(signum, signal.SIG_IGN)


def on_rank0(function: Callable[[], T]) -> T:
    """Gives every rank the result, or the user's error, of a call on rank 0. A collective."""
    result: Any
    try:
        result = function() if dist.get_rank() == 0 else None
    except (UserError, OSError) as error:
        result = UserError(str(error))
    first: Any = gather(result)[0]
    if isinstance(first, UserError):
        raise first
    return first


def should_compile(run: RunConfig, device: torch.device) -> bool:
    """run.compile, if every rank has what torch.compile builds with. A collective."""
    if not run.compile:
        return False
    variable, *compilers = ("CC", "gcc", "clang") if device.type == "cuda" else ("CXX", "g++")
    names = [os.environ[variable]] if variable in os.environ else compilers
    headers = Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h")
    able = all(gather(any(map(shutil.which, names)) and headers.exists()))
    if not able:
        print0(f"Running eagerly: run.compile needs a compiler ({names[0]}) and Python's headers")
    return able


class SampleRNG:
    """A stream of random numbers for each sample, so that any number of ranks draws alike."""

    def __init__(self, seeds: Tensor, device: torch.device) -> None:
        # The second number sets these streams apart from those that loaded the samples.
        self.streams = [np.random.default_rng([seed, 1]) for seed in seeds.flatten().tolist()]
        self.device = device

    def _to_device(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values).float()
        pinned = tensor.pin_memory() if self.device.type == "cuda" else tensor
        return pinned.to(self.device, non_blocking=True)

    def uniform(self, *shape: int) -> Tensor:
        """[B, *shape], strictly between 0 and 1."""
        return self._to_device(np.stack([s.uniform(1e-6, 1 - 1e-6, shape) for s in self.streams]))

    def normal(self, *shape: int) -> Tensor:
        """[B, *shape]"""
        return self._to_device(np.stack([s.standard_normal(shape, "f4") for s in self.streams]))

    def normal_like(self, batch: Tensor) -> Tensor:
        return self.normal(*batch.shape[1:])
