# Data augmentation of training images, resampled in every epoch. 0 disables a transformation. Each key can be swept.
shift: 0.0 # the maximum translation in each direction, as a fraction of the image's side
turn: 0.0 # the maximum rotation in degrees
scale: 0.0 # the maximum zoom: 0.1 is up to 10% larger or smaller, in height and in width
elastic: 0.0 # elastic deformation: the mean displacement of a pixel, as a fraction of the side
flip: 0.0 # the probability of a horizontal flip
erase: 0.0 # random erasing: the maximum side of the erased rectangle, as a fraction of the image's
