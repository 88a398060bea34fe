# A few dozen real clips on a CPU. LPIPS is too slow to train on here, so it only validates.
rig:
  points: 4500
model:
  kind: pixels
  encoder: ""  # a few speakers cannot teach what to do with DINOv2's features
  width: 16
  depth: 3
loss:
  lpips: 0
  mask: 0.2
  mouth: 0.5
  offset: 0.01
data:
  train_data_dir: data/heads/train
  val_data_dir: data/heads/val
  train_output_dir: runs/avatar-small
  balance: 0.7
  resolution: 96
  photo_resolution: 192
  views: 3
  val_views: 6
  batch_size: 1
  num_workers: 0
optimizer:
  lr: 4.0e-3
  warmup_steps: 30
  decay_steps: 450
run:
  max_train_steps: 450
  validation_steps: 450
  log_steps: 25
ckpt:
  save_ckpt_steps: 50
