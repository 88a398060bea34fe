import itertools
import os
import resource

import pytest
import torch
from torch import nn

from lib.checkpoint import Checkpoints, steps_to_keep
from lib.errors import UserError
from lib.optim import FiniteGuard, adamw_options, lr_at
from lib.schemas.common import Config, OptimizerConfig
from lib.weights import load_weights, read_file
from tests.jobs import saved_steps


@pytest.fixture
def cfg(tmp_path, one_rank):
    cfg = Config()
    cfg.data.train_output_dir = str(tmp_path)
    cfg.ckpt.save_ckpt_steps, cfg.ckpt.keep_last = 1, 2
    return cfg


def opened(cfg):
    checkpoints = Checkpoints(cfg, {"state_dict": nn.Linear(100, 100)}, 8, 1)
    return checkpoints, checkpoints.resume()


def test_pruning_spares_the_newest_the_best_and_what_it_did_not_write(cfg, tmp_path):
    checkpoints, _ = opened(cfg)
    (tmp_path / "checkpoints" / "checkpoint-0.pt").write_bytes(b"a user's copy")
    for step, error in enumerate([5, 1, 4, 3, 2], 999_997):
        checkpoints.update_best(step, error)
        checkpoints.save(step)
    checkpoints, step = opened(cfg)
    checkpoints.save(step + 1)
    assert saved_steps(tmp_path) == [0, 999_998, 1_000_001, 1_000_002]


@pytest.mark.parametrize("base", [2, 5])
def test_tiers_thin_out_with_age(base):
    kept = set()
    for step in range(10, 30_001, 10):
        kept = steps_to_keep(kept | {step}, 1, base, 10)
    steps = sorted(kept)
    assert steps[-base:] == list(range(30_010 - 10 * base, 30_001, 10))
    assert len(steps) < 25 and steps[0] < 15_000
    for earlier, later in itertools.pairwise(steps):
        assert later - earlier <= 30_000 - earlier


def test_a_full_disk_loses_no_checkpoint(cfg, tmp_path):
    checkpoints, _ = opened(cfg)
    checkpoints.save(1)
    checkpoints.save(2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"cannot save .*checkpoint-3.pt.*File too large"):
            checkpoints.save(3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["checkpoint-1.pt", "checkpoint-2.pt"]
    assert opened(cfg)[1] == 2


def test_a_checkpoint_never_runs_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": Trap()}, tmp_path / "model.pt")
    with pytest.raises(UserError, match="could run code"):
        read_file(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_loading_is_strict_but_for_listed_names():
    ours, theirs = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, n)) for n in (3, 4))
    with pytest.raises(UserError, match=r"1.weight: \(4, 2\) there, \(3, 2\) here"):
        load_weights(ours, theirs.state_dict(), "file", ["1.bias"])
    load_weights(ours, theirs.state_dict(), "file", ["1.*"])
    assert torch.equal(ours[0].weight, theirs[0].weight)


def test_a_non_finite_step_changes_nothing_and_too_many_end_the_run():
    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.AdamW([weight], **adamw_options(OptimizerConfig()))
    running_sum = torch.zeros(())
    guard = FiniteGuard(2, [optimizer], [running_sum])

    def step(gradient):
        before, weight.grad = weight.clone(), torch.full((3,), gradient)
        running_sum.add_(gradient)
        guard.allows_step(weight.grad.norm())
        optimizer.step()
        return not torch.equal(weight, before)

    assert [step(g) for g in (1.0, torch.nan, 1.0, torch.inf)] == [True, False, True, False]
    assert optimizer.state[weight]["step"] == running_sum == 2 and weight.isfinite().all()
    assert guard.report() == {"train/skipped_steps": 2}
    step(torch.nan)
    with pytest.raises(UserError, match="2 steps in a row"):
        guard.report()


def test_the_rate_follows_torchs_cosine_after_a_linear_warm_up():
    cfg = OptimizerConfig(lr=1.0, warmup_steps=4, decay_steps=24, final_lr_ratio=0.1)
    assert [lr_at(step, cfg) for step in (1, 2, 99)] == pytest.approx([0.25, 0.5, 0.1])
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, 0.1)
    for step in range(4, 25):
        assert lr_at(step, cfg) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


def test_a_resume_in_another_memory_layout_takes_the_same_step(cfg):
    def stepped(layout, save):
        torch.manual_seed(0)
        conv = nn.Conv2d(3, 4, 3).to(memory_format=layout)
        optimizer = torch.optim.AdamW(conv.parameters(), **adamw_options(cfg.optimizer))
        checkpoints = Checkpoints(cfg, {"state_dict": conv, "optimizer": optimizer}, 8, 1)
        checkpoints.resume()
        conv(torch.randn(2, 3, 5, 5)).square().sum().backward()
        optimizer.step()
        if save:
            checkpoints.save(1)
        return conv.weight

    stepped(torch.channels_last, save=True)
    same, other = (
        stepped(layout, False) for layout in (torch.channels_last, torch.contiguous_format)
    )
    torch.testing.assert_close(same, other, atol=1e-7, rtol=0)


def test_two_optimizers_skip_together_under_the_scaler():
    weights, scaler = [nn.Parameter(torch.ones(1)) for _ in range(2)], torch.GradScaler("cpu")
    optimizers = [torch.optim.AdamW([w], **adamw_options(OptimizerConfig())) for w in weights]
    guard = FiniteGuard(9, optimizers)
    scaler.scale(weights[0] + torch.inf * weights[1]).backward()
    for optimizer in optimizers:
        scaler.unscale_(optimizer)
    guard.allows_step(
        nn.utils.clip_grad_norm_(weights[0], 1) + nn.utils.clip_grad_norm_(weights[1], 1)
    )
    for optimizer in optimizers:
        scaler.step(optimizer)
    assert weights == [1, 1]
