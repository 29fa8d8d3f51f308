"""Configuration: the typed schema, its composition with Hydra, command-line overrides and search spaces."""
