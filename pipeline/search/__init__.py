"""Hyperparameter search: a sweep's specification, its Optuna study, its time budget, and the ranking of its trials."""
