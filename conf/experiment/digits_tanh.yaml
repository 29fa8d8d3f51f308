# @package _global_
# 64-32-10 with tanh, on all 1,438 training rows.
defaults:
  - override /data: digits
  - override /optimizer: adam

data: { val_fraction: 0.0 }
model: { width: 32, depth: 1, activation: tanh }
optimizer: { learning_rate: 0.01 }
train: { stop_epoch: 10, batch_size: 32, average_weights: false }
runtime: { precision: float32 }
