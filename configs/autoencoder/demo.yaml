# Generated tunes: `make demo MODEL=autoencoder`.
mel:
  bands: 40
  high: 4000
model:
  widths: [16, 16]
  blocks: 1
  latent_channels: 1
  norm_groups: 2
discriminator:
  start_step: 1000
  warmup_steps: 100
  ramp_steps: 100
  weight: 0.05
  filters: 8
  norm: group
  optimizer:
    lr: 5.0e-4
data:
  train_data_dir: data/demo/autoencoder/train
  val_data_dir: data/demo/autoencoder/val
  train_output_dir: runs/autoencoder-demo
  crop_frames: 48
  batch_size: 4
  num_workers: 0
optimizer:
  lr: 3.0e-3
  warmup_steps: 10
  decay_steps: 1500
run:
  max_train_steps: 1500
  validation_steps: 300
  log_steps: 25
ckpt:
  save_ckpt_steps: 300
