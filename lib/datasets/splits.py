"""Which files a run trains on, and which it validates on."""

import collections
import contextlib
import functools
import os
from collections.abc import Collection, Sequence

import numpy as np

from ..distributed import print0
from ..errors import require
from ..files import find_files, read_file_list
from ..schemas.common import DataConfig


def _in_samples(folder: str, root: str) -> bool:
    """Whether a folder below `root` holds what some run's validation wrote."""
    run, found, _ = f"{folder}/".rpartition("/samples/")
    below_root = found and len(run) >= len(root.rstrip("/"))
    return bool(below_root) and all(
        os.path.exists(f"{run}/{name}") for name in ("config.yaml", "metrics.jsonl")
    )


def search_folders(roots: Sequence[str], suffixes: Collection[str]) -> list[str]:
    real = functools.cache(os.path.realpath)
    in_samples = functools.cache(_in_samples)
    found: dict[tuple[str, str], str] = {}
    samples = []
    for root in roots:
        for path in find_files(root, suffixes):
            folder, _, name = path.rpartition("/")
            if in_samples(folder, root):
                samples.append(path)
            else:
                found.setdefault((real(folder), name), path)
    if samples:
        print0(f"Leaving out {len(samples)} samples that runs wrote, such as {samples[0]}")
    require(found, f"{', '.join(map(str, roots))} holds only samples that runs wrote")
    return list(found.values())


def _listed(cfg: DataConfig, split: str, suffixes: Collection[str]) -> list[str]:
    folders, lists = cfg.sources(split)
    if folders:
        return search_folders(list(map(str, folders)), suffixes)
    return [path for file_list in lists for path in read_file_list(file_list)]


def _file_id(path: str) -> tuple[int, int] | str:
    with contextlib.suppress(OSError):
        stat = os.stat(path)
        return stat.st_dev, stat.st_ino
    return path


def not_in_validation(paths: Sequence[str], val_paths: Sequence[str]) -> Sequence[int]:
    """The indices of the training files that are not validation files too, by any name."""
    held_out = set(map(_file_id, val_paths))
    ids = list(map(_file_id, paths))
    kept = [index for index, file in enumerate(ids) if file not in held_out]
    if not kept:
        require(
            set(ids) == held_out,
            "the training files all lie within the validation set; give data.val_data_dir or "
            "data.val_fileslist files of its own",
        )
        print0("The validation set is the training set, so its scores show only memorisation")
        return range(len(paths))
    if len(kept) < len(paths):
        print0(f"Leaving {len(paths) - len(kept)} validation files out of training")
    return kept


def list_split(cfg: DataConfig, split: str, suffixes: Collection[str]) -> list[str]:
    """The files of "train" or "val"."""
    if getattr(cfg, f"{split}_fileslist") and getattr(cfg, f"{split}_data_dir"):
        print0(f"data.{split}_fileslist is used in place of data.{split}_data_dir")
    paths = _listed(cfg, split, suffixes)
    if split == "val" or not (cfg.val_data_dir or cfg.val_fileslist):
        return paths
    return [paths[index] for index in not_in_validation(paths, _listed(cfg, "val", suffixes))]


def folder_weights(paths: Sequence[str], balance: float | None) -> np.ndarray | None:
    """At 0 every file weighs the same, and at 1 every folder does."""
    if not balance:
        return None
    folders = [os.path.dirname(path) for path in paths]
    sizes = collections.Counter(folders)
    return np.array([sizes[folder] for folder in folders]) ** -float(balance)
