"""Metrics, confidence intervals, calibration, decision thresholds, ensemble selection and diagnosis."""
