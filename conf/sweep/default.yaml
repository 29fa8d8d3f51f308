# The default hyperparameter search space. On the command line, a single value pins a key (model.width=64), and
# Hydra's sweep grammar adds or replaces a dimension (model.dropout=0,0.2). range() excludes its end.
space:
  optimizer.learning_rate: tag(log, interval(1e-4, 1e-1))
  model.width: choice(32, 64, 128, 256, 512)
  model.activation: choice(relu, leaky_relu, tanh, sigmoid)
  train.stop_epoch: range(5, 31)
