"""`quintet.load` opens a trained model, and `quintet-init` writes an editable copy of Quintet."""

import argparse
import importlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parent
PROJECT = PACKAGE / "project"  # a wheel's copy of the repository
# The project's lib is then also quintet.lib, which no other project's lib can shadow.
__path__.append(str(PROJECT if PROJECT.is_dir() else PACKAGE.parent))


def load(path: Path | str, device: Any = "cpu", **options: Any) -> Any:
    """The model in an export, a run folder or a checkpoint; docs/python.md has their methods."""
    return importlib.import_module("quintet.lib.inference").load(path, device, **options)


def _in_the_way(target: Path, name: Path) -> bool:
    folders = (target / parent for parent in name.parents)
    return os.path.lexists(target / name) or any(
        os.path.lexists(f) and not f.is_dir() for f in folders
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Write an editable copy of Quintet. Never overwrites."
    )
    parser.add_argument("dir", type=Path)
    target = parser.parse_args().dir
    files = (path for path in PROJECT.rglob("*") if path.is_file() and path.suffix != ".pyc")
    sources = {path.relative_to(PROJECT): path for path in files}
    if not sources:
        sys.exit("error: this install holds no copy of the project; install it without -e")
    sources[Path("quintet/__init__.py")] = Path(__file__)  # so that the copy has quintet.load too
    names = sorted(sources)
    if taken := [name for name in names if _in_the_way(target, name)]:
        sys.exit(
            f"error: {target / taken[0]} is in the way ({len(taken)} in all); nothing was written"
        )
    try:
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(sources[name], target / name)
    except OSError as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {len(names)} files. Start with {target / 'README.md'}")
