"""Experiment tracking with MLflow: syncing the store's records to it, serving its UI, and packaging models for it."""

import os

# MLflow reads these variables at import time.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_MODEL_CATALOG_URI"] = ""
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
