# Stochastic gradient descent with momentum.
name: sgd
learning_rate: 0.01
momentum: 0.9
nesterov: false
