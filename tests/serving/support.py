"""Serving an exported model, and reading the output of `predict`."""

import io
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import requests

from pipeline.workflows.predict import predict_file
from tests.support import find_free_port, wait_until

# Modules that densesweep needs, and that an exported ONNX model must not import.
BLOCKED_MODULES = ("pipeline", "hydra", "omegaconf", "optuna", "pooch", "submitit", "python_calamine", "xopen")
BLOCKED_MODULES += ("tensorflow", "keras", "onnx")


@contextmanager
def serve_model(model_uri, working_directory):
    """Run `mlflow models serve` without `BLOCKED_MODULES`, and yield a function that posts a request to it.

    That function takes the keywords of `requests.post`, and returns the predictions or raises `ValueError`.
    """
    blocking_code = f"import sys\nsys.modules.update(dict.fromkeys({BLOCKED_MODULES}))\n"
    (working_directory / "sitecustomize.py").write_text(blocking_code)
    port, search_path = find_free_port(), f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = ["-m", model_uri, "--env-manager=local", f"--port={port}"]
    process = subprocess.Popen(
        [sys.executable, "-m", "mlflow", "models", "serve", *options],
        cwd=working_directory,
        env=os.environ | {"PYTHONPATH": str(working_directory), "PATH": search_path},
        start_new_session=True,
    )

    def is_responding():
        assert process.poll() is None
        try:
            return requests.get(f"http://127.0.0.1:{port}/ping", timeout=5).ok
        except requests.RequestException:
            return False

    def post_request(**request_options):
        response = requests.post(f"http://127.0.0.1:{port}/invocations", timeout=120, **request_options)
        if not response.ok:
            raise ValueError(f"{response.status_code} {response.text}")
        return pd.DataFrame(response.json()["predictions"])

    try:
        wait_until(is_responding)
        yield post_request
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def collect_predictions(run, path, store, log_message=lambda message: None, **options):
    """Return all chunks of `predict_file` for the file `path` as one frame, computed in this process."""
    chunks = predict_file(run, path, f"store.dir={store}", log_message=log_message, **options)
    return pd.concat(chunks, ignore_index=True)


def parse_stdout_csv(result):
    """Return the CSV that the command with the `CommandResult` `result` printed."""
    return pd.read_csv(io.StringIO(result.stdout))


def build_json_request(frame):
    return '{"dataframe_records": ' + frame.to_json(orient="records") + "}"
