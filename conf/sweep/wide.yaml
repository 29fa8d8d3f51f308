# @package _global_
# Large, regularized networks with long training, for when the best score matters more than the run time.
# On a large data set with few cores, the first trials use the whole time budget, and the winner is their ensemble.
model:
  batch_norm: true
  taper: 0.5
  whiten: auto
  label_smoothing: 0.1
train:
  schedule: triangle
  calibrate: true
  batch_size: 256
sweep:
  timeout: 1200
  ensemble: 8
  space:
    optimizer.learning_rate: tag(log, interval(1e-3, 6e-3))
    optimizer.weight_decay: tag(log, interval(3e-2, 3e-1))
    model.activation: choice(relu, silu)
    model.depth: range(2, 5)
    model.width: choice(500, 1000, 1200, 2000) # matrix products are slower at powers of two
    model.dropout: interval(0, 0.4)
    model.input_dropout: interval(0, 0.3)
    train.stop_epoch: choice(50, 100, 200)
  start:
    - optimizer.learning_rate: 0.003
      optimizer.weight_decay: 0.3
      model.activation: relu
      model.depth: 4
      model.width: 1000
      model.dropout: 0.0 # augmentation may regularize enough, and an epoch without dropout is 25% shorter
      model.input_dropout: 0.0
      train.stop_epoch: 200
    - optimizer.learning_rate: 0.003
      optimizer.weight_decay: 0.1
      model.activation: silu
      model.depth: 3
      model.width: 1200
      model.dropout: 0.1
      model.input_dropout: 0.0
      train.stop_epoch: 200
