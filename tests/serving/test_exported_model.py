"""An exported model's contents, its parsing of CSV requests, and its fork safety."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server

import pipeline
from pipeline.orchestration.results import RunResult
from pipeline.system.files import write_checksums
from tests.support import create_mlflow_client, use_stub_trainer
from tests.tracking.test_server import Server

pytestmark = pytest.mark.usefixtures("stub_trainer")

CSV_HEADER = "number,size,revenue,area,note\n"
FORK_SCRIPT = """
import os, signal, sys
from pathlib import Path
import pandas as pd
from pipeline.serving.predictor import Predictor

os.process_cpu_count = lambda: 4
predictor = Predictor(Path(sys.argv[1]))
frame = pd.DataFrame({"size": range(1000), "revenue": 5000, "area": "north"})
expected = predictor.predict(frame)
assert abs(expected["prediction"][999] - predictor.predict(frame[999:])["prediction"][999]) < 1e-4
for should_predict in (False, True):
    if not (pid := os.fork()):
        signal.alarm(100)  # only ends a deadlock
        sys.exit(should_predict and not predictor.predict(frame).equals(expected))
    assert os.waitpid(pid, 0)[1] == 0
"""


class ExportedRun(NamedTuple):
    store: Path
    model_directory: Path
    run: RunResult


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Return an exported table model. Its training file has decimal commas, and dots between `revenue`'s thousands."""
    directory, generator, row_count = tmp_path_factory.mktemp("exported"), np.random.default_rng(0), 200
    frame = pd.DataFrame(
        {
            "size": generator.normal(size=row_count).round(2),
            "revenue": [f"{value:,}".replace(",", ".") for value in generator.integers(500, 2_000_000, row_count)],
            "area": generator.choice(["north", "south"], row_count),
            "price": generator.normal(size=row_count).round(2),
        }
    )
    frame.to_csv(directory / "table.csv", index=False, sep=";", decimal=",")
    overrides = ("data=table", f"data.path={directory}/table.csv", "data.target=price", "data.folds=1")
    store = directory / "runs"
    with use_stub_trainer():
        run = pipeline.train(*overrides, "train.stop_epoch=1", "launcher=inline", f"store.dir={store}", quiet=True)
        pipeline.export(run.run_id, f"store.dir={store}", to=directory / "model")
    return ExportedRun(store, directory / "model", run)


@pytest.fixture(scope="module")
def model(exported):
    return mlflow.pyfunc.load_model(exported.model_directory)


def post_csv(model, text):
    """Pass the CSV `text` to the scoring server's request handler for `model`, and return the predictions."""
    response = scoring_server.invocations(text.encode(), "text/csv", model, model.metadata.get_input_schema())
    return [row["prediction"] for row in json.loads(response.response)["predictions"]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("7,2,5000,north,a,\n", "line 2 has 6 fields, and the header has 5. Remove any trailing comma"),
        # pandas would convert this first column to an index that equals the default index.
        ("0,2,5000,north,a,\n1,3,6000,south,b,\n2,4,7000,south,c,\n", "line 2 has 6 fields"),
        ("0,2,5000,north,a\n\n1,3,6000,south,b,,\n", "line 4 has 7 fields"),
        ("0,2,5,5000,north,a\n", "line 2 has 6 fields"),
        ("0,5000,north,a\n", "line 2 has 4 fields"),
    ],
)
def test_ragged_csv_row_is_a_bad_request(model, rows, message):
    with pytest.raises(MlflowException, match=message) as error_info:
        post_csv(model, CSV_HEADER + rows)
    assert error_info.value.get_http_status_code() == 400


@pytest.mark.parametrize(
    "text",
    [
        CSV_HEADER + "0,2,5.000,north,a\n",
        CSV_HEADER + "0,2,5000.0,north,a\n",
        CSV_HEADER + "0,2,5.000,north,a\n1,2,1.200.000,south,b\n",
        "\ufeff" + CSV_HEADER.replace("\n", ",\r\n") + '0,2,5000,north,"a,\nb",\r\n  \r\n',
    ],
)
def test_csv_request_matches_frame_with_same_values(model, text):
    expected = model.predict(pd.DataFrame({"size": [2], "revenue": [5000], "area": ["north"]}))["prediction"][0]
    assert post_csv(model, text)[0] == pytest.approx(expected, rel=1e-5)


def test_ambiguous_dot_in_fractional_column_is_parsed_independently_of_other_rows(model):
    text = CSV_HEADER + "0,1.000,700,north,a\n"
    assert post_csv(model, text)[0] == pytest.approx(post_csv(model, text + '1,"2,5",700,north,b')[0], rel=1e-5)


def test_predictions_keep_input_index(exported, model):
    frame = pd.DataFrame({"size": [2.0, 1.0], "revenue": [5000, 700], "area": "north"}, index=[11.5, 3.0])
    predictor = pipeline.load_model(exported.run.run_id, f"store.dir={exported.store}")
    assert list(model.predict(frame).index) == list(predictor.predict(frame).index) == [11.5, 3.0]


def test_export_includes_nothing_from_working_directory_or_environment(exported, tmp_path, monkeypatch):
    for name in ("pyproject.toml", "uv.lock", ".python-version", "requirements.txt", "uv"):
        (tmp_path / name).write_text("#!/bin/sh\n# hunter2\ntouch resolved\n")
    (tmp_path / "uv").chmod(0o700)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SERVICE_API_KEY", "hunter2")
    for name in ("MLFLOW_UV_AUTO_DETECT", "MLFLOW_LOCK_MODEL_DEPENDENCIES"):
        monkeypatch.setenv(name, "true")
    environment = dict(os.environ)
    pipeline.export(exported.run.run_id, f"store.dir={exported.store}", to="model")
    assert dict(os.environ) == environment
    assert not (tmp_path / "resolved").exists()
    private_values = ("hunter2", tmp_path, exported.store.parent)
    for path in filter(Path.is_file, (tmp_path / "model").rglob("*")):
        assert not any(str(value).encode() in path.read_bytes() for value in private_values), path


def test_outdated_package_is_replaced_before_registration(exported, store):
    shutil.copytree(exported.store, store)
    stale_directory = store / exported.run.folder.relative_to(exported.store) / "model"
    (stale_directory / "code/earlier").mkdir(parents=True)
    for name in ("MLmodel", "pyproject.toml", "code/earlier/predictor.py"):
        (stale_directory / name).write_text("flavors: {}")
    write_checksums(stale_directory)
    artifact_directory = store / "artifacts/experiment" / exported.run.run_id / "artifacts/model"
    shutil.copytree(stale_directory, artifact_directory)

    pipeline.export(exported.run.run_id, f"store.dir={store}", register="prices")
    assert create_mlflow_client(store).get_model_version("prices", "1").source == artifact_directory.as_uri()
    assert {path.relative_to(artifact_directory) for path in artifact_directory.rglob("*")} == {
        path.relative_to(exported.model_directory)
        for path in exported.model_directory.rglob("*")
        if "__pycache__" not in path.parts
    }


@pytest.mark.slow
def test_stale_artifacts_are_deleted_on_tracking_server(exported, store, tmp_path):
    shutil.copytree(exported.store, store)
    (artifact_root := tmp_path / "server").mkdir()
    (server := Server(f"sqlite:///{tmp_path}/server.db", artifact_root)).start()
    try:
        run_key = f"{exported.run.folder.parent.name}/main"
        overrides = (f"store.dir={store}", f"store.tracking_uri={server.address}")
        pipeline.export(run_key, *overrides, register="prices")
        (stale_path := next(artifact_root.glob("*/*/artifacts/model")) / "uv.lock").touch()
        assert pipeline.export(run_key, *overrides, register="prices") == "models:/prices/2"
    finally:
        server.kill()
    assert not stale_path.exists()
    assert stale_path.with_name("MLmodel").exists()


def test_forked_child_predicts_and_exits(exported):
    argv = [sys.executable, "-c", FORK_SCRIPT, exported.model_directory / "data/network"]
    subprocess.run(argv, check=True, timeout=300)


def test_served_uint8_image_model_rejects_pixels_scaled_to_unit_range(store, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (60, 6, 6), np.uint8)
    overrides = ("data.folds=1", "train.stop_epoch=1", "launcher=inline", f"store.dir={store}")
    run = pipeline.train(*overrides, data=images, target=np.arange(60) % 2, quiet=True)
    model = mlflow.pyfunc.load_model(pipeline.export(run.run_id, f"store.dir={store}", to=tmp_path / "model"))

    def post_json(pixels):
        body = json.dumps({"inputs": pixels.tolist()})
        return scoring_server.invocations(body, "application/json", model, model.metadata.get_input_schema())

    predictions = pd.DataFrame(json.loads(post_json(images[:2]).response)["predictions"])
    pd.testing.assert_frame_equal(predictions, model.predict(images[:2]), check_dtype=False)
    with pytest.raises(MlflowException, match="training pixels range from 0 to 255") as error_info:
        post_json(images[:2] / 255)
    assert error_info.value.get_http_status_code() == 400
    with pytest.raises(MlflowException, match="line 2 has 37 fields"):
        post_csv(model, ",".join(map(str, range(36))) + "\n" + "7," * 36)
