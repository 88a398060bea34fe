# LatentSync's architecture, narrowed for two CPU ranks. For its loss too, add loss.kind=cosine_bce.
model:
  audio_encoder:  # 1 x 80 x 52
    in_channels: 1
    block_out_channels: [8, 16, 32, 64, 128, 128]
    downsample_factors: [[2, 1], 2, 2, 2, 2, [2, 3]]
    norm_groups: 4
    out_norm_groups: 4
  visual_encoder:  # 48 x 32 x 64
    in_channels: 48
    block_out_channels: [16, 32, 64, 128, 128, 128]
    downsample_factors: [[1, 2], 2, 2, 2, 2, 2]
    norm_groups: 4
    out_norm_groups: 4
data:
  train_data_dir: data/faces/train
  val_data_dir: data/faces/val
  train_output_dir: runs/syncnet-small-residual
  resolution: 64
  batch_size: 16
  windows_per_clip: 8
  num_workers: 1
optimizer:
  lr: 1.0e-3
  warmup_steps: 50
  decay_steps: 4000
run:
  max_train_steps: 4000
  validation_steps: 500
ckpt:
  save_ckpt_steps: 500
