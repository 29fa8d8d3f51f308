# A fully connected network (multilayer perceptron, MLP). 784-256-128-10 is width 256, depth 2, taper 0.5.
width: 128 # units in the first hidden layer
depth: 1 # hidden layers; 0 is a linear model
taper: 1.0 # each hidden layer's width as a multiple of the previous layer's
activation: relu # leaky_relu, tanh, sigmoid, or the name of another Keras activation
slope: 0.2 # the negative slope of leaky_relu
init: glorot # the kernel initializer: glorot, he, normal; biases start at zero
init_std: 0.05 # the standard deviation of init=normal
dropout: 0.0 # the dropout rate after each hidden layer
input_dropout: 0.0 # the dropout rate of the inputs
l1: 0.0 # L1 regularization
l2: 0.0 # L2 regularization
batch_norm: false # batch normalization in each hidden layer
whiten: 0 # PCA whitening: the number of principal components to keep; 0 is off, and auto is up to 250, for images
embedding: 0 # the size of the learned embedding of each numeric column of a table; 0 is off; needs data.embed
detail: 3.0 # the cutoff frequency of those embeddings: a higher one fits sharper steps and spikes
