# A hundred short clips on two CPU ranks. See docs/speech-to-motion.md.
model:
  avatar: runs/avatar-small/export
  encoder: openai/whisper-tiny
data:
  train_data_dir: data/heads/train
  val_data_dir: data/heads/val
  train_output_dir: runs/speech-to-motion
  batch_size: 4
  num_workers: 0
optimizer:
  lr: 1.0e-3
  weight_decay: 0.1
  warmup_steps: 25
  decay_steps: 250
run:
  max_train_steps: 250
  validation_steps: 125
  log_steps: 25
ckpt:
  save_ckpt_steps: 125
