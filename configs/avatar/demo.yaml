# Drawn heads, with a tiny DINOv2 made beside them: `make demo MODEL=avatar`.
rig:
  points: 1200
  expressions: 4
model:
  kind: pixels
  encoder: data/demo/avatar/dinov2
  encoder_layers: [0, 1]
  width: 8
  depth: 2
  vgg: ""
loss:
  lpips: 0
  mask: 0.2
data:
  train_data_dir: data/demo/avatar/train
  val_data_dir: data/demo/avatar/val
  train_output_dir: runs/avatar-demo
  resolution: 64
  photo_resolution: 64
  views: 2
  val_views: 4
  batch_size: 1
  num_workers: 0
optimizer:
  lr: 5.0e-3
  warmup_steps: 10
  decay_steps: 1000
run:
  max_train_steps: 1000
  validation_steps: 250
  log_steps: 25
ckpt:
  save_ckpt_steps: 250
