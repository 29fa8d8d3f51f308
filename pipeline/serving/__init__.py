"""Preprocessing and inference. An exported model bundles this package's *.py files, so all its imports are relative."""

import os

# Disable telemetry. ONNX Runtime reads this once, at initialization, and otherwise writes a device id and sends events.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
