"""Reading and writing model weights. No file is ever allowed to run code."""

import fnmatch
import json
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from .config import read_config, to_yaml
from .distributed import print0
from .errors import BadFile, UserError, require
from .files import atomic_files

Schema = TypeVar("Schema")

EXPORT_VERSION = 1
EXPORT_WEIGHTS = "model.safetensors"
EXPORT_CONFIG = "quintet.yaml"


def read_file(path: Path | str) -> dict[str, Any]:
    """A safetensors file, or a torch file of plain data."""
    if not Path(path).is_file():
        raise BadFile(path, "no such file")
    try:
        if Path(path).suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise BadFile(path, "is not a file of plain tensors; loading it could run code") from None
    except (RuntimeError, EOFError, OSError, LookupError, safetensors.SafetensorError):
        raise BadFile(path, "is cut short or is not a checkpoint") from None
    if not isinstance(content, dict):
        raise BadFile(path, "is not a checkpoint")
    return content


def read_weights(path: Path | str, part: str = "state_dict") -> dict[str, Tensor]:
    """The weights of an export folder, a checkpoint or a bare state dict."""
    content = read_file(Path(path, EXPORT_WEIGHTS) if Path(path).is_dir() else path)
    return content.get(part, content)


def load_weights(
    model: nn.Module, weights: Mapping[str, Tensor], source: str, may_differ: Sequence[str] = ()
) -> None:
    """Strict, but for names that match a pattern in `may_differ`: those that do not fit stay."""
    state = model.state_dict()
    ours = {name: tuple(tensor.shape) for name, tensor in state.items()}
    theirs = {name: tuple(getattr(tensor, "shape", ())) for name, tensor in weights.items()}
    differing = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    faults = [
        f"\n  {name}: {theirs.get(name, 'absent')} there, {ours.get(name, 'absent')} here"
        for name in differing
        if not any(fnmatch.fnmatchcase(name, pattern) for pattern in may_differ)
    ]
    require(
        not faults,
        f"{source} does not fit this model in {len(faults)} tensors:{''.join(faults[:6])}\n"
        "Match the model's config to it, or list what may differ in ckpt.init_may_differ.",
    )
    fitting = {n: shard_like(weights[n], own) for n, own in state.items() if n not in differing}
    model.load_state_dict(fitting, strict=False)
    if differing:
        print0(f"Not taken from {source}: {', '.join(differing)}")


def save_export(
    folder: Path,
    cfg: Any,
    weights: Mapping[str, Tensor],
    name: str = EXPORT_WEIGHTS,
    json_files: Mapping[str, dict[str, Any]] | None = None,
) -> None:
    """The weights, and the run's config, which holds the model's sizes and the preprocessing.

    `json_files` are what another library needs to open the folder.
    """
    tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in weights.items()}
    metadata = {"format": "pt", "version": str(EXPORT_VERSION)}
    with atomic_files(folder) as temporary:
        (temporary / name).write_bytes(safetensors.torch.save(tensors, metadata))
        (temporary / EXPORT_CONFIG).write_text(to_yaml(cfg), encoding="utf-8")
        for file_name, content in (json_files or {}).items():
            (temporary / file_name).write_text(json.dumps(content, indent=2))


def read_export(
    folder: Path, schema: type[Schema], name: str = EXPORT_WEIGHTS
) -> tuple[Schema, dict[str, Tensor]]:
    if not (folder / EXPORT_CONFIG).is_file():
        raise BadFile(folder, f"has no {EXPORT_CONFIG}; give the export folder of a run")
    weights = read_file(folder / name)
    with safetensors.safe_open(folder / name, "pt") as file:
        version = int((file.metadata() or {}).get("version", EXPORT_VERSION))
    if version > EXPORT_VERSION:
        raise BadFile(folder, "was written by a newer Quintet")
    try:
        return read_config(schema, folder / EXPORT_CONFIG), weights
    except UserError as error:
        raise BadFile(folder, f"is not an export of this kind of model ({error})") from None


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")


def full_state_dict(tree: Any, keep: bool = True) -> Any:
    """A state dict with its sharded tensors gathered onto the CPU. A collective.

    A rank that will not `keep` the result helps to gather and holds nothing.
    """
    if isinstance(tree, dict):
        return {key: full_state_dict(value, keep) for key, value in tree.items()}
    if not is_sharded(tree):
        return tree
    gathered = tree.full_tensor()
    return gathered.cpu() if keep else None


def shard_like(tensor: Tensor, model: Any) -> Tensor:
    """`tensor`, sharded and laid out in memory as `model` is, if their shapes agree."""
    if tensor.shape != model.shape:
        return tensor
    if not is_sharded(model):  # a fused optimizer reads raw memory, whatever the strides
        return (
            tensor if tensor.stride() == model.stride() else torch.empty_like(model).copy_(tensor)
        )
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
