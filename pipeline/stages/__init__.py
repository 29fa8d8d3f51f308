"""Implement the five stages of a run: download, prepare, train, evaluate and plot."""
