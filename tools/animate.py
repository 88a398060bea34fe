"""Make the head in a photo follow a video, with a trained avatar model.

    python -m tools.animate runs/avatar-small/export me.jpg talk.mp4 --out me.mp4 --ply me.ply
    python -m tools.animate runs/avatar-small/export me.jpg --out turntable.mp4

Without a driving video, the head turns from side to side.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from lib import media
from lib.config import make_parser
from lib.datasets.avatar import as_item
from lib.distributed import find_device
from lib.errors import BadFile, require, run_main
from lib.faces.clips import frame_track, matted_crops
from lib.faces.download import LANDMARKER, SEGMENTER, model_path
from lib.faces.geometry import CAMERA, unproject
from lib.faces.landmark_rig import fit_expressions, joints_for
from lib.faces.tracking import find_tracks, long_tracks
from lib.files import check_apart
from lib.models.avatar.formats import load_avatar
from lib.models.avatar.gaussians import Gaussians, composite, render, to_bytes, write_ply
from lib.models.avatar.model import Avatar
from lib.models.avatar.rasterizer import choose_splatter
from tools.arguments import clip_size

Motion = tuple[np.ndarray, np.ndarray]  # expressions [F, E] and joints [F, 2, 3, 4]

AUDIO_RATE = 48000
TURNTABLE_FRAMES = 100
TURNTABLE_FPS = 25
FRAMES_AT_ONCE = 8


def read_photo(
    path: Path, size: int, landmarker: Path, segmenter: Path
) -> tuple[np.ndarray, np.ndarray]:
    """The matted crop, and the face in its camera's space [1, 478, 3]."""
    photo = media.read_image(path)
    tracks = find_tracks([photo] * 3, 25, landmarker, max_faces=1)
    if not tracks:
        raise BadFile(path, "no face found")
    squares, landmarks = frame_track(tracks[0].landmarks[-1:], photo.shape)
    (crop,) = matted_crops([photo], squares, landmarks, size, segmenter)
    return crop, unproject(landmarks)


def follow(
    video: Path, model: Avatar, expression: np.ndarray, pose: np.ndarray, landmarker: Path
) -> Motion:
    """The photo's expression and place, plus the driver's changes. A lost face holds still."""
    fps = media.frame_rate(video)
    indices = []
    expressions = []
    poses = []
    for track in long_tracks(video, fps, landmarker, 1, max_faces=1):
        _, theirs, their_poses = fit_expressions(
            model.rig, unproject(frame_track(track.landmarks, track.shape)[1])
        )
        # Changes count from the frame most like the photo, so closed lips stay closed.
        anchor = np.linalg.norm(theirs - expression, axis=1).argmin()
        their_poses[:, :, 3] += pose[:, 3] - their_poses[:, :, 3].mean(0)
        indices.append(track.start + np.arange(len(track)))
        expressions.append(expression + theirs - theirs[anchor])
        poses.append(their_poses)
    tracked = np.concatenate(indices)
    every = np.arange(max(media.count_frames(video, fps), tracked[-1] + 1))
    shown = (np.searchsorted(tracked, every, "right") - 1).clip(0)
    return np.concatenate(expressions)[shown], joints_for(np.concatenate(poses)[shown])


def turntable(expression: np.ndarray, pose: np.ndarray, degrees: float) -> Motion:
    angles = np.radians(degrees) * np.sin(
        np.linspace(0, 2 * np.pi, TURNTABLE_FRAMES, endpoint=False)
    )
    turns = Rotation.from_rotvec(angles[:, None] * [0, 1, 0]).as_matrix()[:, None]
    joints = joints_for(pose[None])
    joints[..., 3] -= pose[:, 3]  # about the head, not the camera
    joints = turns @ joints
    joints[..., 3] += pose[:, 3]
    return np.tile(expression, (TURNTABLE_FRAMES, 1)), joints


def frames_of(model: Avatar, head: Gaussians, motion: Motion, size: int) -> Iterator[np.ndarray]:
    device = head.means.device
    splatter = choose_splatter("torch" if model.cfg.splatter == "torch" else "auto", device)
    arrays = *motion, np.tile(CAMERA, (len(motion[0]), 1))
    parts = (
        torch.tensor(array[None], device=device).float().split(FRAMES_AT_ONCE, 1)
        for array in arrays
    )
    for expressions, joints, cameras in zip(*parts, strict=True):
        images = render(head, model.rig, expressions, joints, cameras, size, splatter)
        yield from to_bytes(composite(images, 1.0)).numpy()


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("export", type=Path, help="the export folder of a train_avatar.py run")
    parser.add_argument("photo", type=Path)
    parser.add_argument("video", type=Path, nargs="?", help="whose face and audio to follow")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--ply", type=Path, help="also save the head, for a splat viewer")
    parser.add_argument("--models", type=Path, help="a folder with MediaPipe's model files")
    parser.add_argument("--size", type=clip_size, help="in pixels; unset: as in training")
    parser.add_argument("--degrees", type=float, default=25, help="of the turntable, either way")
    args = parser.parse_args()
    require(args.out.suffix.lower() in media.VIDEO_SUFFIXES, f"{args.out} must end like .mp4")
    for source in filter(None, (args.photo, args.video)):
        for target in filter(None, (args.out, args.ply)):
            check_apart(source, target)

    cfg, model = load_avatar(args.export)
    require(
        cfg.rig.kind == "landmarks", f"{args.export} has a FLAME rig, which this tool cannot track"
    )
    landmarker, segmenter = (model_path(file, args.models) for file in (LANDMARKER, SEGMENTER))
    crop, face = read_photo(args.photo, cfg.data.photo_resolution, landmarker, segmenter)
    neutral, expressions, poses = fit_expressions(model.rig, face)
    motion = turntable(expressions[0], poses[0], args.degrees)
    fps = float(TURNTABLE_FPS)
    audio = None
    if args.video:
        motion = follow(args.video, model, expressions[0], poses[0], landmarker)
        fps = media.frame_rate(args.video)
        if media.has_audio(args.video):
            audio = media.read_soundtrack(
                args.video, AUDIO_RATE, 0, round(len(motion[0]) / fps * AUDIO_RATE)
            )

    device = find_device()
    item = as_item(
        photo=crop,
        neutral=neutral[0],
        expressions=expressions,
        joints=joints_for(poses),
        cameras=CAMERA[None],
    )
    batch = {name: tensor[None].to(device) for name, tensor in item.items()}
    head = model.to(device)(batch)
    if args.ply:
        unmoved = torch.eye(3, 4, device=device).expand(1, 1, 2, 3, 4)
        write_ply(
            args.ply,
            head._replace(
                means=model.rig.animate(head.means, batch["expressions"], unmoved)[0][:, 0]
            ),
        )
    media.write_video(
        args.out,
        frames_of(model, head, motion, args.size or cfg.data.resolution),
        fps,
        audio,
        AUDIO_RATE,
    )
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    run_main(main)
