# A LoRA on Wan 2.1's 1.3B model, at 480p and up to five seconds. It fits one 24 GB GPU.
model:
  architecture: wan
  pretrained: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  gradient_checkpointing: true
lora:
  rank: 32
encoders:
  max_tokens: 512
diffusion:
  kind: flow
  time_mean: 1.0986  # log 3, which is a timestep shift of 3
sample:
  steps: 30
  guidance: 5
ema_decay: 0.99
data:
  train_data_dir: data/clips/train
  val_data_dir: data/clips/val
  train_output_dir: runs/wan-1.3b-lora
  fps: 16
  num_frames: 81
  height: 480
  width: 832
  buckets: true
  frame_counts: [17, 33, 49, 65, 77]
  batch_size: 1
  num_workers: 2
  num_val_samples: 2
optimizer:
  lr: 1.0e-4
  beta2: 0.99
  weight_decay: 0.01
  warmup_steps: 100
run:
  max_train_steps: 2000
  validation_steps: 500
  log_steps: 10
ckpt:
  save_ckpt_steps: 100
