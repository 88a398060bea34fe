"""Code audio with a trained codec, decode it, or compare the codec with Opus.

python -m tools.codec encode runs/codec-small/export speech.flac speech.qnt --kbps 6
python -m tools.codec decode runs/codec-small/export speech.qnt reconstructed.wav
python -m tools.codec evaluate runs/codec-small/export data/audio/val --plot rates.png
"""

from pathlib import Path

from lib.config import make_parser
from lib.distributed import find_device
from lib.errors import run_main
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
from tools.score_audio import WORKERS


def main() -> None:
    parser = make_parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    encode, decode, compare = map(commands.add_parser, ("encode", "decode", "evaluate"))
    for command in (encode, decode, compare):
        command.add_argument("export", help=MODEL_HELP)
        command.add_argument("source", type=Path, metavar="FOLDER" if command is compare else "IN")
    encode.add_argument("target", type=Path, metavar="OUT")
    decode.add_argument("target", type=Path, metavar="OUT", help="its suffix names the format")
    encode.add_argument(
        "--kbps", type=float, help="for each coded stream; default: the model's top"
    )
    compare.add_argument("--plot", type=chart_path, default=Path("rate_distortion.png"))
    compare.add_argument("--workers", type=positive_int, default=WORKERS, help="at most")
    compare.add_argument("--json", type=Path, help="write the means and each file's scores here")
    args = parser.parse_args()

    if args.command == "evaluate":
        if args.json:
            check_replaceable(args.json, "an evaluation", is_evaluation)
        evaluate(args.export, args.source, args.plot, args.json, args.workers)
        return
    check_apart(args.source, args.target)
    if args.command == "encode":
        check_replaceable(args.target, "coded audio", is_coded)
    else:
        check_audio_output(args.target)
    codec = AudioCodec(read_codec(args.export), find_device())
    if args.command == "encode":
        encode_file(codec, args.source, args.target, args.kbps)
    else:
        decode_file(codec, args.source, args.target)
    print(f"Wrote {args.target} ({args.target.stat().st_size:,} bytes)")


if __name__ == "__main__":
    run_main(main)
