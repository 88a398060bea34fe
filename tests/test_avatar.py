import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from lib import media
from lib.config import read_config
from lib.datasets.heads import open_heads
from lib.faces.geometry import CAMERA, lift, project, unpose
from lib.faces.heads import keep_component, read_crop, read_track
from lib.losses.pictures import LPIPS, psnr, ssim, vgg_features
from lib.rigs.landmarks import describe, fit_rig
from lib.schemas.avatar import AvatarConfig, AvatarLossConfig, RigConfig
from tests import jobs
from tests.test_media import SENTENCE, lag
from tools.demo import heads

pytestmark = pytest.mark.xdist_group("avatar")


@pytest.fixture(scope="module")
def vgg(tmp_path_factory):
    """Random weights, in the layout of the real file."""
    torch.manual_seed(0)
    folder, features = tmp_path_factory.mktemp("vgg"), vgg_features()
    for parameter in features.parameters():
        torch.nn.init.kaiming_normal_(parameter) if parameter.dim() > 1 else parameter.data.zero_()
    save_file(features.state_dict(prefix="features."), folder / "model.safetensors")
    return folder


def test_a_planted_pose_is_found_and_reprojects_exactly():
    _, landmarks = heads.talking_head(np.random.default_rng(0), 16)
    faces = lift(landmarks)
    assert np.abs(project(faces, CAMERA) - landmarks[..., :2]).max() < 1e-9
    shape = unpose(faces, faces[0] - faces[0].mean(0))[0][0]
    turn = Rotation.from_rotvec([0.2, -0.5, 0.1]).as_matrix()
    shapes, poses = unpose(1.3 * (shape @ turn.T + (0.1, 0, 0.8))[None], shape)
    assert np.abs(shapes - shape).max() < 1e-9
    assert np.abs(poses[0] - np.column_stack([turn, (0.1, 0, 0.8)])).max() < 1e-9


def test_the_rig_puts_a_held_out_face_where_the_tracker_saw_it():
    rng = np.random.default_rng(0)
    *clips, held_out = (lift(heads.talking_head(rng, 16)[1]) for _ in range(5))
    rig = fit_rig(clips, heads.triangles(), RigConfig(points=500, expressions=8))
    neutrals, expressions, poses = describe(rig, held_out)

    def error(shown):
        shapes = neutrals[0] + np.tensordot(shown, rig.expression_basis.numpy(), (1, 2))
        points = shapes @ poses[:, :, :3].swapaxes(1, 2) + poses[:, None, :, 3]
        return 512 * np.abs(project(points, CAMERA) - project(held_out, CAMERA)).mean()

    assert len(rig.mix) == 500 and error(expressions) < 0.1 and error(0 * expressions) > 0.3


def test_the_rig_ignores_validation_data_and_targets_are_not_the_source(trainers):
    data, rigs = trainers("avatar").data, []
    for split in ("train", "val"):
        folders = [f"data.train_data_dir={data}/train", f"data.val_data_dir={data}/{split}"]
        rig, _, val_set = open_heads(
            read_config(AvatarConfig, jobs.ROOT / "configs/avatar/demo.yaml", folders), 1
        )
        rigs.append(rig.state_dict())
    torch.testing.assert_close(*rigs, rtol=0, atol=0)
    for seed in range(50):
        assert len(set(val_set.choose("clip", 5, np.random.default_rng(seed))[0])) == 5


def test_the_matte_keeps_only_the_person_with_the_face():
    matte = np.array([[0.9, 0.3, 0, 1, 1]])
    assert keep_component(matte, 0, 0).tolist() == [[0.9, 0.3, 0, 0, 0]]


def test_a_weight_follows_its_schedule():
    assert [AvatarLossConfig().at(step)["mask"] for step in (0, 5000, 20000)] == [1, 0.75, 0.5]


def test_psnr_and_ssim_match_slow_versions():
    torch.manual_seed(0)
    a = torch.rand(1, 3, 20, 20)
    b = (a + 0.2 * torch.randn_like(a)).clamp(0, 1)
    inside = (a - b)[..., 10:20, 5:10].square().mean()
    assert psnr(a, b, torch.tensor([[0.25, 0.5, 0.5, 1]])).item() == pytest.approx(
        -10 * np.log10(inside.item())
    )

    def blur(x):
        return gaussian_filter(x.double().numpy(), (0, 0, 1.5, 1.5), radius=5)[..., 5:-5, 5:-5]

    ma, mb = blur(a), blur(b)
    va, vb, both = blur(a * a) - ma**2, blur(b * b) - mb**2, blur(a * b) - ma * mb
    expected = (
        (2 * ma * mb + 1e-4) * (2 * both + 9e-4) / ((ma**2 + mb**2 + 1e-4) * (va + vb + 9e-4))
    )
    assert ssim(a, b).item() == pytest.approx(expected.mean(), rel=1e-4)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_lpips_matches_its_authors_package(vgg):
    import lpips

    ours, theirs = LPIPS(str(vgg)), lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)
    for mine, other in zip(ours.features.parameters(), theirs.net.parameters(), strict=True):
        other.data.copy_(mine)
    a, b = torch.rand(2, 2, 3, 32, 32)
    torch.testing.assert_close(
        ours(a, b), theirs(a, b, normalize=True).flatten(), rtol=1e-4, atol=0
    )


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
    Image.fromarray(np.rot90(media.read_picture(video))).save(tmp_path / "phone.jpg", exif=exif)
    out, ply, export = tmp_path / "talk.mp4", tmp_path / "head.ply", tmp_path / "run/export"
    jobs.tool("animate", export, tmp_path / "phone.jpg", video, "--out", out, "--ply", ply, *models)
    frames = np.stack(list(media.read_frames(out, 25))).astype(float)
    assert frames.shape == (75, 32, 32, 3) and frames.std(0).max() > 3
    head, corner = frames[0, 12:20, 12:20].mean((0, 1)), frames[0, 0, 0]
    assert head[0] > head[2] + 5 and corner.min() > 240  # skin, on white
    assert lag(*(media.read_soundtrack(path, 8000, 6000, 8000) for path in (out, video))) == 0
    assert b"element vertex 300" in ply.read_bytes()

    media.write_picture(tmp_path / "wall.png", np.zeros((64, 64, 3), np.uint8))
    done = jobs.tool("animate", export, tmp_path / "wall.png", "--out", out, *models, check=False)
    jobs.assert_refused(done, "wall.png: no face found")
