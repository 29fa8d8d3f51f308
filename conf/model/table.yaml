# @package _global_
# An MLP with feature embeddings for tabular data, and the default for data=table. model=dense is the plain MLP.
defaults:
  - dense@model
  - _self_

data:
  embed: true
  class_weights: false # the decision threshold is tuned instead, so the probabilities stay calibrated
model:
  width: 64
  depth: 3
  activation: relu
  dropout: 0.0
  label_smoothing: 0.0
  embedding: 4
  detail: 2.0
train:
  stop_epoch: 24
  schedule: triangle
  keep: best
  calibrate: true
