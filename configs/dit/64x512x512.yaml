# STDiT-XL/2 on long, large clips. A whole clip and the whole model fit an 80 GB GPU.
# For smaller ones add model.recomputed_blocks=0, then parallel.fsdp=true parallel.sequence=2.
model:
  width: 1152
  depth: 28
  heads: 16
  space_scale: 1.0
  time_scale: 0.6667
  gradient_checkpointing: true
  recomputed_blocks: 20  # each further one frees 4 GB, and adds 1% of work
encoders:
  vae: stabilityai/sd-vae-ft-ema
  text: DeepFloyd/t5-v1_1-xxl
  max_tokens: 120
  clean_text: true
data:
  train_fileslist: data/captioned/train.csv
  val_fileslist: data/captioned/val.csv
  train_output_dir: runs/dit-64x512x512
  num_frames: 64
  fps: 12
  height: 512
  width: 512
  buckets: true
  batch_size: 1
  num_workers: 20  # to decode 1080p as fast as the VAE encodes it
  num_val_samples: 16
optimizer:
  lr: 2.0e-5
run:
  max_train_steps: 100000
  validation_steps: 2000
  compile: true
ckpt:
  save_ckpt_steps: 1000
