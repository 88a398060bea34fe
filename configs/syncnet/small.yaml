# The temporal scorer, on a few hundred real clips and two CPU ranks.
model:
  architecture: temporal
loss:
  logit_scale: 14
data:
  train_data_dir: data/faces/train
  val_data_dir: data/faces/val
  train_output_dir: runs/syncnet-small
  resolution: 72
  batch_size: 52  # 4 stretches of 13 windows
  num_workers: 0  # a set this small is decoded once, and then kept
optimizer:
  muon: true
  lr: 4.0e-3
  beta2: 0.98
  weight_decay: 0.05
  warmup_steps: 50
  decay_steps: 4000
  final_lr_ratio: 0
run:
  max_train_steps: 4000
  validation_steps: 500
ckpt:
  save_ckpt_steps: 500
