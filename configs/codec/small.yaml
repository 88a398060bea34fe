# The spectral codec, on an hour of real audio and two CPU ranks.
model:
  architecture: spectral
  sample_rate: 16000
  causal: false
  dimension: 96
  bandwidths: [1.5, 3, 6]
  spectral:
    hop: 320
    width: 192
    encoder_blocks: 2
    decoder_blocks: 3
quantizer:
  decay: 0.995
  dead_below: 0.25
  dropout: 0.6
loss:
  l1: 0
  msspec: 0
  spectrum: 16
  snr: 2
  adv: 0.1
  feat: 0.3
balancer:
  relative: true
  commitment: 80
discriminator:
  start_step: 5701
  warmup_steps: 100
  ramp_steps: 100
  filters: 4
  n_ffts: [512]
  optimizer:
    lr: 2.0e-3
data:
  train_data_dir: data/audio/train
  val_data_dir: data/audio/val
  train_output_dir: runs/codec-small
  segment_seconds: 0.5
  val_seconds: 60
  batch_size: 8
  num_workers: 0
  speeds: [0.85, 0.92, 1, 1.08, 1.15]
  gain_db: 6
  flip_sign: true
optimizer:
  lr: 2.0e-3
  beta1: 0.85
  beta2: 0.99
  warmup_steps: 50
  decay_steps: 6000
run:
  max_train_steps: 6000
  validation_steps: 2000
  log_steps: 100
ckpt:
  save_ckpt_steps: 1000
