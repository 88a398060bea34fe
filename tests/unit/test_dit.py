import contextlib
import shutil
import sys
from unittest import mock

import pytest
import torch
from torch.utils.data import DistributedSampler, default_collate

from lib import media
from lib.config import read_config
from lib.datasets.base import ResumableBatchSampler
from lib.datasets.dit import CaptionedClips, use_cache
from lib.metrics import MetricsLog
from lib.models.dit.diffusion import make_objective
from lib.models.dit.encoders import Encoders
from lib.models.dit.formats import init_stdit
from lib.models.dit.sampling import sample_latents
from lib.models.dit.stdit import Sizes, STDiT
from lib.schemas.dit import SCHEDULERS, DiTConfig, STDiTConfig
from tests import jobs

CPU = torch.device("cpu")


@pytest.fixture
def cfg(trainers, tmp_path):
    with contextlib.chdir(tmp_path):
        shutil.copytree(trainers("dit").data, "data/demo/dit")
        yield read_config(DiTConfig, jobs.ROOT / "configs/dit/demo.yaml")


def test_ranks_draw_their_own_noise_unless_they_share_a_clip(cfg):
    encoders = Encoders(cfg, CPU, torch.float32)

    def first_item(data_rank, part):
        clips = CaptionedClips(cfg, "train", encoders, part=part)
        return clips[
            next(iter(ResumableBatchSampler(DistributedSampler(clips, 2, data_rank), 1, 1)))[0]
        ]

    first, second = first_item(0, (0, 1)), first_item(1, (0, 1))
    assert (first["noise"] - second["noise"]).std() > 1 and first["quantile"] != second["quantile"]
    halves = [first_item(0, (number, 2))["noise"] for number in range(2)]
    assert torch.equal(torch.cat(halves, 1), first["noise"])


def test_the_cache_equals_the_encoders_and_is_never_stale(cfg, one_rank, tmp_path):
    folder = tmp_path / "data/demo/dit"
    media.write_image(folder / "still.png", media.read_image(folder / "train/001.mp4")[:20])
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
    assert output.std() > 0.1 and output.std(2).max() < 1e-5  # still a model of single images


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
