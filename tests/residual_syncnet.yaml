# LatentSync's architecture, for the demo's cartoon faces.
model:
  audio_encoder:  # 1 x 80 x 16
    in_channels: 1
    block_out_channels: [8, 16, 32, 64]
    downsample_factors: [[3, 1], 2, [3, 2], 3]
    norm_groups: 4
    out_norm_groups: 4
  visual_encoder:  # 15 x 16 x 32
    in_channels: 15
    block_out_channels: [8, 16, 32, 64]
    downsample_factors: [[1, 2], 2, 2, 3]
    norm_groups: 4
    out_norm_groups: 4
data:
  train_data_dir: data/demo/syncnet/train
  val_data_dir: data/demo/syncnet/val
  train_output_dir: runs/syncnet-demo
  num_frames: 5
  resolution: 32
  batch_size: 16
  num_workers: 1
optimizer:
  lr: 2.0e-3
  warmup_steps: 10
  decay_steps: 600
run:
  max_train_steps: 600
  validation_steps: 100
  log_steps: 20
ckpt:
  save_ckpt_steps: 100
