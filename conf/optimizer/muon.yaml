# Muon for the hidden layers' kernels, and Adam for all other weights. The default for data=table.
name: muon
learning_rate: 0.03
weight_decay: 1.0
momentum: 0.9
