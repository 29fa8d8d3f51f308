# Augmentation for photographs whose mirror image has the same class. none.yaml explains the keys.
defaults:
  - none
  - _self_

shift: 0.08
flip: 0.5
erase: 0.4
