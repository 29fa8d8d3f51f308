# Adam with decoupled weight decay.
defaults:
  - adam
  - _self_

name: adamw
weight_decay: 0.004
