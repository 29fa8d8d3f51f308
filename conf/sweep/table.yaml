# The default search space for data=table. Cross-validation makes each trial expensive, so the first trials take
# the hyperparameters under `start`, which are known to work well.
trials: 8
space:
  optimizer.learning_rate: tag(log, interval(1e-2, 6e-2))
  optimizer.weight_decay: tag(log, interval(0.02, 2.0))
  model.width: choice(64, 96, 128)
  model.depth: choice(2, 3, 4)
  model.activation: choice(relu, gelu, silu)
  model.dropout: interval(0, 0.3)
  model.embedding: choice(0, 4)
  model.detail: tag(log, interval(0.4, 10))
  train.stop_epoch: range(8, 41)
start:
  # wide, with smooth embeddings: the best on most tables
  - optimizer.learning_rate: 0.02
    optimizer.weight_decay: 1.5
    model.width: 128
    model.depth: 3
    model.activation: relu
    model.dropout: 0.05
    model.embedding: 4
    model.detail: 0.5
    train.stop_epoch: 24
  # high dropout, for noisy tables
  - optimizer.learning_rate: 0.03
    optimizer.weight_decay: 0.7
    model.width: 128
    model.depth: 2
    model.activation: relu
    model.dropout: 0.25
    model.embedding: 4
    model.detail: 1.0
    train.stop_epoch: 30
  # narrow, with high-frequency embeddings, for steps and spikes
  - optimizer.learning_rate: 0.03
    optimizer.weight_decay: 1.0
    model.width: 64
    model.depth: 3
    model.activation: relu
    model.dropout: 0.0
    model.embedding: 4
    model.detail: 4.0
    train.stop_epoch: 32
  # no numeric embeddings, for small tables
  - optimizer.learning_rate: 0.03
    optimizer.weight_decay: 1.0
    model.width: 64
    model.depth: 3
    model.activation: silu
    model.dropout: 0.0
    model.embedding: 0
    model.detail: 1.0
    train.stop_epoch: 16
  # few epochs, for tables that overfit early
  - optimizer.learning_rate: 0.03
    optimizer.weight_decay: 1.0
    model.width: 64
    model.depth: 3
    model.activation: relu
    model.dropout: 0.0
    model.embedding: 4
    model.detail: 1.0
    train.stop_epoch: 8
  # almost no weight decay, for smooth, noise-free targets such as a simulation's
  - optimizer.learning_rate: 0.03
    optimizer.weight_decay: 0.02
    model.width: 64
    model.depth: 3
    model.activation: gelu
    model.dropout: 0.0
    model.embedding: 0
    model.detail: 1.0
    train.stop_epoch: 40
