# Amphion's model: 10 s of mel, 1 x 80 x 624, to 4 x 5 x 39.
model:
  widths: [128, 128, 256, 256, 512]
  blocks: 2
  latent_channels: 4
loss:
  kl_weight: 7.8e-6  # Amphion's 1e-8, times the numbers in the latent
discriminator:
  start_step: 48001
  warmup_steps: 2000
  ramp_steps: 5000
  weight: 0.5
  optimizer:
    lr: 4.0e-5
data:
  train_data_dir: data/audio/train
  val_data_dir: data/audio/val
  train_output_dir: runs/autoencoder-4x5x39
  crop_frames: 624
  batch_size: 12
  num_workers: 12
optimizer:
  lr: 4.0e-5
run:
  max_train_steps: 500000
  validation_steps: 5000
  compile: true
ckpt:
  save_ckpt_steps: 5000
