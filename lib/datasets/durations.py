"""How long each of many files is, without opening them all."""

import collections
import contextlib
import os
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..errors import BadFile
from .base import evenly_spaced

FILES_MEASURED = 1024  # spread over the list
LARGEST_MEASURED = 256  # as well, since an error in these would weigh most
NEIGHBOURS = 2  # on either side; their median ignores an odd file, such as a silent FLAC


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def _by_suffix(paths: Sequence[str]) -> list[np.ndarray]:
    groups = collections.defaultdict(list)
    for index, path in enumerate(paths):
        groups[path[-4:].lower()].append(index)
    return [np.array(group) for group in groups.values()]


def durations(paths: Sequence[str], measure: Callable[[str], float]) -> np.ndarray:
    """Seconds. Of a large set only some files are measured.

    The others get their size times the seconds per byte of the nearest measured files with their
    suffix. Files that lie together were mostly encoded alike.
    """
    sizes = np.array([_size(path) for path in paths])
    groups = _by_suffix(paths)
    chosen = set(np.argsort(sizes, kind="stable")[-LARGEST_MEASURED:])
    for group in groups:
        share = FILES_MEASURED * len(group) // len(paths)
        chosen.update(group[evenly_spaced(len(group), max(share, 2 * NEIGHBOURS + 1))])
    seconds = np.zeros(len(paths))
    for index in chosen:
        with contextlib.suppress(BadFile):
            seconds[index] = measure(paths[index])

    for group in groups:
        known = group[seconds[group] > 0]
        if not len(known):
            continue
        per_byte = np.pad(seconds[known] / sizes[known], NEIGHBOURS, "reflect")
        per_byte = np.median(sliding_window_view(per_byte, 2 * NEIGHBOURS + 1), axis=1)
        rest = np.setdiff1d(group, list(chosen))
        nearest = np.searchsorted((known[:-1] + known[1:]) / 2, rest)
        seconds[rest] = sizes[rest] * per_byte[nearest]
    # A bad file is drawn like a usual one, so that training names it.
    usable = seconds > 0
    return np.where(usable, seconds, np.median(seconds[usable]) if usable.any() else 1.0)
