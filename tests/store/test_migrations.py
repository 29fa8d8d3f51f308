"""Stores that earlier releases wrote. The archives in tests/stores/ are never changed, and need real TensorFlow."""

import io
import json
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.data.readers.builtin_datasets import load_bundled_dataset
from pipeline.errors import CorruptFileError
from pipeline.search.sweep_spec import SweepSpec
from pipeline.store.migrations import migrate_record_json, migrate_sweep_spec_json
from pipeline.store.record_types import RunKey, parse_record
from pipeline.store.store import Store
from tests.support import REPOSITORY_ROOT, assert_sweep_consistent, run_cli

INLINE = "launcher=inline"
TABLE_SWEEP_OVERRIDES = ("sweep.trials=3", "model.width=8", INLINE, "data=table", "model=dense", "data.folds=1")
MESSY_SWEEP_NAME, CLEAN_SWEEP_NAME = "messy-d1373152", "clean-7e6b0e9a"
FORMAT_1_SWEEP_ID = "sweep-b086de7b3251"


def extract_store(archive_name, directory):
    """Extract the archive into `directory`, and return the path of its store."""
    with tarfile.open(REPOSITORY_ROOT / f"tests/stores/{archive_name}.tar.xz") as archive:
        archive.extractall(directory)
    return directory / "runs"


@pytest.fixture
def format_1_store(tmp_path):
    return Store(extract_store("format-1", tmp_path))


@pytest.fixture
def table_store(tmp_path, monkeypatch):
    """Return a store that f92acb8 wrote, and change to the directory with its tables, predictions and exported model.

    That release kept the total row of messy.csv, excluded its column with a unit, and merged a and A in letters.csv.
    """
    monkeypatch.chdir(tmp_path)
    return extract_store("format-1-tables", tmp_path)


def assert_reproduced(rerun_result, expected_metrics):
    """Assert bitwise equality in the environment that wrote the archive, and a similar test loss in any other."""
    if not any(change.startswith(("cpu", "tensorflow", "keras", "system")) for change in rerun_result.changes):
        assert rerun_result.identical, rerun_result.differences
    assert rerun_result.metrics["final/test_loss"] == pytest.approx(expected_metrics["final/test_loss"], rel=0.02)
    assert not any(change.startswith("data.reader") for change in rerun_result.changes)


def test_format_1_sweep_record_and_spec_are_migrated(format_1_store):
    record = format_1_store.records.load(RunKey(FORMAT_1_SWEEP_ID))
    assert record.winner == RunKey(FORMAT_1_SWEEP_ID, "trial-00000")
    assert (record.final_trial_count, record.resume_time) == (3, 1798899957.7880983)
    assert SweepSpec.from_store(format_1_store, FORMAT_1_SWEEP_ID).name == "fixture"


@pytest.mark.parametrize(
    ("kind", "expected_fields"),
    [
        ("run", {"rerun_of": RunKey("a", "b")}),
        ("finalist", {"trial_key": RunKey("a", "b"), "repeat_index": 4}),
        ("trial", {"number": 4}),
    ],
)
def test_format_1_origin_and_number_are_migrated_by_kind(format_1_store, kind, expected_fields):
    path = format_1_store.paths.get_run_directory(RunKey(FORMAT_1_SWEEP_ID, "trial-00000")) / "record.json"
    stored = json.loads(path.read_bytes()) | {"kind": kind, "origin": "a/b", "number": 4, "metrics": {"x": np.nan}}
    record = parse_record(json.dumps(stored).encode())
    assert {name: getattr(record, name) for name in expected_fields} == expected_fields
    assert np.isnan(record.metrics["x"])


def test_truncated_format_1_record_is_reported_as_corrupt(format_1_store):
    path = format_1_store.paths.get_run_directory(RunKey(FORMAT_1_SWEEP_ID)) / "record.json"
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(CorruptFileError):
        format_1_store.records.load(RunKey(FORMAT_1_SWEEP_ID))


def test_current_json_is_not_rewritten(tmp_path):
    store = extract_store("format-3", tmp_path)
    for filename, migrate in (("record.json", migrate_record_json), ("plan.json", migrate_sweep_spec_json)):
        content = next(store.glob(f"records/*/main/{filename}")).read_bytes()
        assert migrate(content) is content


def test_loading_format_1_records_does_not_import_pandas(format_1_store):
    script = (
        "import pathlib, sys; from pipeline.store.store import Store; "
        "assert Store(pathlib.Path(sys.argv[1])).records.load_sweeps(); assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, format_1_store.root], check=True)


@pytest.mark.parametrize(
    "archive_name", ["format-1", *(pytest.param(name, marks=pytest.mark.slow) for name in ("format-2", "format-3"))]
)
def test_store_of_each_format_opens_predicts_reruns_and_resumes(tmp_path, archive_name):
    """They were written by `sweep sweep.name=fixture sweep.trials=3 model.width=8`, at c9a754e, 5b1bacc and 8ce92df."""
    store, digits = extract_store(archive_name, tmp_path), load_bundled_dataset("digits")
    (sweep,) = run_cli("list", "--json", store=store).json["sweeps"]
    predictions = pipeline.load_model("fixture", f"store.dir={store}").predict(digits["x_test"])
    assert np.mean(predictions["prediction"] == digits["y_test"]) == sweep["metrics"]["final/test_accuracy"]
    assert_reproduced(pipeline.rerun("fixture", f"store.dir={store}", INLINE, quiet=True), sweep["metrics"])

    overrides = ("sweep.name=fixture", "sweep.trials=4", "model.width=8", INLINE)
    result = run_cli("sweep", *overrides, "--json", store=store).json
    assert result["run_id"] == sweep["run_id"]
    assert_sweep_consistent(store, result, 4)


@pytest.mark.slow
def test_stored_cross_validated_ensemble_predicts_and_reruns(tmp_path, monkeypatch):
    """It was written at d1977f2, by a sweep of three narrow networks with `model=table`."""
    monkeypatch.chdir(tmp_path)
    extract_store("format-2-ensemble", tmp_path)
    predictions = pipeline.load_model("fixture").predict(pd.read_csv("shops.csv"))
    pd.testing.assert_frame_equal(predictions, pd.read_csv("shops.answers.csv"), check_dtype=False, atol=1e-5)
    (sweep,) = run_cli("list", "--json").json["sweeps"]
    assert_reproduced(pipeline.rerun("fixture", "data.path=shops.csv", INLINE, quiet=True), sweep["metrics"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "path"), [("photos", "photos"), ("arrays", "arrays.npz"), ("wards", "wards.xlsx")])
def test_stored_run_keeps_preprocessing_that_reader_3_changed(tmp_path, monkeypatch, name, path):
    """Written at 762653d: uncentered images with a skipped file, an unused x_val, and merged cells with leakage."""
    monkeypatch.chdir(tmp_path)
    store = extract_store("format-2-readers", tmp_path)
    rows = pd.read_excel(path, engine="calamine").head(6) if name == "wards" else np.load(f"{name}.rows.npy")
    model = pipeline.load_model(name)
    expected = pd.read_csv(f"{name}.predictions.csv")
    pd.testing.assert_frame_equal(model.predict(rows), expected, check_dtype=False, atol=1e-6)

    shutil.rmtree(store / "data")
    overrides, metrics = (f"data.path={path}", INLINE), pipeline.load_sweep(name).best.metrics
    assert_reproduced(pipeline.rerun(name, *overrides, quiet=True), metrics)
    assert pipeline.load_model(pipeline.refit(name, *overrides, quiet=True).run_id).features == model.features
    assert len(pipeline.confirm(name, *overrides, top=1, repeats=2, quiet=True).confirmation.winner.scores) == 2


@pytest.mark.slow
def test_stored_table_models_predict_and_export_unchanged(table_store):
    import mlflow.pyfunc

    for sweep_name, table_name in ((MESSY_SWEEP_NAME, "messy"), (CLEAN_SWEEP_NAME, "clean")):
        predictions = pd.read_csv(io.StringIO(run_cli("predict", sweep_name, f"{table_name}.csv").stdout))
        pd.testing.assert_frame_equal(predictions, pd.read_csv(f"{table_name}.answers.csv"), rtol=1e-5)
    rows = pd.read_csv("messy.csv", dtype=str, keep_default_na=False)
    for model_path in ("model", pipeline.export(MESSY_SWEEP_NAME, to="new-export")):
        predictions = mlflow.pyfunc.load_model(model_path).predict(rows)
        np.testing.assert_allclose(predictions, pd.read_csv("messy.answers.csv"), rtol=1e-5)


@pytest.mark.parametrize("missing", ["source file", "prepared arrays"])
def test_stored_runs_rerun_with_their_original_preprocessing(table_store, missing):
    listing = run_cli("list", "--json").json
    if missing == "prepared arrays":
        shutil.rmtree(table_store / "data")
    for run in (listing["sweeps"][0], listing["runs"][0]):
        path = f"{run['experiment']}.csv" if missing == "prepared arrays" else "missing.csv"
        assert_reproduced(pipeline.rerun(run["run_id"], f"data.path={path}", INLINE, quiet=True), run["metrics"])


@pytest.mark.slow
def test_same_command_resumes_a_stored_sweep_unless_its_preprocessing_changed(table_store):
    clean_result = pipeline.sweep(*TABLE_SWEEP_OVERRIDES, "data.path=clean.csv", "data.target=late", quiet=True)
    assert clean_result.sweep == CLEAN_SWEEP_NAME
    messy_overrides = (*TABLE_SWEEP_OVERRIDES, "data.path=messy.csv", "data.target=fee")
    new_result = pipeline.sweep(*messy_overrides, quiet=True)
    assert new_result.sweep != MESSY_SWEEP_NAME
    assert new_result.best.metrics["final/test_rmse"] < 100

    shutil.rmtree(table_store / "data")
    named_result = pipeline.sweep(*messy_overrides, f"sweep.name={MESSY_SWEEP_NAME}", quiet=True)
    assert len(named_result.trials) == 3
    assert named_result.trials["final/test_rmse"].min() > 1000  # its data still includes the total row
