# Generated cartoon faces: `make demo`.
model:
  architecture: temporal
  temporal:
    mouth_height: 16
    mouth_width: 24
    channels: [8, 16]
    frame_width: 32
    width: 64
    feature_width: 16
loss:
  logit_scale: 14
data:
  train_data_dir: data/demo/syncnet/train
  val_data_dir: data/demo/syncnet/val
  train_output_dir: runs/syncnet-demo
  resolution: 48
  batch_size: 48
  num_workers: 0
optimizer:
  lr: 3.0e-3
  warmup_steps: 10
  decay_steps: 600
run:
  max_train_steps: 600
  validation_steps: 100
  log_steps: 20
ckpt:
  save_ckpt_steps: 100
