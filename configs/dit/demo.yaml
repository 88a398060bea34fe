# A quick trial on generated shapes, with a tiny VAE and T5: `make demo MODEL=dit`. Its samples
# are rough; shapes.yaml learns the same data well.
model:
  width: 64
  depth: 2
  heads: 2
encoders:
  vae: data/demo/dit/vae
  text: data/demo/dit/t5
  max_tokens: 8
  normalise_text: true
diffusion:
  kind: flow
  time_mean: 0.8
sample:
  steps: 20
  guidance: 2
ema_decay: 0.99
data:
  train_fileslist: data/demo/dit/train.csv
  val_fileslist: data/demo/dit/val.csv
  train_output_dir: runs/dit-demo
  num_frames: 4
  fps: 4
  height: 32
  width: 32
  buckets: true
  batch_size: 8
  num_workers: 0
optimizer:
  lr: 3.0e-3
  beta2: 0.99
  warmup_steps: 10
  decay_steps: 2000
run:
  max_train_steps: 2000
  validation_steps: 500
ckpt:
  save_ckpt_steps: 500
