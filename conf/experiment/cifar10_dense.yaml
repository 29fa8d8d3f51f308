# @package _global_
# 3072-512-10 with ReLU, on all 50,000 training images.
defaults:
  - override /data: cifar10
  - override /optimizer: sgd

data: { val_fraction: 0.0, scale: pixels }
model: { width: 512, depth: 1, activation: relu }
optimizer: { learning_rate: 0.01, momentum: 0.9 }
train: { stop_epoch: 8, batch_size: 32, average_weights: false }
runtime: { precision: float32 }
