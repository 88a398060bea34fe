"""Code audio with a trained codec, decode it, or compare the codec with Opus.

python -m tools.codec encode runs/codec-small/export speech.flac speech.qnt --kbps 6
python -m tools.codec decode runs/codec-small/export speech.qnt reconstructed.wav
python -m tools.codec evaluate runs/codec-small/export data/audio/val --plot rates.png
python -m tools.codec tokenize runs/codec-small/export data/audio tokens --kbps 3
python -m tools.codec detokenize runs/codec-small/export tokens decoded

The last two resume, and share their files among the ranks of `torchrun -m tools.codec`.
See docs/audio-tools.md.
"""

import argparse
from pathlib import Path

from lib.config import make_parser
from lib.distributed import find_device
from lib.errors import require, run_main
from lib.files import check_apart
from lib.inference.codec import AudioCodec
from lib.inference.coded_audio import decode_file, encode_file, is_coded
from lib.models.codec.formats import read_codec
from tools.arguments import (
    MODEL_HELP,
    chart_path,
    check_audio_output,
    check_replaceable,
    positive_int,
)
from tools.codec_evaluation import evaluate, is_evaluation
from tools.codec_tokens import detokenize, tokenize
from tools.score_audio import WORKERS

BATCH_SECONDS = {"cpu": 8, "cuda": 240}
LOADERS = {"cpu": 0, "cuda": 4}


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    encode = commands.add_parser("encode")
    decode = commands.add_parser("decode")
    compare = commands.add_parser("evaluate")
    to_tokens = commands.add_parser("tokenize")
    from_tokens = commands.add_parser("detokenize")
    for command in commands.choices.values():
        command.add_argument("export", help=MODEL_HELP)
    for command in (encode, decode):
        command.add_argument("source", type=Path, metavar="IN")
    encode.add_argument("target", type=Path, metavar="OUT")
    decode.add_argument("target", type=Path, metavar="OUT", help="its suffix names the format")
    for command in (to_tokens, from_tokens):
        command.add_argument("source", type=Path, metavar="SRC", help="a folder, a list or a file")
        command.add_argument("target", type=Path, metavar="DST", help="a folder")
    for command in (encode, to_tokens):
        command.add_argument("--kbps", type=float, help="for each stream; default: the model's top")
    to_tokens.add_argument(
        "--batch-seconds", type=positive_int, help=f"of audio; default: {BATCH_SECONDS}"
    )
    to_tokens.add_argument(
        "--workers", type=int, help=f"that read audio for each rank; default: {LOADERS}"
    )
    compare.add_argument("source", type=Path, metavar="FOLDER")
    compare.add_argument("--plot", type=chart_path, default=Path("rate_distortion.png"))
    compare.add_argument("--workers", type=positive_int, default=WORKERS, help="at most")
    compare.add_argument("--json", type=Path, help="write the means and each file's scores here")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    if args.command == "evaluate":
        if args.json:
            check_replaceable(args.json, "an evaluation", is_evaluation)
        evaluate(args.export, args.source, args.plot, args.json, args.workers)
        return
    check_apart(args.source, args.target)
    if args.command == "encode":
        check_replaceable(args.target, "coded audio", is_coded)
    elif args.command == "decode":
        check_audio_output(args.target)
    else:
        require(not args.target.is_file(), f"{args.target} is a file, and DST must be a folder")
    device = find_device()
    codec = AudioCodec(read_codec(args.export), device)
    if args.command == "tokenize":
        seconds = args.batch_seconds or BATCH_SECONDS[device.type]
        workers = LOADERS[device.type] if args.workers is None else max(args.workers, 0)
        tokenize(codec, args.source, args.target, args.kbps, seconds, workers)
        return
    if args.command == "detokenize":
        detokenize(codec, args.source, args.target)
        return
    if args.command == "encode":
        encode_file(codec, args.source, args.target, args.kbps)
    else:
        decode_file(codec, args.source, args.target)
    print(f"Wrote {args.target} ({args.target.stat().st_size:,} bytes)")


if __name__ == "__main__":
    run_main(main)
