# Augmentation for handwriting and other line drawings. none.yaml explains the keys.
defaults:
  - none
  - _self_

shift: 0.04
turn: 10.0
scale: 0.12
elastic: 0.03
