# 60,000 colour photographs of 32 x 32 pixels (Krizhevsky).
name: cifar10
scale: standardize
