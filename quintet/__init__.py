"""Write an editable copy of Quintet's scripts, library, configs, tools, docs and tests.

quintet-init my-experiments
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

PROJECT = Path(__file__).parent / "project"  # the wheel's copy of the repository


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
    names = sorted(path.relative_to(PROJECT) for path in files)
    if not names:
        sys.exit("error: this install holds no copy of the project; install it without -e")
    if taken := [name for name in names if _in_the_way(target, name)]:
        sys.exit(
            f"error: {target / taken[0]} is in the way ({len(taken)} in all); nothing was written"
        )
    try:
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(PROJECT / name, target / name)
    except OSError as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {len(names)} files. Start with {target / 'README.md'}")
