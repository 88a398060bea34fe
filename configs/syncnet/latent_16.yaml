# LatentSync's 16-frame model on Stable Diffusion latents.
model:
  vae: stabilityai/sd-vae-ft-mse
  audio_encoder:  # 1 x 80 x 52
    in_channels: 1
    block_out_channels: [32, 64, 128, 256, 512, 1024]
    downsample_factors: [[2, 1], 2, 2, 2, 2, [2, 3]]
  visual_encoder:  # 64 x 32 x 32
    in_channels: 64
    block_out_channels: [64, 128, 256, 256, 512, 1024]
    downsample_factors: [2, 2, 2, 1, 2, 2]
data:
  train_data_dir: data/faces/train
  val_data_dir: data/faces/val
  train_output_dir: runs/syncnet-latent-16
  num_frames: 16
  resolution: 256
  lower_half: false
  latent_space: true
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
