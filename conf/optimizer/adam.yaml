name: adam
beta_1: 0.9
beta_2: 0.999
epsilon: 1.0e-7
