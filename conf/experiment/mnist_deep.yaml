# @package _global_
# 784-256-128-10 with ReLU, which starts to overfit near epoch 5.
defaults:
  - override /data: mnist
  - override /optimizer: adam

data: { folds: 1 }
model: { width: 256, depth: 2, taper: 0.5, activation: relu, init: normal, init_std: 0.1 }
optimizer: { learning_rate: 0.001 }
train: { stop_epoch: 20, batch_size: 128, average_weights: false }
runtime: { precision: float32 }
