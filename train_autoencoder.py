"""Train a mel autoencoder (after Amphion): log-mel images to a small Gaussian latent, and back.

    torchrun --nproc_per_node 2 train_autoencoder.py --config_path configs/autoencoder/small.yaml
    torchrun --nproc_per_node 8 train_autoencoder.py --config_path configs/autoencoder/4x5x39.yaml

Data: data.train_data_dir and data.val_data_dir are folders of audio files, or of .npy mels
[bands, frames]. Run the same command again to resume.
See docs/autoencoder.md.
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

from lib import distributed, media
from lib.checkpoint import Checkpoints
from lib.config import load_config
from lib.datasets.autoencoder import TrainCrops, ValMels, batch_mels, fixed_mels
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
from lib.models.autoencoder.formats import export_autoencoder, init_autoencoder
from lib.models.autoencoder.losses import kl_divergence, masked_mean
from lib.models.autoencoder.model import MelAutoencoder, scaled
from lib.models.autoencoder.vocoder import Vocoder
from lib.models.gan import AdaptiveWeight, PatchDiscriminator, hinge, surrogate_loss
from lib.optim import FiniteGuard, adamw_options, lr_at, set_lr
from lib.plotting import plot_spectrograms
from lib.schemas.autoencoder import AutoencoderConfig
from lib.weights import load_weights, read_weights

FRAMES_SHOWN = 400


def main() -> None:
    cfg = load_config(AutoencoderConfig, __doc__)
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
    train_set = TrainCrops(cfg, global_batch)
    val_set = ValMels(cfg)
    sampler: DistributedSampler = DistributedSampler(train_set, seed=cfg.run.seed, drop_last=True)
    batches = ResumableBatchSampler(sampler, cfg.data.batch_size, accumulation)
    loader = DataLoader(train_set, batch_sampler=batches, **loader_options(cfg.data, device))
    print0(f"{len(train_set.paths)} training and {len(val_set.paths)} validation files")
    print0(f"Global batch {global_batch} on {world_size} x {device.type} in {dtype}")

    # Models and optimizers
    vocoder = Vocoder(cfg.vocoder, cfg.mel, device)
    torch.manual_seed(cfg.run.seed)
    model = prepare_model(MelAutoencoder(cfg), cfg.run, device)
    d_cfg = cfg.discriminator
    discriminator = prepare_model(PatchDiscriminator(d_cfg, 1), cfg.run, device)
    adaptive = AdaptiveWeight().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **adamw_options(cfg.optimizer))
    d_optimizer = torch.optim.AdamW(discriminator.parameters(), **adamw_options(d_cfg.optimizer))
    scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
    print0(
        f"Autoencoder: {count_parameters(model)}; discriminator: {count_parameters(discriminator)}"
    )

    # Resume. Data order and randomness follow from the step, so this is the whole state.
    state = {"state_dict": model, "optimizer": optimizer, "scaler": scaler}
    state |= {"discriminator": discriminator, "d_optimizer": d_optimizer, "adaptive": adaptive}
    checkpoints = Checkpoints(cfg, state, global_batch, len(train_set.paths))
    start = batches.start = checkpoints.resume()
    if start == 0 and (source := cfg.ckpt.init_from):
        init_autoencoder(model, source, cfg.ckpt.init_may_differ)
    if start < d_cfg.start_step and (source := d_cfg.init_from):
        load_weights(discriminator, read_weights(source, "discriminator"), source)
    ddp = DDP(model, **distributed.ddp_options(deterministic))
    d_ddp = DDP(discriminator, **distributed.ddp_options(deterministic))
    if cfg.run.compile:
        for block in model.blocks():  # not the last layer, which has side gradients taken
            block.compile(dynamic=False)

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

        for micro_step in range(1, accumulation + 1):
            batch = to_device(next(stream), device)
            ddp.require_backward_grad_sync = micro_step == accumulation
            d_ddp.require_backward_grad_sync = micro_step == accumulation
            mel, mask = batch_mels(batch, cfg.mel)  # [B, 1, bands, T], [B, 1, 1, T]
            with autocast:
                recon, kl, logvar = ddp(mel, batch["noise"])
            recon = recon.where(mask, mel)  # nor may the discriminator see it in the padding
            l1 = masked_mean((recon - mel).abs(), mask)
            kl = masked_mean(kl, mask)
            nll = l1 / logvar.exp() + logvar
            objective = loss = nll + cfg.loss.kl_weight * kl
            if update_d or adv_scale:
                detached = recon.detach().requires_grad_()  # the discriminator's loss stops here
                with autocast:
                    real, fake = (d_ddp if update_d else discriminator)(
                        scaled(mel), scaled(detached)
                    )
                d_loss = masked_mean(hinge(real, fake), mask) / 2
            if adv_scale:
                adv = -masked_mean(fake, mask)
                surrogate = surrogate_loss(adv, detached, recon, scaler)
                adaptive.measure(nll, surrogate, model.vae.decoder.conv_out.weight, scaler)
                objective = loss + adv_scale * d_cfg.weight * adaptive.value * surrogate
                log.add(adv=adv, adaptive_weight=adaptive.value.clone())
            scaler.scale(objective / accumulation).backward()
            if update_d:
                scaler.scale(d_loss / accumulation).backward()
                log.add(d_loss=d_loss)
            log.add(loss=loss, l1=l1, kl=kl)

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
                row |= validate(model, vocoder, val_set, cfg, device, step)
                scaling_factor = model.scaling_factor(fixed_mels(train_set))
            checkpoints.update_best(step, row["val/l1"])
            if rank == 0:
                export_autoencoder(folder / "export", model, scaling_factor)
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
    model: MelAutoencoder,
    vocoder: Vocoder,
    val_set: ValMels,
    cfg: AutoencoderConfig,
    device: torch.device,
    step: int,
) -> dict[str, float]:
    """Rebuilds each whole file from its posterior mean, in fp32 as the export's users will."""
    samples = Path(cfg.data.train_output_dir, "samples", f"step-{step}")
    scores = {}
    for index, item in validation_items(val_set, cfg.data, device):
        mel = item["mel"][None]
        mean, logvar = torch.cat(list(model.encode_long([mel])), -1)
        recon = torch.cat(list(model.decode_long([mean])), -1)[..., : mel.shape[-1]]
        scores[index] = {
            "l1": (recon - mel).abs().mean().item(),
            "kl": kl_divergence(mean, logvar).mean().item(),
            "latent_std": mean.std().item(),
        }

        if index in shown_items(val_set, cfg.data):
            shown = {
                "original": mel[0, 0, :, :FRAMES_SHOWN],
                "reconstructed": recon[0, 0, :, :FRAMES_SHOWN],
            }
            for name, part in shown.items():
                path = samples / f"{index}-{name}.wav"
                media.write_audio(path, vocoder([part]), cfg.mel.sample_rate, 1)
            shown["difference"] = shown["reconstructed"] - shown["original"]
            images = {name: part.cpu().numpy() for name, part in shown.items()}
            plot_spectrograms(images, samples / f"{index}.png")
    return validation_means(scores)


if __name__ == "__main__":
    run_main(main)
