"""Make the head in a photo follow a video, with a trained avatar model.

    python -m tools.animate runs/avatar-small/export me.jpg talk.mp4 --out me.mp4 --ply me.ply
    python -m tools.animate runs/avatar-small/export me.jpg --out turn.mov --background transparent

Without a driving video, the head turns from side to side.
"""

import argparse
from pathlib import Path

from PIL import ImageColor

from lib import media
from lib.config import make_parser
from lib.distributed import find_device
from lib.errors import run_main
from lib.files import check_apart
from lib.inference.avatar import TURNTABLE_FPS, Animator
from lib.media.tensors import to_frames
from lib.models.saved import read_saved
from tools.arguments import MODEL_HELP, check_replaceable, check_video_output, clip_size

SAMPLE_RATE = 48000


def background(text: str) -> tuple[float, ...] | None:
    """Red, green and blue in 0 to 1, or None for no background."""
    if text.lower() == "transparent":
        return None
    *rgb, alpha = ImageColor.getcolor(text, "RGBA")  # type: ignore[misc]
    if alpha != 255 or max(rgb) > 255:
        raise argparse.ArgumentTypeError(f"{text} is not an opaque colour")
    return tuple(value / 255 for value in rgb)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("export", type=Path, help=MODEL_HELP)
    parser.add_argument("photo", type=Path)
    parser.add_argument("video", type=Path, nargs="?", help="whose face and audio to follow")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--ply", type=Path, help="also save the head, for a splat viewer")
    parser.add_argument("--models", type=Path, help="a folder with MediaPipe's model files")
    parser.add_argument("--size", type=clip_size, help="in pixels; unset: as in training")
    parser.add_argument("--degrees", type=float, default=25, help="of the turntable, either way")
    parser.add_argument(
        "--background",
        type=background,
        default="white",
        help="a colour such as green or '#1e90ff'; or transparent, for .mov, .webm or .mkv",
    )
    args = parser.parse_args()
    check_video_output(args.out)
    media.video_codec(args.out, transparent=args.background is None)  # refuses before any work
    if args.ply:
        check_replaceable(args.ply, "a PLY", lambda path: path.read_bytes().startswith(b"ply"))
    for source in filter(None, (args.photo, args.video)):
        for target in filter(None, (args.out, args.ply)):
            check_apart(source, target)

    animator = Animator(read_saved(args.export), find_device(), args.models)
    head = animator.reconstruct(args.photo)
    if args.ply:
        animator.write_ply(head, args.ply)
    fps = media.frame_rate(args.video) if args.video else TURNTABLE_FPS
    audio = None
    if args.video and media.has_audio(args.video):
        samples = round(media.count_frames(args.video, fps) / fps * SAMPLE_RATE)
        channels = min(media.audio_info(args.video).channels, 2)  # surround becomes stereo
        audio = media.stream_soundtrack(args.video, SAMPLE_RATE, channels, length=samples)
    images = animator.animate_stream(
        head, args.video, args.size, args.degrees, background=args.background
    )
    frames = (to_frames(image[None])[0] for image in images)
    media.write_video(args.out, frames, fps, audio, SAMPLE_RATE)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    run_main(main)
