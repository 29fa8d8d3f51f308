"""Read a data set, and fit its preprocessing: column types, class labels, splits and data leakage checks."""
