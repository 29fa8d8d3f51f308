# Two noisy concentric circles in 2D, which are not linearly separable. Needs no download.
name: circles
