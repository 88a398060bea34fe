# LatentSync's 16-frame pixel model, 401M parameters.
model:
  audio_encoder:  # 1 x 80 x 52
    in_channels: 1
    block_out_channels: [32, 64, 128, 256, 512, 1024, 2048]
    downsample_factors: [[2, 1], 2, 2, 1, 2, 2, [2, 3]]
    attn_blocks: [0, 0, 0, 1, 1, 0, 0]
  visual_encoder:  # 48 x 128 x 256
    in_channels: 48
    block_out_channels: [64, 128, 256, 256, 512, 1024, 2048, 2048]
    downsample_factors: [[1, 2], 2, 2, 2, 2, 2, 2, 2]
    attn_blocks: [0, 0, 0, 0, 1, 1, 0, 0]
data:
  train_data_dir: data/faces/train
  val_data_dir: data/faces/val
  train_output_dir: runs/syncnet-pixel-16
  num_frames: 16
  resolution: 256
  lower_half: true
  latent_space: false
  batch_size: 256
  windows_per_clip: 16
  num_workers: 12
  num_val_samples: 512
optimizer:
  lr: 1.0e-5
  warmup_steps: 1000
run:
  max_train_steps: 200000
  validation_steps: 2500
  compile: true
ckpt:
  save_ckpt_steps: 2500
