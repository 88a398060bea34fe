# A hundred short real clips on two CPU ranks. So few are memorised, not generalised from.
model:
  width: 128
  depth: 4
  heads: 4
encoders:
  vae: stabilityai/sd-vae-ft-mse
  text: google/flan-t5-small
  max_tokens: 32
  normalise_text: true
diffusion:
  kind: flow
  time_mean: 0.8
sample:
  steps: 25
  guidance: 2
ema_decay: 0.99
data:
  train_fileslist: data/captioned/train.csv
  val_fileslist: data/captioned/val.csv
  train_output_dir: runs/dit-small
  num_frames: 8
  fps: 8
  max_frames: 8
  height: 64
  width: 64
  buckets: true
  batch_size: 8
  num_workers: 0
optimizer:
  lr: 1.5e-3
  beta2: 0.99
  warmup_steps: 50
  decay_steps: 2500
run:
  max_train_steps: 2500
  validation_steps: 1250
ckpt:
  save_ckpt_steps: 500
