"""Make the head in a photo follow a video, with a trained avatar model.

    python -m tools.animate runs/avatar-small/export me.jpg talk.mp4 --out me.mp4 --ply me.ply
    python -m tools.animate runs/avatar-small/export me.jpg --out turn.mov --background transparent
    python -m tools.animate runs/avatar-small/export me.jpg --out turn.mp4 --head me.safetensors
    python -m tools.animate me.safetensors talk.mp4 --out me.mp4 --expression driver

Without a driving video, the head turns from side to side. For a FLAME model, the photo and the
driver are clips that VHAP has tracked.
"""

import argparse
import itertools
from pathlib import Path

from PIL import ImageColor

from lib import media
from lib.config import make_parser
from lib.distributed import find_device
from lib.errors import require, run_main
from lib.files import check_apart
from lib.inference.avatar import Animator
from lib.inference.head import TURNTABLE_FPS, Head, Motion, is_head_file, read_head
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


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("export", type=Path, help=f"{MODEL_HELP}; or a saved head")
    parser.add_argument("photo", type=Path, nargs="?", help="left out after a saved head")
    parser.add_argument("video", type=Path, nargs="?", help="whose face and audio to follow")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--ply", type=Path, help="also save the head, for a splat viewer")
    parser.add_argument("--ply-frames", type=Path, help="a new folder, for a PLY of each frame")
    parser.add_argument("--head", type=Path, help="also save the rigged head, as .safetensors")
    parser.add_argument(
        "--expression",
        choices=("relative", "driver"),
        default="relative",
        help="the photo's plus the driver's changes; or the driver's as it is, which keeps a smile",
    )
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
    if is_head_file(args.export):
        require(not args.video, f"{args.export} is a head already, so give no photo")
        args.video = args.photo
        args.photo = None
    else:
        require(args.photo, f"give a photo, as {args.export} is not a saved head")
    return args


def check_outputs(args: argparse.Namespace) -> None:
    check_video_output(args.out)
    media.video_codec(args.out, transparent=args.background is None)  # refuses before any work
    if args.ply:
        check_replaceable(args.ply, "a PLY", lambda path: path.read_bytes().startswith(b"ply"))
    if args.head:
        require(args.head.suffix == ".safetensors", f"{args.head} must end in .safetensors")
        check_replaceable(args.head, "a saved head", is_head_file)
    if folder := args.ply_frames:
        is_new = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
        require(is_new, f"{folder} is in use; give --ply-frames a new or empty folder")
    targets = filter(None, (args.out, args.ply, args.head, args.ply_frames))
    for source, target in itertools.product(filter(None, (args.photo, args.video)), targets):
        check_apart(source, target)


def writing_plys(head: Head, motion: Motion, folder: Path) -> Motion:
    for index, (expression, joints, camera) in enumerate(motion):
        head.write_ply(folder / f"{index:06d}.ply", expression, joints)
        yield expression, joints, camera


def main() -> None:
    args = parse_arguments()
    check_outputs(args)
    if args.photo:
        head = Animator(read_saved(args.export), find_device(), args.models).reconstruct(args.photo)
    else:
        head = read_head(args.export, find_device(), args.models)
    if args.ply:
        head.write_ply(args.ply)
    if args.head:
        head.save(args.head)

    video = None if head.is_flame else args.video  # a VHAP clip has no audio or frame rate
    fps = media.frame_rate(video) if video else TURNTABLE_FPS
    audio = None
    if video and media.has_audio(video):
        samples = round(media.count_frames(video, fps) / fps * SAMPLE_RATE)
        channels = min(media.audio_info(video).channels, 2)  # surround becomes stereo
        audio = media.stream_soundtrack(video, SAMPLE_RATE, channels, length=samples)
    motion = head.motion(args.video, args.degrees, args.expression == "relative")
    if args.ply_frames:
        motion = writing_plys(head, motion, args.ply_frames)
    images = head.frames(motion, args.size, args.background)
    frames = (to_frames(image[None])[0] for image in images)
    media.write_video(args.out, frames, fps, audio, SAMPLE_RATE)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    run_main(main)
