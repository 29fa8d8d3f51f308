"""Deciding whether a run has to be converted to ONNX."""

from pathlib import Path

from pipeline.serving.predictor import ONNX_DIRECTORY, ONNX_ERROR_FILENAME
from pipeline.system.files import find_corrupt_file

# An empty file beside ONNX_ERROR_FILENAME. Increment its number when more models become convertible, to retry failures.
CONVERTER_MARKER_FILENAME = "converter-2"


def should_convert_to_onnx(run_directory: Path) -> bool:
    """Return whether the conversion in `run_directory` is missing or corrupt, or failed with an earlier converter."""
    onnx_directory = run_directory / ONNX_DIRECTORY
    has_failed = (onnx_directory / ONNX_ERROR_FILENAME).exists()
    is_stale_failure = has_failed and not (onnx_directory / CONVERTER_MARKER_FILENAME).exists()
    return is_stale_failure or bool(find_corrupt_file(onnx_directory))
