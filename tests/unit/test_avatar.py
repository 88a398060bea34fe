import tracemalloc

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from lib.datasets import avatar
from lib.faces.clips import keep_component
from lib.faces.geometry import CAMERA, project, unpose, unproject
from lib.faces.landmark_rig import fit_expressions, fit_rig
from lib.models.avatar.losses import LPIPS, psnr, ssim
from lib.schemas.avatar import AvatarConfig, AvatarLossConfig, RigConfig
from tools.demo import heads


def test_a_planted_pose_is_found_and_reprojects_exactly():
    _, landmarks = heads.talking_head(np.random.default_rng(0), 16)
    faces = unproject(landmarks)
    assert np.abs(project(faces, CAMERA) - landmarks[..., :2]).max() < 1e-9
    shape = unpose(faces, faces[0] - faces[0].mean(0))[0][0]
    turn = Rotation.from_rotvec([0.2, -0.5, 0.1]).as_matrix()
    shapes, poses = unpose(1.3 * (shape @ turn.T + (0.1, 0, 0.8))[None], shape)
    assert np.abs(shapes - shape).max() < 1e-9
    assert np.abs(poses[0] - np.column_stack([turn, (0.1, 0, 0.8)])).max() < 1e-9


def test_the_rig_puts_a_held_out_face_where_the_tracker_saw_it():
    rng = np.random.default_rng(0)
    *clips, held_out = (unproject(heads.talking_head(rng, 16)[1]) for _ in range(5))
    rig = fit_rig(clips, heads.triangles(), RigConfig(points=500, expressions=8))
    neutrals, expressions, poses = fit_expressions(rig, held_out)

    def error(shown):
        shapes = neutrals[0] + np.tensordot(shown, rig.expression_basis.numpy(), (1, 2))
        points = shapes @ poses[:, :, :3].swapaxes(1, 2) + poses[:, None, :, 3]
        return 512 * np.abs(project(points, CAMERA) - project(held_out, CAMERA)).mean()

    assert len(rig.mix) == 500 and error(expressions) < 0.1 and error(0 * expressions) > 0.3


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


def test_fitting_the_rig_holds_little_of_each_clip(monkeypatch):
    clip = unproject(heads.talking_head(np.random.default_rng(0), 16)[1]).repeat(200, 0)
    monkeypatch.setattr(avatar, "list_split", lambda *_: ["clip"] * 16)
    monkeypatch.setattr(avatar, "read_track", lambda _: (clip.copy(), heads.triangles()))
    tracemalloc.start()
    avatar.build_rig(AvatarConfig(rig=RigConfig(points=200)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * clip.nbytes
