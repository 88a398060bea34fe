# A few dozen real clips on two CPU ranks. LPIPS is too slow to train on here, so it only validates.
rig:
  points: 4500
model:
  encoder: facebook/dinov2-small
  encoder_layers: [2, 5, 8, 11]
  train_encoder: false
  width: 64
  depth: 2
  heads: 2
loss:
  lpips: 0
  mask: [0.5, 0.2, 500]
  mouth: 0.3
data:
  train_data_dir: data/heads/train
  val_data_dir: data/heads/val
  train_output_dir: runs/avatar-small
  resolution: 96
  photo_resolution: 140
  views: 3
  val_views: 6
  batch_size: 1
  num_workers: 0
optimizer:
  lr: 4.0e-3
  warmup_steps: 30
  decay_steps: 1500
run:
  max_train_steps: 1500
  validation_steps: 750
  log_steps: 25
ckpt:
  save_ckpt_steps: 250
