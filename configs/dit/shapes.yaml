# Learns the generated shapes well enough to draw captions it never saw. See docs/dit-learning.md.
model:
  width: 96
  depth: 4
  heads: 3
  patch: [4, 2, 2]  # a token spans all frames, so motion is learned in the first 1,000 steps
  space_scale: 0.1  # at 1, the embeddings of only 4 x 4 positions are much alike
encoders:
  vae: data/demo/dit/vae
  text: data/demo/dit/t5
  max_tokens: 8
  normalise_text: true
diffusion:
  kind: flow
  time_mean: 1.0
sample:
  steps: 20
  guidance: 2
ema_decay: 0.99
data:
  train_fileslist: data/demo/dit/train.csv
  val_fileslist: data/demo/dit/val.csv
  train_output_dir: runs/dit-shapes
  num_frames: 4
  fps: 4
  height: 32
  width: 32
  batch_size: 32
  num_workers: 0
  num_val_samples: 16
optimizer:
  lr: 3.0e-3
  beta2: 0.99
  warmup_steps: 50
  decay_steps: 3200
  final_lr_ratio: 0.1
run:
  max_train_steps: 3200
  validation_steps: 1600
ckpt:
  save_ckpt_steps: 800
