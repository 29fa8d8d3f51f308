"""Readers that load tables, arrays and image directories, for training (as a `RawDataset`) and for prediction."""
