"""Architectures, output heads, ensembles, baselines and ONNX conversion. Only workers load TensorFlow."""
