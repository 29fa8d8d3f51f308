# The root config. Override any key on the command line: densesweep sweep data=mnist model.dropout=0.2
# Each entry of `defaults` selects a file from the directory of that name, which adds its own keys.
defaults:
  - _self_
  - data: digits # digits, mnist, fashion_mnist, cifar10, circles, npz, table, images
  - model: dense # the architecture: dense, table
  - optimizer: adam # adam, adamw, sgd, rmsprop, muon
  - augment: none # data augmentation of training images: none, digits, photos
  - sweep: default # the search space: default, wide, table
  - launcher: local # where trials run: local (worker processes), slurm, inline (this process, for debugging)
  - experiment: null # an overlay from experiment/, applied on top of the groups above

seed: 0 # of weight initialization, shuffling, dropout, augmentation and the sampler

data:
  path: null # your file, directory or URL; for a built-in data set, an offline copy
  sha256: null # the data is rejected unless it has this hash; required for a URL
  task: auto # classification, multilabel, regression
  scale: auto # pixels (to [0, 1]), standardize, none; auto standardizes, except images like MNIST's
  folds: auto # cross-validation folds, with one network per fold; auto is 5, or fewer on large data sets
  val_fraction: auto # with one fold, the fraction of the training rows held out for validation; auto is 0.1
  test_fraction: 0.2 # used if the data has no test set; 0 trains on all rows, as `refit` does
  split_seed: 0 # the random seed of the training, validation and test splits
  fold: 0 # another number selects other validation rows and keeps the same test rows
  group_identical: auto # true: duplicate rows stay in one split; auto does so if they look like copies
  class_weights: auto # true, false; auto weights the loss by class if the classes are imbalanced
  transform: auto # log: a regression is trained on log targets; auto does so for skewed, positive targets
  embed: false # set by model=table: bin numeric columns and index categorical ones, for embedding layers
  reader: 3 # the version of the file parsing rules; a stored run keeps the version that it was trained with

model: # the architecture's keys are in model/dense.yaml
  head: auto # the output activation: softmax, sigmoid, tanh, linear; auto depends on the target
  loss: auto # cross_entropy, mse, mae, huber, poisson
  label_smoothing: auto # auto is 0.1 if the network is calibrated, else 0

optimizer: # each optimizer's own keys are in optimizer/
  learning_rate: 0.001
  weight_decay: 0.0

train:
  stop_epoch: 20 # the number of epochs
  patience: null # early stopping: stop after this many epochs without a lower validation loss
  keep: last # which epoch's weights to keep: last, or best (the lowest validation loss)
  batch_size: auto # auto is 32 below 10,000 training rows, else 128; for muon, about 4 * sqrt(training rows)
  average_weights: true # evaluate and keep the mean of the weights over each epoch
  calibrate: auto # temperature scaling of a classifier on the validation rows; auto does so with several folds
  schedule: constant # of the learning rate; cosine and triangle decay to 0 at stop_epoch
  fraction: 1.0 # train on this fraction of the training rows
  halt_epoch: null # set by a sweep: the epoch at which the trial was pruned
  shortened: [] # set by a sweep: where sweep.timeout truncated the trial, as [[after epoch, new last epoch], ...]
  metric: null # an additional metric to record, named as in sweep.metric; a sweep sets this
  threshold: null # the decision threshold of a binary classifier, for the second class; a refit takes the original's

runtime: # each of these affects bitwise reproducibility, so the logged config records the resolved value
  device: auto # cpu, gpu
  threads: 1 # per worker
  xla: auto # XLA compilation: true, false
  precision: auto # of the hidden layers' matrix products in training: float32, bfloat16 (mixed precision)
  onednn: true # use TensorFlow's oneDNN kernels on the CPU

sweep: # the hyperparameter search; its search space is in sweep/
  trials: 40 # this default applies neither to a grid search nor when you set sweep.timeout
  timeout: null # the command's time budget in seconds; the last trials are truncated to fit
  trial_timeout: null # seconds after which a trial is stopped and marked as failed
  stall_seconds: 60 # a worker that neither computes nor finishes an epoch for this long is replaced
  name: null # default: the data set's name and a hash of the config
  metric: auto # loss, accuracy, balanced_accuracy, roc_auc, average_precision, f1, rmse, mae, r2, or MODULE.FUNCTION
  sampler: tpe # tpe (Bayesian optimization), random, grid
  pruner: asha # asha, hyperband, median, none; a grid search or a sweep over seeds has none unless you set this
  window: auto # trial n is sampled from the results up to trial n - window; auto depends on the number of workers
  max_parameters: null # networks with more parameters are excluded from the search
  ensemble: auto # the maximum number of trials in an ensemble; auto is 8 with several folds and one seed, else 1
  patience: null # stop the search after this many consecutive trials without a better score
  start_from: null # warm start: an earlier sweep, whose five best configurations are tried first
  start: [] # the hyperparameters of the first trials, as in sweep/table.yaml

store:
  dir: runs # the directory of all runs, models and prepared data
  tracking_uri: null # an MLflow server or database; default: MLFLOW_TRACKING_URI, else mlflow.db in store.dir
  checkpoint_seconds: 60 # the checkpoint interval; an interruption loses at most this much, plus the current epoch
