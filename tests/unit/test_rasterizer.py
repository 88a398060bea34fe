import importlib.util
import inspect
import io
import math
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation

from lib.errors import UserError
from lib.faces.rig import Rig
from lib.models.avatar import rasterizer, splat_torch
from lib.models.avatar.ellipses import nearest_first, project
from lib.models.avatar.gaussians import Gaussians, render, rotation_matrices, write_ply
from lib.models.avatar.rasterizer import choose_splatter, splat
from tests import jobs
from tests.splats import CAMERAS, image_and_gradients, scene
from tools.benchmarks.checks import check_splatter

SIZE = 12


def pixel_loop(means, covariances, opacities, colours, camera):
    fx, fy, cx, cy = (SIZE * camera).tolist()
    flat = []
    for n in means[:, 2].argsort():
        x, y, z = means[n]
        if z > 0.01:
            u = (x / z).clamp(-(cx + 0.15 * SIZE) / fx, (1.15 * SIZE - cx) / fx)
            v = (y / z).clamp(-(cy + 0.15 * SIZE) / fy, (1.15 * SIZE - cy) / fy)
            jacobian = torch.stack([fx / z, 0 * z, -fx * u / z, 0 * z, fy / z, -fy * v / z]).view(
                2, 3
            )
            covariance = jacobian @ covariances[n] @ jacobian.T + 0.3 * torch.eye(2)
            flat.append((torch.stack([fx * x / z + cx, fy * y / z + cy]), covariance.inverse(), n))
    pixels = []
    for row, column in np.ndindex(SIZE, SIZE):
        total, passed = torch.zeros(4, dtype=torch.float64), 1
        for centre, inverse, n in flat:
            d = torch.tensor([column + 0.5, row + 0.5]) - centre
            alpha = (opacities[n] * torch.exp(-d @ inverse @ d / 2)).clamp(max=0.999)
            if alpha >= 1 / 255:
                total = total + passed * alpha * F.pad(colours[n], (0, 1), value=1)
                passed = passed * (1 - alpha)
        pixels.append(total)
    return torch.stack(pixels).T.view(4, SIZE, SIZE)


@pytest.fixture(params=["one batch", "tile by tile"])
def every_path(request, monkeypatch):
    if request.param == "tile by tile":
        monkeypatch.setattr(splat_torch, "CPU_BATCH", 1)


@pytest.mark.parametrize("seed", range(2))
def test_image_and_gradients_match_a_float64_loop(seed, every_path):
    results, weights = [], torch.rand(2, 4, SIZE, SIZE)
    for dtype in (torch.float32, torch.float64):
        leaves = means, axes, opacities, colours = [
            x.to(dtype).requires_grad_() for x in scene(seed)
        ]
        inputs = means, axes @ axes.mT, opacities, colours, CAMERAS
        if dtype == torch.float32:
            image = splat(*inputs, SIZE)
        else:
            image = torch.stack([pixel_loop(*view) for view in zip(*inputs, strict=True)])
        results.append([image, *torch.autograd.grad((image * weights).sum(), leaves)])
    assert results[1][0][:, 3].mean() > 0.3
    for ours, exact in zip(*results, strict=True):
        torch.testing.assert_close(
            ours.double(), exact, rtol=0, atol=1e-4 * exact.abs().max().item()
        )


def dense(means, covariances, opacities, colours, cameras, size):
    """Every Gaussian at every pixel, with no tiles and autograd's gradients."""
    x, y, a, b, c = (row[..., None, None] for row in project(means, covariances, cameras, size))
    dx = torch.arange(size) + 0.5 - x
    dy = torch.arange(size)[:, None] + 0.5 - y
    opacities = (opacities * (means[..., 2] > 0.01))[..., None, None]
    alpha = opacities * torch.exp(-(a * dx**2 + 2 * b * dx * dy + c * dy**2) / 2)
    alpha = alpha.clamp(max=0.999) * (alpha >= 1 / 255)
    order = means[..., 2].argsort(stable=True)
    alpha = alpha.take_along_dim(order[..., None, None], 1)
    rgba = F.pad(colours, (0, 1), value=1).take_along_dim(order[..., None], 1)
    return torch.einsum("vnyx,vnc->vcyx", (1 - alpha).cumprod(1) / (1 - alpha) * alpha, rgba)


@pytest.mark.parametrize(("seed", "size"), list(enumerate([1, 3, 8, 13, 22, 31, 40])))
def test_tiles_lose_nothing_of_needles_and_dots(seed, size, monkeypatch):
    means, axes, opacities, colours = (x.double() for x in scene(seed, 150))
    gaussians = means, axes * torch.rand(2, 150, 1, 3) ** 3, opacities, colours
    monkeypatch.setattr(splat_torch, "CPU_BATCH", 300)
    monkeypatch.setattr(splat_torch, "KEPT_PAIRS", 700)
    ours = image_and_gradients(splat, gaussians, size)
    torch.testing.assert_close(ours, image_and_gradients(dense, gaussians, size))


def test_depths_are_sorted_as_floats_are():
    torch.manual_seed(0)
    depths = (torch.randn(3, 20_000).round(decimals=2) * 5).exp()  # many are equal
    assert torch.equal(nearest_first(depths), depths.argsort(stable=True))


def test_a_second_backward_pass_gives_the_same():
    means, axes, opacities, colours = scene(0)
    loss = splat(means.requires_grad_(), axes @ axes.mT, opacities, colours, CAMERAS, SIZE).sum()
    first = torch.autograd.grad(loss, means, retain_graph=True)
    assert torch.equal(*first, *torch.autograd.grad(loss, means))


def test_a_large_scene_keeps_under_a_byte_for_each_pixel_of_each_gaussian(monkeypatch):
    monkeypatch.setattr(splat_torch, "KEPT_PAIRS", 0)
    means, axes, opacities, colours = (x.requires_grad_() for x in scene(0, 100))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes), lambda x: x):
        splat(means, 1e3 * axes @ axes.mT, opacities, colours, CAMERAS, 64)  # each covers the view
    assert 0 < sum(kept) < 2 * 100 * 64**2


@pytest.mark.parametrize("shift", [(0, 0, -9), (99, 0, 0)])
def test_an_empty_view_gives_a_finite_loss(shift, every_path):
    means, axes, opacities, colours = (x.requires_grad_() for x in scene(0))
    image = splat(means + torch.tensor(shift), axes @ axes.mT, opacities, colours, CAMERAS, SIZE)
    (image - 1).abs().mean().backward()
    assert not image.any() and not means.grad.any() and not axes.grad.any()


def test_a_gaussian_that_is_not_a_number_does_not_crash_the_step(every_path):
    means, axes, opacities, colours = scene(0)
    means[0, 5], opacities[1, 6] = torch.nan, torch.nan
    assert splat(means, axes @ axes.mT, opacities, colours, CAMERAS, SIZE).shape == (
        2,
        4,
        SIZE,
        SIZE,
    )


def test_gsplat_is_asked_for_the_same_projection(monkeypatch):
    """Its kernels need a GPU; its signature and its PyTorch projection do not."""
    import gsplat
    from gsplat.cuda._torch_impl import _fully_fused_projection

    means, axes, opacities, colours = scene(0)
    stand_in = mock.Mock()
    stand_in.rasterization.return_value = *torch.zeros(2, 1, SIZE, SIZE, 4).split(3, -1), {}
    monkeypatch.setitem(sys.modules, "gsplat", stand_in)
    image = splat(means, axes @ axes.mT, opacities, colours, CAMERAS, SIZE, "gsplat")
    call = stand_in.rasterization.call_args
    given = inspect.signature(gsplat.rasterization).bind(*call.args, **call.kwargs).arguments
    names = "means", "covars", "viewmats", "Ks", "width", "height", "eps2d"
    _, centres, _, conics, _ = _fully_fused_projection(*(given[name] for name in names))
    x, y, *conic = project(means, axes @ axes.mT, CAMERAS, SIZE)
    assert image.shape == (2, 4, SIZE, SIZE)
    torch.testing.assert_close(torch.stack([x, y], -1)[:, 1:], centres[:, 0, 1:])
    torch.testing.assert_close(torch.stack(conic, -1)[:, 1:], conics[:, 0, 1:])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("splatter", ["triton", "gsplat"])
def test_on_a_gpu_the_kernels_agree_with_the_pytorch_splatter(splatter):
    assert rasterizer.disagreement(splatter, torch.device("cuda")) < rasterizer.MAX_DISAGREEMENT


GPU = torch.device("cuda")


@pytest.fixture
def fresh_choice():
    rasterizer._triton_works.cache_clear()
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)
    yield
    torch.use_deterministic_algorithms(was_deterministic, warn_only=warns)
    rasterizer._triton_works.cache_clear()


@pytest.fixture
def kernels(fresh_choice, monkeypatch):
    """Puts a function of the table in the place of Triton's, and the CPU in that of the GPU."""
    check = rasterizer.disagreement
    monkeypatch.setattr(rasterizer, "disagreement", lambda name, _: check(name, jobs.CPU, 2000))

    def install(fault):
        blend = mock.Mock(side_effect=lambda table, *rest: splat_torch.blend(fault(table), *rest))
        monkeypatch.setattr("lib.models.avatar.splat_triton", mock.Mock(blend=blend), raising=False)
        return blend

    return install


def test_auto_checks_triton_once_and_leaves_the_random_numbers_alone(kernels, capsys):
    blend = kernels(lambda table: table)
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert [choose_splatter(name, GPU) for name in ("auto", "triton")] == ["triton"] * 2
    assert blend.call_count == 1 and not capsys.readouterr().err
    assert torch.equal(state, torch.get_rng_state())
    assert choose_splatter("auto", jobs.CPU) == choose_splatter("torch", GPU) == "torch"
    torch.use_deterministic_algorithms(True)
    assert choose_splatter("auto", GPU) == "torch"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda table: table + 0.05 * torch.eye(9)[0, :, None, None], "differs"),  # pixels
        (lambda table: torch.cat([table[:3], table[3:4].detach(), table[4:]]), "differs"),
        (lambda table: table * math.nan, "differs"),
        (mock.Mock(side_effect=RuntimeError("no C compiler")), "no C compiler"),
    ],
)
def test_auto_falls_back_on_faulty_kernels_and_says_so(kernels, fault, words, capsys):
    kernels(fault)
    assert choose_splatter("auto", GPU) == "torch"
    assert words in capsys.readouterr().err
    with pytest.raises(UserError, match=r"model\.splatter"):
        choose_splatter("triton", GPU)
    assert not check_splatter("triton", GPU)["passed"]


def test_without_triton_installed_auto_falls_back(kernels, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "lib.models.avatar.splat_triton", raising=False)
    monkeypatch.delattr("lib.models.avatar.splat_triton", raising=False)
    spec = importlib.util.find_spec(rasterizer.__name__)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))  # it still imports
    assert choose_splatter("auto", GPU) == "torch"
    assert "ModuleNotFoundError" in capsys.readouterr().err


def random_head(count):
    torch.manual_seed(0)
    means, rotations = 0.1 * torch.randn(1, count, 3), F.normalize(torch.randn(1, count, 4), dim=-1)
    scales = torch.tensor([0.2, 0.02, 0.02]).expand(1, count, 3)
    return Gaussians(
        means, 0 * means, scales, rotations, torch.rand(1, count), torch.rand(1, count, 3)
    )


def test_quaternions_turn_as_scipys_do():
    quaternions = random_head(5).quaternions[0]
    expected = Rotation.from_quat(quaternions[:, [1, 2, 3, 0]].numpy()).as_matrix()
    assert np.abs(rotation_matrices(quaternions).numpy() - expected).max() < 1e-6


def test_gaussians_turn_with_their_joint():
    arrays = dict.fromkeys(Rig.__annotations__, np.zeros((6, 3)))
    rig = Rig(**arrays | {"expression_basis": np.zeros((1, 3, 1)), "skin": np.ones((6, 1))})
    joints = torch.tensor([[0.0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 1, 1]]).repeat(1, 2, 1, 1, 1)
    joints[0, 0, 0, :2, :2] = torch.eye(2)
    joints[0, 1, 0, :2, :2] = torch.tensor(
        Rotation.from_rotvec([0, 0, math.pi / 2]).as_matrix()[:2, :2]
    )
    upright, turned = render(
        random_head(6), rig, torch.zeros(1, 2, 1), joints, CAMERAS[[1, 1]][None], 32, "torch"
    )
    torch.testing.assert_close(turned, upright.rot90(-1, (1, 2)), atol=1e-4, rtol=0)


def test_the_ply_holds_what_gsplat_would_write(tmp_path):
    from gsplat import export_splats

    def columns(content):
        header, _, body = content.partition(b"end_header\n")
        lines = io.BytesIO(header).readlines()
        assert lines[:3] == [b"ply\n", b"format binary_little_endian 1.0\n", b"element vertex 9\n"]
        names = [line.split()[2].decode() for line in lines[3:]]
        return dict(zip(names, np.frombuffer(body, "<f4").reshape(9, -1).T, strict=True))

    write_ply(tmp_path / "a.ply", head := random_head(9))
    means, _, scales, rotations, opacities, colours = (x[0] for x in head[:6])
    base = (colours[:, None] - 0.5) / 0.28209479
    theirs = columns(
        export_splats(means, scales.log(), rotations, opacities.logit(), base, base[:, :0])
    )
    ours = columns((tmp_path / "a.ply").read_bytes())
    assert ours.keys() - theirs.keys() == {"nx", "ny", "nz"}
    for name, values in theirs.items():
        assert ours[name] == pytest.approx(values, abs=1e-5)
