"""The requests that densesweep sends to MLflow, and how it reports a server's errors."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

import pipeline
from tests.support import create_mlflow_client, run_cli

RUN_ID = "0123456789abcdef" * 2


@pytest.fixture
def failing_server():
    """Return a loopback server that responds to every request with its `status` and `body`, and counts the requests."""

    class RequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.request_count += 1
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(server.body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        server.request_count, server.body, server.uri = 0, "Refused", f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


def rerun_from_server(server, store, expected_exit_code):
    """Run `densesweep rerun` for a run id that only `server` could resolve, and return its stderr."""
    override = f"store.tracking_uri={server.uri}"
    return run_cli("rerun", RUN_ID, override, store=store, expected_exit_code=expected_exit_code).stderr


@pytest.mark.parametrize("status", [401, 403, 429, 503])
def test_server_error_is_not_retried_or_reported_as_missing_run(failing_server, store, status):
    failing_server.status = status
    stderr = rerun_from_server(failing_server, store, expected_exit_code=1)
    assert "There is no run" not in stderr
    assert str(status) in stderr.replace(failing_server.uri, "").replace(str(failing_server.server_port), "")
    assert ("MLFLOW_TRACKING_TOKEN" in stderr) == (status in (401, 403))
    assert failing_server.request_count == 1


def test_run_unknown_to_server_is_reported_as_missing(failing_server, store):
    failing_server.status, failing_server.body = 404, json.dumps({"error_code": "RESOURCE_DOES_NOT_EXIST"})
    assert "There is no run" in rerun_from_server(failing_server, store, expected_exit_code=2)


def test_callers_own_client_keeps_default_retries(failing_server, store, monkeypatch):
    failing_server.status = 503
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    rerun_from_server(failing_server, store, expected_exit_code=1)
    failing_server.request_count = 0
    with pytest.raises(MlflowException):
        MlflowClient(failing_server.uri).get_run(RUN_ID)
    assert failing_server.request_count == 1 + 7  # MLflow's documented default


def test_column_names_that_collide_after_sanitizing_get_distinct_params(stub_trainer, store):
    generator = np.random.default_rng(0)
    column_names = ["Discount ($)", "Discount (%)", "x" * 300 + "a", "x" * 300 + "b"]
    frame = pd.DataFrame({name: pd.Categorical(generator.choice(["low", "high"], 100)) for name in column_names})
    overrides = ("train.stop_epoch=1", "data.folds=1", "model=dense", "launcher=inline", f"store.dir={store}")
    result = pipeline.train(*overrides, data=frame, target=generator.normal(size=100), quiet=True)
    run = create_mlflow_client(store).get_run(result.run_id)
    assert run.info.status == "FINISHED"
    assert [value for key, value in run.data.params.items() if key.startswith("data.types.")] == ["category"] * 4
