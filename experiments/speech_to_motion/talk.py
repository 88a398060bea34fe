"""Make the head in a photo speak.

    python -m experiments.speech_to_motion.talk EXPORT photo.jpg voice.wav --out talk.mp4

See docs/speech-to-motion.md.
"""

import math
from pathlib import Path

from tqdm import tqdm

from lib import media
from lib.config import make_parser
from lib.distributed import find_device
from lib.errors import require, run_main
from lib.faces.tracking import FPS
from lib.files import check_apart
from lib.media.tensors import to_frames
from lib.models.saved import read_saved
from tools.arguments import MODEL_HELP, check_video_output, clip_size

from .animation import STRENGTH, speak
from .config import SpeechToMotionConfig
from .formats import KIND, load_motion, open_avatar

SOUNDTRACK_RATE = 48000


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("export", type=Path, help=MODEL_HELP)
    parser.add_argument("photo", type=Path)
    parser.add_argument("voice", type=Path, help="an audio file, or a video for its audio")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--avatar", type=Path, help="unset: the run's model.avatar")
    parser.add_argument("--models", type=Path, help="a folder with MediaPipe's model files")
    parser.add_argument("--size", type=clip_size, help="in pixels; unset: the avatar's")
    parser.add_argument("--seed", type=int, default=0, help="of the blinks and head movement")
    parser.add_argument("--strength", type=float, default=STRENGTH, help="scales the expressions")
    args = parser.parse_args()
    require(args.seed >= 0, "--seed must be 0 or more")
    require(0 <= args.strength <= 5, "--strength must be from 0 to 5")
    check_video_output(args.out)
    for source in (args.photo, args.voice):
        check_apart(source, args.out)
    voice = media.audio_info(args.voice)

    device = find_device()
    saved = read_saved(args.export)
    path = args.avatar or saved.cfg(SpeechToMotionConfig, KIND).model.avatar
    key = "--avatar" if args.avatar else "model.avatar, which --avatar replaces"
    head = open_avatar(path, key, device, models=args.models).reconstruct(args.photo)
    motion = speak(load_motion(saved, device), head, args.voice, args.seed, args.strength)
    frames = (
        to_frames(head.render(expression[None], pose[None], args.size))[0]
        for expression, pose in tqdm(motion, total=math.ceil(voice.seconds * FPS), unit="frame")
    )
    audio = media.stream_audio(args.voice, SOUNDTRACK_RATE, min(voice.channels, 2))
    media.write_video(args.out, frames, FPS, audio, SOUNDTRACK_RATE)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    run_main(main)
