"""Write the small generated data set that a demo config trains on.

python -m tools.demo_data syncnet
"""

from pathlib import Path

import numpy as np

from lib.config import make_parser
from lib.errors import run_main
from tools.arguments import positive_int
from tools.demo import faces, heads, shapes, sounds

WRITERS = {
    "syncnet": faces.write,
    "codec": sounds.write,
    "autoencoder": sounds.write,
    "dit": shapes.write,
    "avatar": heads.write,
}
COUNTS = dict.fromkeys(WRITERS, 64) | {"dit": 960}  # 20 clips of each combination


def write_demo_data(model: str, folder: Path, count: int) -> None:
    for seed, (split, files) in enumerate({"train": count, "val": max(count // 4, 1)}.items()):
        WRITERS[model](folder / split, files, np.random.default_rng(seed))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", nargs="?", default="syncnet", choices=WRITERS)
    parser.add_argument(
        "--out", type=Path, default=Path("data/demo"), help="gets MODEL/{train,val}"
    )
    parser.add_argument(
        "--count", type=positive_int, help="training files; unset: 64, or 960 for dit"
    )
    args = parser.parse_args()
    write_demo_data(args.model, args.out / args.model, args.count or COUNTS[args.model])
    print(f"Wrote {args.out / args.model}")


if __name__ == "__main__":
    run_main(main)
