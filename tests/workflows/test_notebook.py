"""The API in a real Jupyter kernel, and the progress lines that a notebook gets."""

import json
import re
import sys

import pytest
from jupyter_client.manager import start_new_kernel

from pipeline.config.compose import ConfigRequest
from pipeline.orchestration.progress import ProgressDisplay
from pipeline.store.record_types import RunKey, SingleRunRecord
from pipeline.store.store import Store
from tests.serving.support import serve_model
from tests.support import REPOSITORY_ROOT, count_finished_trials, wait_until
from tests.test_docs import find_code_blocks

PAGE_PATH = REPOSITORY_ROOT / "docs/notebook.md"
MESSAGE_TIMEOUT_SECONDS = 400  # only ends a hang
DEFINITIONS_CELL = """
import keras
import numpy as np
from keras import layers

from dataclasses import dataclass

UNITS = 8

@dataclass
class Sizes:
    units: int = UNITS

class Double(keras.Layer):
    def call(self, x):
        return 2 * x

def apply_hidden_layer(x):
    return Double()(layers.Dense(Sizes().units, activation="relu")(x))

def build_model(input_shape, outputs):
    x = keras.Input(input_shape)
    return keras.Model(x, layers.Dense(outputs)(apply_hidden_layer(x)))

def compute_hit_rate(targets, predictions):
    return np.mean(np.abs(targets - predictions) < 50)
"""
TRAINING_CELL = """
import shutil

import pipeline
from sklearn.datasets import load_diabetes

x, y = load_diabetes(return_X_y=True)
overrides = {"model": build_model, "train": {"metric": compute_hit_rate, "stop_epoch": 2}}
run = pipeline.train(overrides, "data.folds=1", "data.task=regression", data=x, target=y)
model = pipeline.load_model(run.run_id, trust_code=True)
assert model.uses_onnx and len(model.predict(x)) == len(x)
assert "class Double" in (run.folder / "model_source.py").read_text()
assert "def compute_hit_rate" in (run.folder / "metric_source.py").read_text()
shutil.move("runs", "moved")
shutil.rmtree("moved/data")
assert pipeline.rerun(run.run_id, "store.dir=moved", trust_code=True).identical
"""


class Kernel:
    """A Jupyter kernel whose working directory is `directory`."""

    def __init__(self, directory):
        self.manager, self.client = start_new_kernel(cwd=directory)
        assert self.manager.kernel_spec.argv[0] in ("python", sys.executable)

    def run_cell(self, code, expected_status="ok", interrupt_when=None):
        """Execute `code`, and return its outputs by MIME type, with stdout and stderr under "streams".

        The cell is interrupted as soon as `interrupt_when()` is true.
        """
        messages, request_id = [], self.client.execute(code)
        if interrupt_when:
            wait_until(interrupt_when)
            self.manager.interrupt_kernel()
        while not messages or messages[-1]["content"].get("execution_state") != "idle":
            messages.append(self._receive_message(self.client.get_iopub_msg, request_id))
        reply = self._receive_message(self.client.get_shell_msg, request_id)["content"]
        assert reply["status"] == expected_status, "\n".join(reply.get("traceback", []))
        contents = [message["content"] for message in messages]
        outputs = {mime_type: text for content in contents for mime_type, text in content.get("data", {}).items()}
        return outputs | {"streams": "".join(content.get("text", "") for content in contents)}

    @staticmethod
    def _receive_message(get_message, request_id):
        """Return the next message for `request_id`. After a slow start, replies to readiness probes precede it."""
        while (message := get_message(timeout=MESSAGE_TIMEOUT_SECONDS))["parent_header"].get("msg_id") != request_id:
            continue
        return message


@pytest.fixture
def kernel(tmp_path):
    kernel = Kernel(tmp_path)
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_documented_notebook_resumes_after_an_interrupt_and_serves_its_model(kernel, tmp_path):
    sweep_cell, predict_cell, export_cell = find_code_blocks(PAGE_PATH, "python")
    kernel.run_cell(sweep_cell, "error", interrupt_when=lambda: count_finished_trials(tmp_path / "runs"))
    outputs = kernel.run_cell(sweep_cell)
    assert "Resuming" in outputs["streams"]
    assert not re.search("[\r\x1b]", outputs["streams"])
    assert re.search(r"^\[3/3\] #\d .*: complete at epoch \d+, val .* \(best .*\)$", outputs["streams"], re.MULTILINE)
    assert len(outputs["streams"].splitlines()) < 10
    assert all(text in outputs["text/html"] for text in ("3 complete", "val rmse", "<img"))
    assert kernel.run_cell("pipeline.load_sweep(result.sweep).best == result.best")["text/plain"] == "True"
    assert "upper" in kernel.run_cell(predict_cell)["text/html"]
    assert len(kernel.run_cell(export_cell)["streams"].splitlines()) < 20
    assert "no test score" in kernel.run_cell("final")["text/html"]
    with serve_model(str(tmp_path / "model"), tmp_path) as post_request:
        body = json.loads(re.search(r"--json '(.*)'", PAGE_PATH.read_text())[1])
        (prediction,) = post_request(json=body)["prediction"]
    assert 150 < prediction < 280  # least squares predicts 213


@pytest.mark.slow
def test_model_and_metric_defined_in_a_cell_train_and_are_stored_with_the_run(kernel):
    kernel.run_cell(DEFINITIONS_CELL)
    kernel.run_cell(TRAINING_CELL)


def build_notebook_display():
    display = ProgressDisplay()
    display.is_notebook = True
    return display


def build_record(name, **fields):
    config = ConfigRequest.from_overrides(["train.stop_epoch=200"]).compose_config().to_run_config()
    return SingleRunRecord(key=RunKey(name), name=name, experiment="", config=config, **fields)


@pytest.mark.parametrize(
    ("total", "expected_counters"),
    [
        (50, [f"[{count}/50]" for count in (*range(1, 50, 5), 50)]),
        (None, [f"[{count}]" for count in (1, 2, 3, 5, 8, 12, 18, 27, 41)]),
    ],
)
def test_notebook_logs_about_ten_lines_for_a_sweep_with_the_best_score(store, capsys, total, expected_counters):
    store, keys = Store.open(store, create_missing=True), []
    template = build_record("run", state="complete", curves={"val/loss": [2.0, 1.0]}, epoch_end_times=[0, 1])
    with build_notebook_display().track_progress(store, lambda: keys, total, "loss", "trials") as refresh_progress:
        for index in range(50):
            keys.append(RunKey(f"run-{index}"))
            metrics = {"final/val_loss": 0.25 if index == 3 else 1.0}
            store.records.save(template.model_copy(update={"key": keys[-1], "metrics": metrics}))
            refresh_progress()
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[0] for line in lines] == expected_counters
    assert re.search(r"val loss 1\S* \(best 0\.250*\)$", lines[-1])


def test_notebook_logs_about_ten_lines_for_a_single_run(store, capsys):
    store, record = Store.open(store, create_missing=True), build_record("run", state="running")
    with build_notebook_display().track_progress(store, lambda: [record.key], 1, "loss", "run") as refresh_progress:
        for epoch in range(201):
            record.curves, record.epoch_end_times = {"val/loss": [1.0] * (epoch + 1)}, [0.0] * (epoch + 1)
            store.records.save(record)
            refresh_progress()
    counters = [line.partition(":")[0] for line in capsys.readouterr().err.splitlines()]
    assert counters == [f"epoch {epoch}/200" for epoch in range(0, 201, 20)]
