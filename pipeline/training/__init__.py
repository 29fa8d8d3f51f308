"""Training a network: the compiled epoch, optimizers, schedules, checkpoints and the rules for `auto`."""
