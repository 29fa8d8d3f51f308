name: rmsprop
rho: 0.9
momentum: 0.0
epsilon: 1.0e-7
