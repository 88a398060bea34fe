# Open-Sora 1.0's STDiT-XL/2. Start it from PixArt-alpha with ckpt.init_from=PixArt-XL-2-512x512.pth.
model:
  width: 1152
  depth: 28
  heads: 16
  space_scale: 0.5
  time_scale: 1.0
  gradient_checkpointing: true
  recomputed_blocks: 9  # for 80 GB; each further one frees 2 GB, and adds 1% of work
encoders:
  vae: stabilityai/sd-vae-ft-ema
  text: DeepFloyd/t5-v1_1-xxl
  max_tokens: 120
  clean_text: true
data:
  train_fileslist: data/captioned/train.csv
  val_fileslist: data/captioned/val.csv
  train_output_dir: runs/dit-16x256x256
  num_frames: 16
  fps: 8
  height: 256
  width: 256
  buckets: true
  batch_size: 8
  num_workers: 20  # to decode 1080p as fast as the VAE encodes it
  num_val_samples: 128
optimizer:
  lr: 2.0e-5
run:
  max_train_steps: 100000
  validation_steps: 2000
  compile: true
ckpt:
  save_ckpt_steps: 1000
