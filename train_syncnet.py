"""Train a lip-sync scorer (after LatentSync): do these face frames and this audio belong together?

    torchrun --nproc_per_node 2 train_syncnet.py --config_path configs/syncnet/small.yaml
    torchrun --nproc_per_node 8 train_syncnet.py --config_path configs/syncnet/pixel_16.yaml

Data: data.train_data_dir and data.val_data_dir are folders of cropped talking faces with their
audio, such as tools.prepare_faces writes. Run the same command again to resume.
See docs/syncnet.md.
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

from lib import distributed
from lib.checkpoint import Checkpoints
from lib.config import load_config
from lib.datasets.base import ResumableBatchSampler, loader_options, to_device, validation_items
from lib.datasets.syncnet import TrainWindows, ValWindows
from lib.distributed import StopSignal, count_parameters, derive_seed, prepare_model, print0
from lib.errors import run_main
from lib.metrics import MetricsLog
from lib.models.syncnet.inputs import FrameStacker
from lib.models.syncnet.losses import contrastive, cosine_bce, sync_metrics
from lib.models.syncnet.model import build_syncnet
from lib.optim import FiniteGuard, adamw_options, lr_at, set_lr
from lib.plotting import plot_similarities
from lib.schemas.syncnet import SyncNetConfig
from lib.weights import load_weights, read_weights, save_export


def main() -> None:
    cfg = load_config(SyncNetConfig, __doc__)
    device = distributed.find_device(cfg.run.device)
    dist.init_process_group(distributed.backend_for(device), **distributed.rendezvous())
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    dtype, deterministic = distributed.set_numerics(cfg.run, device)
    autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
    accumulation = cfg.data.gradient_accumulation_steps
    global_batch = cfg.data.batch_size * accumulation * world_size
    folder = Path(cfg.data.train_output_dir)

    # Data. The batch size counts windows; an item is one clip's worth of them.
    windows = cfg.data.windows_per_clip
    train_set = TrainWindows(cfg.data, cfg.loss.kind == "cosine_bce", global_batch // windows)
    val_set = ValWindows(cfg.data)
    sampler: DistributedSampler = DistributedSampler(train_set, seed=cfg.run.seed, drop_last=True)
    batches = ResumableBatchSampler(sampler, cfg.data.batch_size // windows, accumulation)
    loader = DataLoader(train_set, batch_sampler=batches, **loader_options(cfg.data, device))
    print0(f"{len(train_set.paths)} training and {len(val_set.paths)} validation files")
    print0(f"Global batch {global_batch} on {world_size} x {device.type} in {dtype}")

    # Model and optimizer
    stack_frames = FrameStacker(cfg, device)
    torch.manual_seed(cfg.run.seed)
    model = prepare_model(build_syncnet(cfg, stack_frames.shape), cfg.run, device)
    optimizer = torch.optim.AdamW(model.parameters(), **adamw_options(cfg.optimizer))
    scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
    print0(f"SyncNet: {count_parameters(model)}")

    # Resume. Data order and randomness follow from the step, so this is the whole state.
    state = {"state_dict": model, "optimizer": optimizer, "scaler": scaler}
    checkpoints = Checkpoints(cfg, state, global_batch, len(train_set.paths))
    start = batches.start = checkpoints.resume()
    if start == 0 and (source := cfg.ckpt.init_from):
        load_weights(model, read_weights(source), source, cfg.ckpt.init_may_differ)
    ddp = DDP(model, **distributed.ddp_options(deterministic))
    if cfg.run.compile:
        ddp.compile()

    log = MetricsLog(cfg, start, global_batch, device)
    guard = FiniteGuard(cfg.run.max_skipped_steps, [optimizer], model.buffers())
    stream = log.timed(loader)
    stop = StopSignal()
    for step in range(start + 1, cfg.run.max_train_steps + 1):
        torch.manual_seed(derive_seed(cfg.run.seed, step, rank))
        lr = lr_at(step, cfg.optimizer)
        set_lr(optimizer, lr)

        for micro_step in range(1, accumulation + 1):
            batch = to_device(next(stream), device)
            ddp.require_backward_grad_sync = micro_step == accumulation
            with autocast:
                frames = stack_frames(batch["frames"], batch["windows"])  # [B, F x C, H, W]
                visual, audio = ddp(frames, batch["mels"].flatten(0, 1))  # [B, width] each
            if cfg.loss.kind == "contrastive":
                loss = contrastive(visual, audio, windows, cfg.loss)
            else:
                loss = cosine_bce(visual, audio, batch["in_sync"].flatten())
            scaler.scale(loss / accumulation).backward()
            log.add(loss=loss)

        scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), cfg.optimizer.max_grad_norm)
        guard.allows_step(grad_norm)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        log.add(grad_norm=grad_norm)

        last = step == cfg.run.max_train_steps
        validating = step % cfg.run.validation_steps == 0 or last
        row: dict[str, float] = {}
        if step % cfg.run.log_steps == 0 or validating:
            row |= log.reduce(step) | guard.report() | {"train/lr": lr}
        if validating:
            with distributed.eager_mode(), autocast:
                row |= validate(model, stack_frames, val_set, cfg, device, step)
            checkpoints.update_best(step, -row["val/accuracy"])
            if rank == 0:
                save_export(folder / "export", cfg, model.state_dict())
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


@torch.no_grad()
def validate(
    model: nn.Module,
    stack_frames: FrameStacker,
    val_set: ValWindows,
    cfg: SyncNetConfig,
    device: torch.device,
    step: int,
) -> dict[str, float]:
    """Scores every image window of each clip against every audio window of that clip."""
    distributed.broadcast_buffers(model)
    model.eval()
    cosines = {}
    for index, clip in validation_items(val_set, cfg.data, device):
        frames = stack_frames(clip["frames"][None], clip["windows"][None])
        visual, audio = model(frames, clip["mels"])
        cosines[index] = visual.cpu().numpy() @ audio.cpu().numpy().T  # [image, audio]
    model.train()

    clips = distributed.gather_by_index(cosines)
    if dist.get_rank() == 0:
        plot_similarities(clips[:4], Path(cfg.data.train_output_dir, "samples", f"step-{step}.png"))
    return sync_metrics(clips)


if __name__ == "__main__":
    run_main(main)
