import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from lib import media
from lib.config import read_config
from lib.datasets.avatar import build_rig, open_heads
from lib.faces.clips import read_crop, read_track
from lib.faces.geometry import CAMERA, project
from lib.schemas.avatar import AvatarConfig
from tests import jobs
from tests.unit.test_media import SENTENCE, lag

pytestmark = pytest.mark.xdist_group("avatar")


def test_the_rig_ignores_validation_data_and_targets_are_not_the_source(trainers):
    data, rigs = trainers("avatar").data, []
    for split in ("train", "val"):
        folders = [f"data.train_data_dir={data}/train", f"data.val_data_dir={data}/{split}"]
        cfg = read_config(AvatarConfig, jobs.ROOT / "configs/avatar/demo.yaml", folders)
        rig = build_rig(cfg)
        val_set = open_heads(cfg, "val", rig)
        rigs.append(rig.state_dict())
    torch.testing.assert_close(*rigs, rtol=0, atol=0)
    for seed in range(50):
        assert len(set(val_set.choose("clip", 5, np.random.default_rng(seed))[0])) == 5


def test_joint_attention_a_frozen_encoder_checkpointing_and_lpips(trainers, vgg, tmp_path):
    overrides = """model.attention=joint model.sample_photo=false model.train_encoder=false
        model.gradient_checkpointing=true loss.lpips=1 run.max_train_steps=8"""
    trainers("avatar").train(tmp_path, f"model.vgg={vgg}", *overrides.split())
    losses, (early, late) = (
        jobs.metrics(tmp_path, "train/lpips"),
        (jobs.checkpoint(tmp_path, n)["state_dict"] for n in (4, 8)),
    )
    assert losses[-1] < losses[0] and jobs.metrics(tmp_path, "val/lpips")[0] > 0
    moved = {name.partition(".")[0] for name in early if not torch.equal(early[name], late[name])}
    assert moved == {"fuse", "query", "point_embedding", "blocks", "norm", "head"}


def test_from_a_real_video_to_a_talking_photo(shared, trainers, tmp_path):
    models, video = ("--models", shared / "models"), shared / SENTENCE
    (tmp_path / "raw").mkdir()
    shutil.copy(shared / "data/awkward/made/face_rotation_tag.mp4", tmp_path / "raw/a.mp4")
    shutil.copy(shared / "data/awkward/found/h265_10bits.mp4", tmp_path / "raw/b.mp4")
    done = jobs.tool(
        "prepare_heads", tmp_path / "raw", tmp_path / "heads", *models, "--size", 64, "--workers", 1
    )
    assert "1 clips from 1 videos" in done.stdout and "b.mp4: no face found" in done.stdout
    track = str(tmp_path / "heads/a.mp4.000.npz")
    matte, pixels = (
        read_crop(track, 40, 64)[..., 3],
        (64 * project(read_track(track)[0][40], CAMERA)).astype(int),
    )
    assert matte[pixels[:, 1], pixels[:, 0]].mean() > 240 and matte[:4, :4].max() < 20

    data = f"data.train_data_dir={tmp_path}/heads", f"data.val_data_dir={tmp_path}/heads"
    trainers("avatar").train(tmp_path / "run", *data, "run.max_train_steps=20")
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(media.read_image(video))).save(tmp_path / "phone.jpg", exif=exif)
    out, ply, export = tmp_path / "talk.mp4", tmp_path / "head.ply", tmp_path / "run/export"
    jobs.tool("animate", export, tmp_path / "phone.jpg", video, "--out", out, "--ply", ply, *models)
    frames = np.stack(list(media.read_frames(out, 25))).astype(float)
    assert frames.shape == (75, 32, 32, 3) and frames.std(0).max() > 3
    head, corner = frames[0, 12:20, 12:20].mean((0, 1)), frames[0, 0, 0]
    assert head[0] > head[2] + 5 and corner.min() > 240  # skin, on white
    assert lag(*(media.read_soundtrack(path, 8000, 6000, 8000) for path in (out, video))) == 0
    assert b"element vertex 300" in ply.read_bytes()

    media.write_image(tmp_path / "wall.png", np.zeros((64, 64, 3), np.uint8))
    done = jobs.tool("animate", export, tmp_path / "wall.png", "--out", out, *models, check=False)
    jobs.assert_refused(done, "wall.png: no face found")
