# @package _global_
# 784-512-10 with sigmoid: the generalization gap widens, but the validation loss does not rise.
defaults:
  - override /data: mnist
  - override /optimizer: rmsprop

data: { folds: 1 }
model: { width: 512, depth: 1, activation: sigmoid }
optimizer: { learning_rate: 0.001 }
train: { stop_epoch: 20, batch_size: 128, average_weights: false }
runtime: { precision: float32 }
