"""Knowing data and frozen models by what they hold, wherever they lie."""

import collections
import contextlib
import gzip
import hashlib
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

from .files import atomic_file

FILES_READ = 512
BYTES_READ = 1 << 18  # of a data file
PIECE = 1 << 14


def content_digest(path: str | bytes | Path, budget: int = BYTES_READ) -> str:
    """Of a file's size and of `budget` bytes, spread evenly over it from its start to its end."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(str(size).encode())
        pieces = -(-min(size, budget) // PIECE)
        for index in range(pieces):
            file.seek(index * max(size - PIECE, 0) // max(pieces - 1, 1))
            digest.update(file.read(PIECE))
    return digest.hexdigest()[:32]


class Manifest:
    """Every file's name, size and label, in order, and the content of some of the files."""

    def __init__(
        self, paths: Sequence[bytes], labels: Sequence[str] = (), budget: int = BYTES_READ
    ) -> None:
        stride = max(-(-len(paths) // FILES_READ), 1)
        lines = []
        for index, path in enumerate(paths):
            size = -1
            content = ""
            with contextlib.suppress(OSError):  # training names a bad file when it meets it
                size = os.stat(path).st_size
                content = "" if index % stride else content_digest(path, budget)
            label = zlib.crc32(labels[index].encode()) if labels else 0
            lines.append(b"%b/%d/%d/%b" % (path.rpartition(b"/")[2], size, label, content.encode()))
        self.count = len(lines)
        self.text = b"\0".join(lines)
        self.digest = hashlib.sha256(self.text).hexdigest()[:16]

    def write(self, folder: Path) -> None:
        if not (path := folder / f"{self.digest}.gz").exists():
            with atomic_file(path) as temporary:
                temporary.write_bytes(gzip.compress(self.text, 1))

    def changes_since(self, folder: Path, digest: str) -> str:
        """In words, against the manifest with this digest that was written to `folder`."""
        try:
            before = _by_name(gzip.decompress((folder / f"{digest}.gz").read_bytes()))
        except (OSError, EOFError, zlib.error):
            return "other files"
        now = _by_name(self.text)
        changes = collections.defaultdict(list)
        for name in sorted(before.keys() | now.keys()):
            if len(before[name]) != len(now[name]):
                changes["added" if len(now[name]) > len(before[name]) else "removed"].append(name)
            elif not all(map(_agree, before[name], now[name])):
                changes["changed"].append(name)
        parts = [f"{len(names)} {how} ({', '.join(names[:3])})" for how, names in changes.items()]
        return "; ".join(parts) or "the same files in another order"


def _by_name(text: bytes) -> dict[str, list[str]]:
    files = collections.defaultdict(list)
    for line in os.fsdecode(text).split("\0"):
        name, _, facts = line.partition("/")
        files[name].append(facts)
    return files


def _agree(a: str, b: str) -> bool:
    return a.startswith(b) or b.startswith(a)  # only one of them may have had its content read
