"""What a trained regression run provides: kept columns, intervals, out-of-fold predictions and importances."""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.cli.table_writer import write_table_chunks
from pipeline.errors import InputError
from pipeline.evaluation.result import Evaluation
from pipeline.orchestration.results import SweepResult
from pipeline.workflows.predict import predict_file
from tests.serving.support import parse_stdout_csv
from tests.support import load_trial_records, run_cli, use_stub_trainer


class HouseSweep(NamedTuple):
    store: Path
    frame: pd.DataFrame
    overrides: tuple[str, ...]  # without store.dir and sweep.trials
    result: SweepResult


def generate_houses(row_count, seed):
    """Return a table whose `price` depends on `size` and `area`, and not on `noise`."""
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame({"id": [f"{number:05}" for number in generator.permutation(row_count)]})
    frame = frame.assign(
        size=generator.normal(size=row_count),
        noise=generator.normal(size=row_count),
        area=generator.choice(list("abc"), row_count),
    )
    price = 4 * frame["size"] + 2 * (frame["area"] == "a") + generator.normal(size=row_count)
    return frame.assign(price=price).round(3)


@pytest.fixture(scope="module")
def house_sweep(tmp_path_factory):
    """Return a sweep of three trials that TensorFlow trained."""
    directory, frame = tmp_path_factory.mktemp("houses"), generate_houses(1500, 0)
    frame.loc[[3, 700], "price"] = np.nan  # these rows are dropped, which must not shift the other rows' indices
    frame.to_csv(directory / "houses.csv", index=False)
    overrides = ("data=table", f"data.path={directory}/houses.csv", "data.target=price", "data.folds=2")
    overrides += ("model.width=16", "launcher=inline")
    with use_stub_trainer(False):
        result = pipeline.sweep(*overrides, "sweep.trials=3", f"store.dir={directory}/runs", quiet=True)
    return HouseSweep(directory / "runs", frame, overrides, result)


def test_predict_writes_kept_columns_and_intervals_with_nominal_coverage(house_sweep, tmp_path):
    (houses := generate_houses(3000, 1)).to_csv(tmp_path / "new.csv", index=False)
    options = ("--keep=ID", "--keep=size", "--interval=0.9", "--to", tmp_path / "out.parquet")
    run_cli("predict", "best", tmp_path / "new.csv", *options, store=house_sweep.store)
    predictions = pd.read_parquet(tmp_path / "out.parquet")
    assert list(predictions) == ["id", "size", "prediction", "lower", "upper"]
    assert list(predictions["id"]) == list(houses["id"])
    assert houses["price"].between(predictions["lower"], predictions["upper"]).mean() == pytest.approx(0.9, abs=0.03)


def test_invalid_row_leaves_existing_output_file_unchanged(house_sweep, tmp_path):
    (tmp_path / "invalid.csv").write_text(generate_houses(3000, 1).to_csv(index=False) + "1,far,0,a,1\n")
    (output_path := tmp_path / "out.parquet").write_text("earlier output")
    chunks = predict_file("best", tmp_path / "invalid.csv", f"store.dir={house_sweep.store}", log_message=print)
    with pytest.raises(InputError, match="'far' is not a number"):
        write_table_chunks(chunks, str(output_path))
    assert output_path.read_text() == "earlier output"


def test_predict_refuses_to_overwrite_its_input(house_sweep, tmp_path):
    (path := tmp_path / "new.csv").write_text(text := generate_houses(5, 1).to_csv(index=False))
    result = run_cli("predict", "best", path, "--to", path, store=house_sweep.store, expected_exit_code=2)
    assert "would be overwritten" in result.stderr
    assert path.read_text() == text


def test_onnx_model_matches_keras_model(house_sweep):
    model = pipeline.load_model("best", f"store.dir={house_sweep.store}")
    encoded = model.features.encode_rows(model.features.parse_rows(house_sweep.frame, "point"))
    assert model.uses_onnx
    expected = model.trace_model()(np.ascontiguousarray(encoded))
    np.testing.assert_allclose(model.load_forward_function()(encoded), expected, 1e-4, 1e-4)


def test_out_of_fold_predictions_reproduce_logged_metrics(house_sweep):
    rows = parse_stdout_csv(run_cli("rows", "best", store=house_sweep.store)).set_index("row")
    assert list(rows.index) == list(house_sweep.frame.dropna().index)
    mae_by_split = (rows["prediction"] - house_sweep.frame["price"]).abs().groupby(rows["split"]).mean()
    expected = [house_sweep.result.best.metrics[f"final/{split}_mae"] for split in ("test", "val")]
    assert list(mae_by_split) == pytest.approx(expected, 1e-4)
    assert set(rows.query("split == 'train'")["fold"]) == {0, 1}


def test_permutation_importance_is_proportional_to_explained_variance(house_sweep):
    importances = Evaluation.from_directory(house_sweep.result.best.folder).permutation_importances
    # A permutation adds twice the column's variance contribution to the error: 16 for size, and 8/9 for area.
    assert importances["size"] / importances["area"] == pytest.approx(18, rel=0.35)
    assert abs(importances["noise"]) < importances["area"] / 5
    assert "Feature importance" in house_sweep.result.report.read_text()


def test_start_from_reuses_best_hyperparameters_and_resumes(house_sweep, stub_trainer, store):
    shutil.copytree(house_sweep.store, store)
    overrides = (*house_sweep.overrides, "seed=1", "sweep.trials=1", "sweep.start_from=best", f"store.dir={store}")
    result = pipeline.sweep(*overrides, quiet=True)
    assert result.best.params == house_sweep.result.best.params
    assert pipeline.sweep(*overrides, quiet=True).sweep == result.sweep != house_sweep.result.sweep
    assert len(load_trial_records(store)) == 4


def test_refit_trains_on_all_rows_and_reports_no_test_score(copied_stub_store):
    result = run_cli("refit", "best", "launcher=inline", store=copied_stub_store)
    assert "1,797 training, 0 validation and 0 test rows" in result.stderr
    assert "no test score" in result.stdout
