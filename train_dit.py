"""Train a text-to-video diffusion transformer (after Open-Sora 1.0's STDiT).

    torchrun --nproc_per_node 2 train_dit.py --config_path configs/dit/small.yaml
    torchrun --nproc_per_node 8 train_dit.py --config_path configs/dit/16x256x256.yaml

Data: data.train_fileslist and data.val_fileslist are CSV files of path,caption, naming videos
or stills. Run the same command again to resume.
See docs/dit.md.
"""

from copy import deepcopy
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

from lib import distributed, media
from lib.checkpoint import Checkpoints
from lib.config import load_config
from lib.datasets.base import (
    ResumableBatchSampler,
    loader_options,
    shown_items,
    to_device,
    validation_items,
)
from lib.datasets.dit import CaptionedClips, use_cache
from lib.distributed import StopSignal, count_parameters, derive_seed, print0
from lib.errors import require, run_main
from lib.metrics import MetricsLog, validation_means
from lib.models.dit.diffusion import Objective, make_objective
from lib.models.dit.encoders import Encoders
from lib.models.dit.formats import init_stdit, portable
from lib.models.dit.sampling import sample_latents
from lib.models.dit.stdit import STDiT
from lib.optim import FiniteGuard, adamw_options, lr_at, set_lr, update_ema
from lib.schemas.dit import DiTConfig
from lib.weights import full_state_dict, save_export

VAL_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)  # of the training timesteps


def main() -> None:
    cfg = load_config(DiTConfig, __doc__)
    device = distributed.find_device(cfg.run.device)
    dist.init_process_group(distributed.backend_for(device), **distributed.rendezvous())
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    dtype, deterministic = distributed.set_numerics(cfg.run, device)
    autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
    accumulation = cfg.data.gradient_accumulation_steps
    # Neighbouring ranks share clips, each taking some of the frames. Every rank's loss is a mean
    # over as many numbers, so averaging gradients over all ranks is right in any layout.
    sp_size = cfg.parallel.sequence
    require(world_size % sp_size == 0, f"parallel.sequence must divide the {world_size} ranks")
    data_rank = rank // sp_size
    data_ranks = world_size // sp_size
    global_batch = cfg.data.batch_size * accumulation * data_ranks
    folder = Path(cfg.data.train_output_dir)

    # Data
    encoders = Encoders(cfg, device, dtype)
    train_set = CaptionedClips(cfg, "train", encoders, global_batch, (rank % sp_size, sp_size))
    val_set = CaptionedClips(cfg, "val", encoders)
    sampler: DistributedSampler = DistributedSampler(
        train_set, data_ranks, data_rank, seed=cfg.run.seed, drop_last=True
    )
    batches = ResumableBatchSampler(sampler, cfg.data.batch_size, accumulation)
    loader = DataLoader(train_set, batch_sampler=batches, **loader_options(cfg.data, device))
    print0(f"{len(train_set.paths)} training and {len(val_set.paths)} validation files")
    print0(f"Global batch {global_batch} on {world_size} x {device.type} in {dtype}")

    # Model and optimizer
    objective = make_objective(cfg.diffusion, device)
    torch.manual_seed(cfg.run.seed)
    model = STDiT(cfg.model, encoders.sizes).to(device)
    ema = deepcopy(model).requires_grad_(False)
    if sp_size > 1:
        model.enable_sequence_parallel(dist.new_subgroups(sp_size)[0])
    if cfg.parallel.fsdp:
        shard(model, dtype, device)
        shard(ema, dtype, device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, **adamw_options(cfg.optimizer))
    scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
    print0(f"STDiT: {count_parameters(model)}")

    # Resume. Data order and randomness follow from the step, so this is the whole state.
    state = {"state_dict": model, "optimizer": optimizer, "scaler": scaler, "ema": ema}
    checkpoints = Checkpoints(cfg, state, global_batch, len(train_set.paths))
    start = batches.start = checkpoints.resume()
    if start == 0 and (source := cfg.ckpt.init_from):
        init_stdit(model, source, cfg.ckpt.init_may_differ)
        ema.load_state_dict(model.state_dict())
    if cfg.encoders.cache:
        use_cache(cfg, train_set, val_set)
    ddp: nn.Module = model
    if not cfg.parallel.fsdp:
        ddp = DDP(model, **distributed.ddp_options(deterministic))
        ddp.broadcast_buffers = False  # they are constants
    if cfg.run.compile:
        for block in model.blocks:  # all alike, so one compilation serves them
            block.compile()

    log = MetricsLog(cfg, start, global_batch, device)
    guard = FiniteGuard(cfg.run.max_skipped_steps, [optimizer])
    stream = log.timed(loader)
    stop = StopSignal()
    for step in range(start + 1, cfg.run.max_train_steps + 1):
        torch.manual_seed(derive_seed(cfg.run.seed, step, data_rank))
        lr = lr_at(step, cfg.optimizer)
        set_lr(optimizer, lr)

        for micro_step in range(1, accumulation + 1):
            batch = to_device(next(stream), device)
            if isinstance(ddp, DDP):
                ddp.require_backward_grad_sync = micro_step == accumulation
            else:
                ddp.set_requires_gradient_sync(micro_step == accumulation)  # type: ignore[operator]
            latents, text = encoders.inputs(batch)  # [B, C, T, h, w], [B, tokens, channels]
            timesteps = objective.timesteps(batch["quantile"])
            noisy = objective.add_noise(latents, batch["noise"], timesteps)
            with autocast:
                output = ddp(noisy, timesteps, text, batch["mask"], batch["dropped"])
            losses = objective.losses(output, latents, batch["noise"], timesteps)
            scaler.scale(losses["loss"].mean() / accumulation).backward()
            log.add(**{name: values.mean() for name, values in losses.items()})

        scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(trained, cfg.optimizer.max_grad_norm)
        if cfg.parallel.fsdp:
            grad_norm = grad_norm.full_tensor()  # type: ignore[attr-defined]
        guard.allows_step(grad_norm)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        update_ema(ema, model, step, cfg.ema_decay)
        log.add(grad_norm=grad_norm)

        last = step == cfg.run.max_train_steps
        validating = step % cfg.run.validation_steps == 0 or last
        row: dict[str, float] = {}
        if step % cfg.run.log_steps == 0 or validating:
            row |= log.reduce(step) | guard.report() | {"train/lr": lr}
        if validating:
            weights = full_state_dict(ema.state_dict())
            with distributed.eager_mode(), autocast:
                row |= validate(weights, objective, val_set, cfg, device, step)
            checkpoints.update_best(step, row["val/loss"])
            if rank == 0:
                save_export(folder / "export", portable(cfg), weights)
        log.write(step, row)
        stopping = stop.should_stop()
        if (
            step % cfg.ckpt.save_ckpt_steps == 0
            or step == checkpoints.best_step
            or last
            or stopping
        ):
            checkpoints.save(step)
        if stopping:
            break

    log.close()
    dist.destroy_process_group()


def shard(model: STDiT, dtype: torch.dtype, device: torch.device) -> None:
    """FSDP2: each rank keeps a part of every parameter, and gathers one block at a time."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    # Inputs are not cast, as bf16 would round the timesteps.
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)


@torch.no_grad()
def validate(
    weights: dict[str, Tensor],
    objective: Objective,
    val_set: CaptionedClips,
    cfg: DiTConfig,
    device: torch.device,
    step: int,
) -> dict[str, float]:
    """On a plain copy of the EMA, so that each rank works through its own clips and prompts."""
    encoders = val_set.encoders
    scores = {}
    with torch.device("meta"):
        model = STDiT(cfg.model, encoders.sizes)
    model.load_state_dict(
        {name: tensor.to(device) for name, tensor in weights.items()}, assign=True
    )
    for index, item in validation_items(val_set, cfg.data, device):
        batch = {name: tensor[None] for name, tensor in item.items()}
        latents, text = encoders.inputs(batch)
        losses = []
        dropped = torch.zeros_like(batch["dropped"])
        for timestep in objective.timesteps(torch.tensor(VAL_QUANTILES, device=device)).split(1):
            noisy = objective.add_noise(latents, batch["noise"], timestep)
            output = model(noisy, timestep, text, batch["mask"], dropped)
            losses.append(objective.losses(output, latents, batch["noise"], timestep)["loss"])
        scores[index] = {"loss": torch.cat(losses).mean().item()}

    samples = Path(cfg.data.train_output_dir, "samples", f"step-{step}")
    prompts = cfg.sample.prompts or [val_set.captions[n] for n in shown_items(val_set, cfg.data)]
    for index in range(dist.get_rank(), len(prompts), dist.get_world_size()):
        latents = sample_latents(model, encoders, cfg, prompts[index], seed=index)
        media.write_video(samples / f"{index}.mp4", encoders.decode(latents), cfg.sample.fps)
        (samples / f"{index}.txt").write_text(prompts[index], encoding="utf-8")
    if cfg.encoders.cache:
        encoders.unload()
    return validation_means(scores)


if __name__ == "__main__":
    run_main(main)
