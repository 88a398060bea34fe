"""A tiny Wan learns three motions whole and a fourth by LoRA, judged in diffusers' own pipeline."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lib import media
from tests import jobs
from tests.clips import stock_pipeline, stock_video, write_wan

SHAPE = FRAMES, SIZE, _ = 9, 16, 16
TRAVEL = 4  # pixels
BACKGROUND = 30
COLOURS = {"red": (220, 50, 40), "green": (60, 210, 80), "blue": (60, 110, 230)}
MOTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
KNOWN = ["left", "right", "up"]
SEEDS = 8


def ball(rng, colour, motion):
    """uint8 [T, H, W, 3]"""
    path = np.linspace(0, TRAVEL, FRAMES)[:, None] * MOTIONS[motion]
    x, y = (SIZE / 2 + rng.uniform(-1, 1, 2) + path).T[..., None, None]
    rows, columns = np.mgrid[:SIZE, :SIZE] + 0.5
    cover = np.clip(3.5 - np.hypot(columns - x, rows - y), 0, 1)[..., None]
    return (BACKGROUND + cover * (np.array(COLOURS[colour]) - BACKGROUND)).astype(np.uint8)


def read_back(video):
    """The colour and the motion in frames [T, 3, H, W]; no motion below half the travel."""
    weights = (video.amax(1) - 0.4).clamp(min=0) + 1e-9
    weights /= weights.sum((1, 2), keepdim=True)
    centres = torch.stack([weights.sum(axis) @ torch.arange(float(SIZE)) for axis in (1, 2)], 1)
    moved = (centres[-1] - centres[0]).numpy()
    motion = max(MOTIONS, key=lambda name: moved @ MOTIONS[name])
    colour = list(COLOURS)[(video * weights[:, None]).sum((0, 2, 3)).argmax()]
    return colour, motion if moved @ MOTIONS[motion] > TRAVEL / 2 else "none"


def trained_vae(rng, steps=600):
    """It sees every motion, as a real one would have."""
    from diffusers import AutoencoderKLWan

    def pixels(count):
        kinds = zip(rng.choice(list(COLOURS), count), rng.choice(list(MOTIONS), count), strict=True)
        clips = torch.tensor(np.stack([ball(rng, *kind) for kind in kinds]))
        return clips.permute(0, 4, 1, 2, 3) / 127.5 - 1

    torch.manual_seed(0)
    strides = {"temperal_downsample": [True, True], "scale_factor_spatial": 4}
    vae = AutoencoderKLWan(base_dim=8, z_dim=8, dim_mult=[1, 2, 2], num_res_blocks=1, **strides)
    optimizer = torch.optim.Adam(vae.parameters(), 5e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        batch = pixels(3)
        F.mse_loss(vae.decode(vae.encode(batch).latent_dist.mean).sample, batch).backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        std, mean = torch.std_mean(vae.encode(pixels(32)).latent_dist.mean, (0, 2, 3, 4))
        vae.quant_conv.weight[len(mean) :] = 0
        vae.quant_conv.bias[len(mean) :] = 2 * (0.01 * std).log()  # its log variance
    vae.register_to_config(latents_mean=mean.tolist(), latents_std=std.tolist())
    return vae


def train(root, name, pretrained, kinds, steps, *settings):
    """The shipped LoRA config, on new clips of these colours and motions. Gives the export."""
    rng = np.random.default_rng(1)
    for split, count in (("train", 12), ("val", 1)):
        for (colour, motion), index in itertools.product(kinds, range(count)):
            path = root / name / split / f"{colour}-{motion}-{index}.mp4"
            media.write_video(path, ball(rng, colour, motion), 16)
            path.with_suffix(".txt").write_text(f"a {colour} ball moves {motion}")
    tiny = f"""model.gradient_checkpointing=false encoders.max_tokens=8 data.num_workers=0
        data.num_frames={FRAMES} data.height={SIZE} data.width={SIZE} data.batch_size=8
        optimizer.warmup_steps=20 optimizer.decay_steps={steps} run.max_train_steps={steps}
        run.validation_steps={steps} ckpt.save_ckpt_steps={steps} sample.guidance=2"""
    jobs.python(
        jobs.ROOT / "train_dit.py",
        f"--config_path={jobs.ROOT}/configs/dit/wan_1.3b_lora.yaml",
        f"model.pretrained={pretrained}",
        *(f"data.{split}_data_dir={root / name / split}" for split in ("train", "val")),
        f"data.train_output_dir={root / name / 'run'}",
        *tiny.split(),
        *settings,
        timeout=3000,
    )
    return root / name / "run/export"


def share_right(pipeline, kinds):
    right = []
    for (colour, motion), seed in itertools.product(kinds, range(SEEDS)):
        video = stock_video(pipeline, f"a {colour} ball moves {motion}", seed, SHAPE, 12, 2)
        right.append(read_back(video) == (colour, motion))
    print(f"{sum(right)} of {len(right)} right for {kinds}")
    return np.mean(right)


@pytest.mark.soak
def test_a_lora_teaches_a_new_motion_that_the_stock_pipeline_shows(tmp_path):
    from diffusers import WanTransformer3DModel

    rng = np.random.default_rng(0)
    for kind in itertools.product(COLOURS, MOTIONS):
        assert read_back(torch.tensor(ball(rng, *kind)).permute(0, 3, 1, 2) / 255) == kind
    sizes = {"attention_head_dim": 24, "ffn_dim": 128}
    untrained = write_wan(tmp_path / "untrained", trained_vae(rng), text_gain=1, **sizes)

    known = list(itertools.product(COLOURS, KNOWN))
    whole = train(tmp_path, "whole", untrained, known, 1500, "lora.rank=0", "optimizer.lr=4e-3")
    pipeline = stock_pipeline(untrained, transformer=WanTransformer3DModel.from_pretrained(whole))
    pipeline.save_pretrained(tmp_path / "base")
    new = [(colour, "down") for colour in COLOURS]
    assert share_right(pipeline, known) >= 0.8
    assert share_right(pipeline, new) <= 0.1

    # No clip shows a blue ball going down.
    lora = train(
        tmp_path, "lora", tmp_path / "base", new[:2], 300, "lora.rank=4", "optimizer.lr=3e-3"
    )
    pipeline.load_lora_weights(lora)
    assert share_right(pipeline, new[:2]) >= 0.85
    share_right(pipeline, new[2:])
