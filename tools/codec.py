"""Code audio with a trained codec, decode it, or compare the codec with Opus.

python -m tools.codec encode runs/codec-small/export speech.flac speech.qnt --kbps 6
python -m tools.codec decode runs/codec-small/export speech.qnt reconstructed.wav
python -m tools.codec evaluate runs/codec-small/export data/audio/val --plot rates.png
"""

import os
from pathlib import Path

from lib.config import make_parser
from lib.distributed import find_device
from lib.errors import run_main
from lib.files import check_apart
from lib.inference.coded_audio import decode_file, encode_file
from lib.models.codec.formats import load_codec
from tools.arguments import chart_path, positive_int
from tools.codec_evaluation import evaluate


def main() -> None:
    parser = make_parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    encode, decode, compare = map(commands.add_parser, ("encode", "decode", "evaluate"))
    for command in (encode, decode, compare):
        command.add_argument("export", help="the export folder of a train_codec.py run")
        command.add_argument("source", type=Path, metavar="FOLDER" if command is compare else "IN")
    encode.add_argument("target", type=Path, metavar="OUT")
    decode.add_argument("target", type=Path, metavar="OUT", help="its suffix names the format")
    encode.add_argument(
        "--kbps", type=float, help="for each coded stream; default: the model's top"
    )
    compare.add_argument("--plot", type=chart_path, default=Path("rate_distortion.png"))
    compare.add_argument("--workers", type=positive_int, default=min(os.cpu_count() or 1, 16))
    args = parser.parse_args()

    if args.command == "evaluate":
        evaluate(args.export, args.source, args.plot, args.workers)
        return
    check_apart(args.source, args.target)
    model = load_codec(args.export).to(find_device())
    if args.command == "encode":
        kbps = model.cfg.bandwidths[-1] if args.kbps is None else args.kbps
        encode_file(model, args.source, args.target, kbps)
    else:
        decode_file(model, args.source, args.target)
    print(f"Wrote {args.target} ({args.target.stat().st_size:,} bytes)")


if __name__ == "__main__":
    run_main(main)
