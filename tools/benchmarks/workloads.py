"""What the benchmark runs: each script's config, its baseline settings, and media to feed it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from lib import media
from tools.demo import faces, heads, shapes, sounds

FILES = 16
EAGER = "run.compile=false run.channels_last=false"
ADVERSARIAL = "discriminator.start_step=1 discriminator.warmup_steps=0 discriminator.ramp_steps=1"
JOINT = "model.attention=joint"
CHECKPOINTING = "model.gradient_checkpointing=true"
T5_SMALL = {"d_model": 512, "d_ff": 1024, "num_layers": 8, "num_heads": 6}
T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}


@dataclass(frozen=True)
class Workload:
    script: str
    config: str
    baseline: str = ""  # the original's settings, besides EAGER
    baseline_gpu_dtype: str = "fp32"  # on a CPU both sides use fp32
    both: str = ""
    variant: str = ""
    log_steps: int = 10


def workloads(size: str) -> list[Workload]:
    one_window = "data.windows_per_clip=1 loss.kind=cosine_bce data.train_data_dir={data}/ordinary"
    codec = f"{ADVERSARIAL} quantizer.start_step=1"
    if size == "small":
        return [
            Workload("syncnet", "small", one_window, "fp16"),
            Workload("codec", "small", both=codec),
            Workload("autoencoder", "small", both=ADVERSARIAL),
            Workload("dit", "small", f"encoders.cache=false {CHECKPOINTING}", "bf16", log_steps=2),
            Workload("avatar", "small", f"{JOINT} {CHECKPOINTING}", "bf16", variant="cross"),
            Workload("avatar", "small", CHECKPOINTING, "bf16", JOINT, "joint"),
        ]
    uncached = "encoders.cache=false"
    return [
        Workload("syncnet", "pixel_16", one_window, "fp16", log_steps=24),
        Workload("codec", "causal_24khz", both=codec, variant="batch 8"),
        Workload("codec", "causal_24khz", both=f"{codec} data.batch_size=64", variant="batch 64"),
        Workload("autoencoder", "4x5x39", both=ADVERSARIAL),
        Workload("dit", "16x256x256", uncached, "bf16", variant="cached"),
        Workload("dit", "16x256x256", "", "bf16", uncached, "with encoders"),
        Workload("avatar", "lam_20k", JOINT, "bf16", variant="cross"),
        Workload("avatar", "lam_20k", "", "bf16", JOINT, "joint"),
    ]


def _footage(rng: np.random.Generator, side: int, count: int) -> list[np.ndarray]:
    """A drawn face over drifting grain, so that it costs about what real video does to decode."""
    drawn, _ = faces.talking_face(rng)
    grain = media.resize(
        rng.integers(48, size=(side // 4, side // 4, 3), dtype=np.uint8), (side, side)
    )
    return [
        media.resize(drawn[n % len(drawn)], (side, side)) // 4 * 3 + np.roll(grain, n, 1)
        for n in range(count)
    ]


def write_face_clips(folder: Path, rng: np.random.Generator) -> None:
    for index in range(FILES):
        frames = _footage(rng, 256, 125)
        audio = rng.normal(0, 0.1, 5 * 16000)
        media.write_video(folder / "train" / f"{index}.mp4", frames, 25, audio)
        media.write_video(
            folder / "ordinary" / f"{index}.mp4", frames, 25, audio, keyframe_interval=250
        )


def _write_captioned(folder: Path, full: bool, rng: np.random.Generator) -> None:
    from diffusers import AutoencoderKL

    caption = "a drawn face talks in front of a wall"
    count = FILES if full else 4
    for index in range(count):
        media.write_video(folder / f"{index}.mp4", _footage(rng, 256 if full else 64, 75), 25)
    (folder / "train.csv").write_text("".join(f"{n}.mp4,{caption}\n" for n in range(count)))
    blocks = ["DownEncoderBlock2D"] * 4, ["UpDecoderBlock2D"] * 4
    AutoencoderKL(3, 3, *blocks, [128, 256, 512, 512], 2).save_pretrained(folder / "vae")
    shapes.write_t5(
        folder / "t5", [caption], feed_forward_proj="gated-gelu", **(T5_XXL if full else T5_SMALL)
    )


def _write_heads(folder: Path, full: bool, rng: np.random.Generator) -> None:
    from safetensors.torch import save_file

    from lib.models.avatar.losses import vgg_features

    heads.write(folder / "clips", FILES, rng, 512 if full else 256)
    heads.write_dinov2(folder / "dinov2", *((1024, 24, 16) if full else (384, 12, 6)))
    save_file(vgg_features().state_dict(prefix="features."), folder / "model.safetensors")


def write_media(script: str, size: str, folder: Path) -> list[str]:
    """Generated data, and random encoders of the real size. Returns the settings that use them."""
    rng = np.random.default_rng(0)
    clips = folder / "train"
    torch.manual_seed(0)
    if script == "dit":
        _write_captioned(folder, size == "full", rng)
        lists = [f"data.{split}_fileslist={clips}.csv" for split in ("train", "val")]
        return [*lists, f"encoders.vae={folder}/vae", f"encoders.text={folder}/t5"]
    models = []
    if script == "avatar":
        _write_heads(folder, size == "full", rng)
        clips = folder / "clips"
        models = [f"model.encoder={folder}/dinov2", f"model.vgg={folder}"]
    elif script == "syncnet":
        write_face_clips(folder, rng)
    else:
        for index in range(FILES):
            tunes = [sounds.tune(rng)[None] for _ in range(8)]
            media.write_audio(
                clips / f"{index}.flac", media.resample(tunes, 1, sounds.RATE, 44100), 44100, 1
            )
    return [f"data.train_data_dir={clips}", f"data.val_data_dir={clips}", *models]
