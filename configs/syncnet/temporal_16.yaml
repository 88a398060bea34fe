# The temporal scorer for GPUs and hundreds of hours of video.
model:
  architecture: temporal
  temporal:
    mouth_height: 48
    mouth_width: 72
    channels: [64, 128, 256, 512]
    frame_width: 256
    mel_bands: 64
    width: 768
    depth: 4
    feature_width: 64
loss:
  logit_scale: 14
data:
  train_data_dir: data/faces/train
  val_data_dir: data/faces/val
  train_output_dir: runs/syncnet-temporal-16
  resolution: 144
  batch_size: 1024  # 32 stretches of 47 frames
  windows_per_clip: 32
  num_workers: 12
  num_val_samples: 512
optimizer:
  lr: 5.0e-4
  beta2: 0.98
  weight_decay: 0.05
  warmup_steps: 1000
  decay_steps: 100000
run:
  max_train_steps: 100000
  validation_steps: 2500
  compile: true
ckpt:
  save_ckpt_steps: 2500
