"""Train a one-shot head avatar (after LAM): one photo in, an animatable head of Gaussians out.

    torchrun --nproc_per_node 2 train_avatar.py --config_path configs/avatar/small.yaml
    torchrun --nproc_per_node 8 train_avatar.py --config_path configs/avatar/lam_20k.yaml

Data: data.train_data_dir and data.val_data_dir are folders that tools.prepare_heads wrote; for
FLAME, the file lists are JSON lists of VHAP's clips. Run the same command again to resume.
See docs/avatar.md.
"""

from copy import deepcopy
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

from lib import distributed, media
from lib.checkpoint import Checkpoints
from lib.config import load_config
from lib.datasets.avatar import Heads, open_heads
from lib.datasets.base import (
    ResumableBatchSampler,
    loader_options,
    shown_items,
    to_device,
    validation_items,
)
from lib.distributed import StopSignal, count_parameters, derive_seed, prepare_model, print0
from lib.errors import run_main
from lib.metrics import MetricsLog, validation_means
from lib.models.avatar.formats import export_avatar
from lib.models.avatar.gaussians import composite, premultiplied, render, to_bytes
from lib.models.avatar.losses import LPIPS, box_mask, mean_inside, psnr, ssim
from lib.models.avatar.model import Avatar, load_encoder
from lib.models.avatar.rasterizer import choose_splatter
from lib.models.gan import AdaptiveWeight, PatchDiscriminator, hinge, surrogate_loss
from lib.optim import FiniteGuard, adamw_options, lr_at, set_lr
from lib.schemas.avatar import AvatarConfig
from lib.weights import load_weights, read_weights

POSE = ("expressions", "joints", "cameras")


def main() -> None:
    cfg = load_config(AvatarConfig, __doc__)
    device = distributed.find_device(cfg.run.device)
    dist.init_process_group(distributed.backend_for(device), **distributed.rendezvous())
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    dtype, deterministic = distributed.set_numerics(cfg.run, device)
    autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
    accumulation = cfg.data.gradient_accumulation_steps
    global_batch = cfg.data.batch_size * accumulation * world_size
    folder = Path(cfg.data.train_output_dir)

    # Data
    rig, train_set, val_set = open_heads(cfg, global_batch)
    sampler: DistributedSampler = DistributedSampler(train_set, seed=cfg.run.seed, drop_last=True)
    batches = ResumableBatchSampler(sampler, cfg.data.batch_size, accumulation)
    loader = DataLoader(train_set, batch_sampler=batches, **loader_options(cfg.data, device))
    print0(f"{len(train_set.paths)} training and {len(val_set.paths)} validation files")
    print0(f"Global batch {global_batch} on {world_size} x {device.type} in {dtype}")

    # Models and optimizers
    size = cfg.data.resolution
    splatter = choose_splatter(cfg.model.splatter, device)
    lpips = prepare_model(LPIPS(cfg.model.vgg), cfg.run, device) if cfg.model.vgg else None
    torch.manual_seed(cfg.run.seed)
    model = Avatar(cfg, load_encoder(cfg), deepcopy(rig)).to(device)
    d_cfg = cfg.discriminator
    discriminator = prepare_model(PatchDiscriminator(d_cfg, 3), cfg.run, device)
    adaptive = AdaptiveWeight().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **adamw_options(cfg.optimizer))
    d_optimizer = torch.optim.AdamW(discriminator.parameters(), **adamw_options(d_cfg.optimizer))
    scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
    print0(f"Avatar: {count_parameters(model)}; {len(rig.mix):,} Gaussians, splatted by {splatter}")

    # Resume. Data order and randomness follow from the step, so this is the whole state.
    state = {"state_dict": model, "optimizer": optimizer, "scaler": scaler}
    if d_cfg.enabled:
        state |= {"discriminator": discriminator, "d_optimizer": d_optimizer, "adaptive": adaptive}
    checkpoints = Checkpoints(cfg, state, global_batch, len(train_set.paths))
    start = batches.start = checkpoints.resume()
    if start == 0 and (source := cfg.ckpt.init_from):
        load_weights(model, read_weights(source), source, cfg.ckpt.init_may_differ)
    if start < d_cfg.start_step and (source := d_cfg.init_from):
        load_weights(discriminator, read_weights(source, "discriminator"), source)
    ddp = DDP(model, **distributed.ddp_options(deterministic))
    ddp.broadcast_buffers = False  # they are constants
    d_ddp = DDP(discriminator, **distributed.ddp_options(deterministic))
    rig.load_state_dict(model.rig.state_dict())  # the data must use the rig that the weights know
    if cfg.run.compile:
        for block in (*model.encoder.encoder.layer, *model.blocks):
            block.compile()

    log = MetricsLog(cfg, start, global_batch, device)
    guard = FiniteGuard(cfg.run.max_skipped_steps, [optimizer, d_optimizer])
    stream = log.timed(loader)
    stop = StopSignal()
    for step in range(start + 1, cfg.run.max_train_steps + 1):
        torch.manual_seed(derive_seed(cfg.run.seed, step, rank))
        lr = lr_at(step, cfg.optimizer)
        set_lr(optimizer, lr)
        set_lr(d_optimizer, lr_at(step + 1 - d_cfg.start_step, d_cfg.optimizer))
        update_d = d_cfg.learns_at(step)
        adv_scale = d_cfg.ramp_at(step)
        weights = cfg.loss.at(step)

        for micro_step in range(1, accumulation + 1):
            batch = to_device(next(stream), device)
            ddp.require_backward_grad_sync = micro_step == accumulation
            d_ddp.require_backward_grad_sync = micro_step == accumulation
            with autocast:
                head = ddp(batch)
            expressions, joints, cameras = (batch[name][:, 1:] for name in POSE)
            rendered = render(head, model.rig, expressions, joints, cameras, size, splatter)
            targets = premultiplied(batch["targets"])  # both [B x T, RGBA, size, size]
            image = composite(rendered, batch["backgrounds"])
            target = composite(targets, batch["backgrounds"])
            error = (image - target).abs()
            mouth = batch["boxes"][:, :, 1].flatten(0, 1)
            losses = {
                "pixel": error.mean(),
                "mouth": mean_inside(error, box_mask(mouth, size)).mean(),
                "mask": (rendered[:, 3] - targets[:, 3]).abs().mean(),
                "offset": head.offsets.norm(dim=-1).mean(),
            }
            if lpips and weights["lpips"]:
                with autocast:
                    losses["lpips"] = lpips(image, target).mean()
            objective = loss = torch.stack([weights[name] * losses[name] for name in losses]).sum()
            if update_d or adv_scale:
                detached = image.detach().requires_grad_()  # the discriminator's loss stops here
                with autocast:
                    real, fake = (d_ddp if update_d else discriminator)(
                        2 * target - 1, 2 * detached - 1
                    )
                d_loss = hinge(real, fake).mean() / 2
            if adv_scale:
                adv = -fake.mean()
                surrogate = surrogate_loss(adv, detached, image, scaler)
                adaptive.measure(loss, surrogate, model.head.weight, scaler)
                objective = loss + adv_scale * d_cfg.weight * adaptive.value * surrogate
                log.add(adv=adv, adaptive_weight=adaptive.value.clone())
            scaler.scale(objective / accumulation).backward()
            if update_d:
                scaler.scale(d_loss / accumulation).backward()
                log.add(d_loss=d_loss)
            log.add(loss=loss, **losses)

        scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), cfg.optimizer.max_grad_norm)
        d_norm = torch.zeros_like(grad_norm)
        if update_d:
            scaler.unscale_(d_optimizer)
            limit = d_cfg.optimizer.max_grad_norm
            d_norm = nn.utils.clip_grad_norm_(discriminator.parameters(), limit)
            log.add(d_grad_norm=d_norm)
        finite = guard.allows_step(grad_norm + d_norm)
        scaler.step(optimizer)
        if update_d:
            scaler.step(d_optimizer)
        scaler.update()
        optimizer.zero_grad()
        d_optimizer.zero_grad()
        if adv_scale:
            adaptive.update(finite)
        log.add(grad_norm=grad_norm)

        last = step == cfg.run.max_train_steps
        validating = step % cfg.run.validation_steps == 0 or last
        row: dict[str, float] = {}
        if step % cfg.run.log_steps == 0 or validating:
            row |= log.reduce(step) | guard.report() | {"train/lr": lr}
        if validating:
            with distributed.eager_mode():
                row |= validate(model, lpips, val_set, cfg, device, step)
            checkpoints.update_best(step, -row["val/psnr"])
            if rank == 0:
                export_avatar(folder / "export", cfg, model)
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
    model: Avatar,
    lpips: LPIPS | None,
    val_set: Heads,
    cfg: AvatarConfig,
    device: torch.device,
    step: int,
) -> dict[str, float]:
    """Builds a head from one frame of each clip, and compares it with other frames, in fp32."""
    size = cfg.data.resolution
    splatter = choose_splatter(cfg.model.splatter, device)
    samples = Path(cfg.data.train_output_dir, "samples", f"step-{step}")
    scores = {}
    for index, item in validation_items(val_set, cfg.data, device):
        batch = {name: tensor[None] for name, tensor in item.items()}
        head = model(batch)
        greys = item["backgrounds"]
        expressions, joints, cameras = (batch[name][:, 1:] for name in POSE)
        # Two controls: no expression at all, and the photo's expression held still.
        held = batch["expressions"][:, :1].expand_as(expressions)
        image, zeroed, frozen = (
            composite(render(head, model.rig, shown, joints, cameras, size, splatter), greys)
            for shown in (expressions, 0 * expressions, held)
        )
        target = composite(premultiplied(item["targets"]), greys)
        (face, mouth) = item["boxes"].unbind(1)
        values = {
            "psnr": psnr(image, target),
            "face_psnr": psnr(image, target, face),
            "mouth_psnr": psnr(image, target, mouth),
            "mouth_psnr_zeroed": psnr(zeroed, target, mouth),
            "mouth_psnr_frozen": psnr(frozen, target, mouth),
            "ssim": ssim(image, target),
        } | ({"lpips": lpips(image, target)} if lpips else {})
        scores[index] = {name: value.nanmean().item() for name, value in values.items()}

        if index in shown_items(val_set, cfg.data):
            photo = nn.functional.interpolate(
                composite(premultiplied(batch["photo"]), 1.0), size, mode="area"
            )
            rows = [torch.cat([*to_bytes(torch.cat([photo, row]))], 1) for row in (target, image)]
            media.write_image(samples / f"{index}.png", torch.cat(rows).numpy())
    return validation_means(scores)


if __name__ == "__main__":
    run_main(main)
