import contextlib
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, default_collate

from lib import media
from lib.config import read_config
from lib.datasets.base import StepBatches
from lib.datasets.videos import CaptionedClips, use_cache
from lib.losses.diffusion import make_objective
from lib.metrics import MetricsLog
from lib.models.stdit import Sizes, STDiT, init_stdit
from lib.models.video_encoders import Encoders
from lib.models.video_sampling import sample_latents
from lib.schemas.dit import SCHEDULERS, DiTConfig, STDiTConfig
from tests import jobs
from tests.jobs import SAVE_STEPS, STEPS

pytestmark = pytest.mark.xdist_group("dit")
CPU = torch.device("cpu")

# Ranks and settings; all have the unbroken DDP run's global batch of 4.
LAYOUTS = {
    "one rank, no cache": (1, "data.batch_size=4 encoders.cache=false"),
    "fsdp": (2, "parallel.fsdp=true data.batch_size=1 data.gradient_accumulation_steps=2"),
    "sequence": (2, "parallel.sequence=2 data.batch_size=4 encoders.cache=false"),
    "both": (4, "parallel.fsdp=true parallel.sequence=2 model.gradient_checkpointing=true"),
}


@pytest.fixture
def cfg(trainers, tmp_path):
    with contextlib.chdir(tmp_path):
        shutil.copytree(trainers("dit").data, "data/demo/dit")
        yield read_config(DiTConfig, jobs.ROOT / "configs/dit/demo.yaml")


def assert_each_close(ours, theirs, scale=None):
    """Tensor by tensor, so that a fault in a small one does not hide behind a large one."""
    ours, theirs, scale = map(jobs.tensors, (ours, theirs, scale or theirs))
    assert ours.keys() == theirs.keys()
    for name in theirs:
        assert (ours[name] - theirs[name]).norm() <= 1e-3 * scale[name].norm() + 1e-8, name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_goes_on_alike_in_every_layout(trainers, tmp_path, layout):
    trainer, (ranks, overrides) = trainers("dit"), LAYOUTS[layout]
    captions = (trainer.data / "train.csv").read_text().splitlines()
    assert len({len(line.split()) for line in captions}) > 1
    source = trainer.unbroken / "checkpoints" / f"checkpoint-{STEPS - SAVE_STEPS}.pt"
    trainer.train(tmp_path, f"ckpt.resume_ckpt_path={source}", *overrides.split(), ranks=ranks)

    ours, theirs = jobs.checkpoint(tmp_path, STEPS), jobs.checkpoint(trainer.unbroken, STEPS)
    assert_each_close(ours["optimizer"], theirs["optimizer"])  # every parameter's gradients
    assert_each_close(ours["ema"], theirs["ema"])
    for key in ("train/grad_norm", "val/loss"):
        expected = jobs.metrics(trainer.unbroken, key)[-SAVE_STEPS:]
        assert jobs.metrics(tmp_path, key) == pytest.approx(expected, rel=1e-4)


def test_fsdp_trains_only_the_temporal_layers_in_fp16_and_ddp_resumes_it(trainers, tmp_path):
    trainer = trainers("dit")
    start = f"ckpt.init_from={trainer.unbroken}/export", "model.train_only_temporal=true"
    sharded = "parallel.fsdp=true", "run.dtype=fp16", "run.max_train_steps=3"
    trainer.train(tmp_path, *start, *sharded, ranks=2)
    trainer.train(tmp_path, *start, "data.batch_size=4", "run.max_train_steps=4")
    before, after = jobs.checkpoint(trainer.unbroken, STEPS)["ema"], jobs.checkpoint(tmp_path, 3)
    moved = [name for name in before if not torch.equal(before[name], after["state_dict"][name])]
    assert moved == [name for name in before if "attn_temp" in name]
    assert jobs.metrics(tmp_path, "step") == [1, 2, 3, 4]


def test_ranks_draw_their_own_noise_unless_they_share_a_clip(cfg):
    encoders = Encoders(cfg, CPU, torch.float32)

    def first_item(data_rank, part):
        clips = CaptionedClips(cfg, "train", encoders, part=part)
        return clips[next(iter(StepBatches(DistributedSampler(clips, 2, data_rank), 1, 1)))[0]]

    first, second = first_item(0, (0, 1)), first_item(1, (0, 1))
    assert (first["noise"] - second["noise"]).std() > 1 and first["quantile"] != second["quantile"]
    halves = [first_item(0, (number, 2))["noise"] for number in range(2)]
    assert torch.equal(torch.cat(halves, 1), first["noise"])


def test_the_cache_equals_the_encoders_and_is_never_stale(cfg, one_rank, tmp_path):
    folder = tmp_path / "data/demo/dit"
    media.write_picture(folder / "still.png", media.read_picture(folder / "train/001.mp4")[:20])
    (folder / "train.csv").write_text("train/000.mp4,a red ball\nstill.png,a ball\nabsent.mp4,a")
    cfg.data.num_val_samples, cfg.data.num_frames = 1, 2

    def entries_after_checking():
        encoders = Encoders(cfg, CPU, torch.float32)
        plain, cached, val = (CaptionedClips(cfg, s, encoders) for s in ("train", "train", "val"))
        use_cache(cfg, cached, val)
        keys = [(index, seed) for index in range(3) for seed in range(4)]
        batch = default_collate([cached[key] for key in keys])
        latents, text = encoders.inputs(batch)
        assert not {"vae", "t5"} & vars(encoders).keys()
        expected = encoders.inputs(default_collate([plain[key] for key in keys]))
        torch.testing.assert_close(latents, expected[0], atol=1e-3, rtol=0)
        torch.testing.assert_close(text[batch["mask"]], expected[1][batch["mask"]])
        return {path: path.stat().st_mtime_ns for path in cached.cache.folder.glob("*/*")}

    assert entries_after_checking() == entries_after_checking()
    shutil.copy(folder / "train/002.mp4", folder / "train/000.mp4")
    entries_after_checking()
    cfg.data.flip, cfg.data.frame_interval, cfg.encoders.normalise_text = True, 2, False
    entries_after_checking()
    vae = Encoders(cfg, CPU, torch.float32).vae
    vae.quant_conv.bias += 1
    vae.save_pretrained(cfg.encoders.vae)
    entries_after_checking()


def random_stdit(latent=(4, 2, 4, 4)):
    model = STDiT(STDiTConfig(16, 2, 2), Sizes(latent, (5, 8)))
    for parameter in model.requires_grad_(False).parameters():
        parameter.normal_(0, 0.2)
    return model


def test_padding_and_a_dropped_captions_length_have_no_effect():
    model, mask = random_stdit(), torch.arange(5) < torch.tensor([[2], [4]])
    latents, text = torch.randn(1, 4, 2, 4, 4).expand(2, -1, -1, -1, -1), torch.randn(2, 5, 8)
    times, yes = torch.tensor([500, 500]), torch.tensor([True, True])
    torch.testing.assert_close(*model(latents, times, text, mask, yes))
    output = model(latents, times, text, mask, ~yes)
    torch.testing.assert_close(output, model(latents, times, text * mask[..., None], mask, ~yes))
    assert not torch.allclose(*output)


def test_init_from_another_size_and_from_pixart(tmp_path):
    source = random_stdit().state_dict()
    torch.save(source, tmp_path / "open_sora.pth")
    init_stdit(larger := random_stdit((4, 6, 8, 4)), str(tmp_path / "open_sora.pth"), [])
    assert torch.equal(larger.blocks[1].attn_temp.qkv.bias, source["blocks.1.attn_temp.qkv.bias"])

    pixart = {name: tensor for name, tensor in source.items() if "temp" not in name}
    pixart["x_embedder.proj.weight"] = source["x_embedder.proj.weight"][:, :, 0]
    torch.save({"state_dict": pixart}, tmp_path / "pixart.pth")
    init_stdit(model := STDiT(larger.cfg, larger.sizes), str(tmp_path / "pixart.pth"), [])
    caption = torch.tensor([9]), torch.randn(1, 5, 8), torch.ones(1, 5) > 0, torch.tensor([False])
    output = model(torch.randn(1, 4, 1, 8, 4).expand(-1, -1, 6, -1, -1), *caption)
    assert output.std() > 0.1 and output.std(2).max() < 1e-5  # still a model of single pictures


@pytest.mark.parametrize(("kind", "name"), [(k, n) for k in SCHEDULERS for n in SCHEDULERS[k]])
def test_each_scheduler_inverts_the_objective_and_guides_all_channels(cfg, kind, name):
    """A perfect model of data that is always 3 with its caption, and 1 without."""
    cfg.diffusion.kind, cfg.sample.scheduler, cfg.sample.guidance = kind, name, 2
    encoders, objective = Encoders(cfg, CPU, torch.float32), make_objective(cfg.diffusion, CPU)

    def perfect(noisy, timesteps, text, mask, dropped):
        data = torch.where(dropped, 1.0, 3.0).view(2, 1, 1, 1, 1).expand_as(noisy)
        signal = objective.add_noise(data, 0 * data, timesteps)
        noise = (noisy - signal) / objective.add_noise(0 * data, data / data, timesteps)
        return torch.cat([noise - data if kind == "flow" else noise, -data / data], 1)

    perfect.sizes = encoders.sizes
    assert (sample_latents(perfect, encoders, cfg, "a ball", 0) - 5).abs().max() < 0.05


def test_sample_video_repeats_the_runs_own_sample(trainers, tmp_path):
    run = trainers("dit").unbroken
    samples = run / "samples" / f"step-{STEPS}"
    prompts = [(samples / f"{number}.txt").read_text() for number in range(2)]
    (tmp_path / "p.txt").write_text("\n\n".join(prompts), encoding="utf-8-sig", newline="\r\n")
    jobs.tool(
        "sample_video", run / "export", "--prompts", tmp_path / "p.txt", "--out", tmp_path / "v.mp4"
    )
    ours, theirs, other = (
        np.stack(list(media.read_frames(path, 4)))
        for path in (tmp_path / "v-001.mp4", samples / "1.mp4", samples / "0.mp4")
    )
    assert ours.shape == (4, 32, 32, 3) and np.array_equal(ours, theirs) and (ours != other).any()


def test_wandb_gets_each_row_and_one_run_across_a_resume(cfg, one_rank, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock())
    wandb.init.return_value.id = "abc"
    cfg.run.wandb_project, cfg.data.train_output_dir = "videos", str(tmp_path)
    for step in (1, 2):
        log = MetricsLog(cfg, step - 1, 1, CPU)
        log.write(step, {"train/loss": 0.5})
        log.close()
    assert [call.kwargs["id"] for call in wandb.init.call_args_list] == [None, "abc"]
    wandb.init.return_value.log.assert_called_with({"step": 2, "train/loss": 0.5})
