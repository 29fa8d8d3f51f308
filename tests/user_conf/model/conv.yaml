_target_: user_models.convolutional
filters: 4
