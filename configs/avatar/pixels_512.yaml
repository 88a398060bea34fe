# A Gaussian for each pixel of a 512 px photo, over a frozen DINOv2-L. The losses are lam_20k's.
rig:
  points: 20000
model:
  kind: pixels
  encoder: facebook/dinov2-large
  encoder_layers: [4, 11, 17, 23]
  train_encoder: false
  width: 64
  depth: 4
loss:
  pixel: 1
  lpips: 1
  mask: 0.5
  mouth: 0.5
  offset: 0.01
data:
  train_data_dir: data/heads/train
  val_data_dir: data/heads/val
  train_output_dir: runs/avatar-pixels-512
  resolution: 512
  photo_resolution: 512
  views: 4
  batch_size: 4
  num_workers: 8
  num_val_samples: 64
optimizer:
  lr: 4.0e-4
  warmup_steps: 1000
  decay_steps: 100000
run:
  max_train_steps: 100000
  validation_steps: 2000
  compile: true
ckpt:
  save_ckpt_steps: 1000
  keep_tier_base: 5
