# EnCodec's architecture, small enough for the generated tunes.
model:
  sample_rate: 8000
  filters: 8
  dimension: 16
  strides: [5, 4, 4]
  lstm_layers: 1
  codebook_size: 64
  bandwidths: [1.2, 3, 6]
quantizer:
  start_step: 100
loss:
  l1: 3
  msspec: 1
  adv: 0.5
  feat: 0.5
discriminator:
  start_step: 700
  warmup_steps: 50
  ramp_steps: 50
  filters: 4
  n_ffts: [512, 128]
  optimizer:
    lr: 1.0e-3
data:
  train_data_dir: data/demo/codec/train
  val_data_dir: data/demo/codec/val
  train_output_dir: runs/codec-demo
  segment_seconds: 0.3
  batch_size: 4
  num_workers: 0
optimizer:
  lr: 2.0e-3
  beta1: 0.8
  beta2: 0.99
  warmup_steps: 10
  decay_steps: 1000
run:
  max_train_steps: 1000
  validation_steps: 200
  log_steps: 25
ckpt:
  save_ckpt_steps: 200
