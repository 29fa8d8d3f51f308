"""A row gets the same prediction from `predict`, `load_model`, the exported model, and served JSON and CSV."""

import io
import itertools

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from tests.serving.support import build_json_request, collect_predictions, serve_model

# The cells of the training file, by column. The header has extra whitespace and a numeric name.
TRAINING_CELLS = {
    "cover": ["None", "Basic", "Full"],
    "veneer": ["None", "NA", "", "Stone", "brick"],
    " depot": ["01", "03", "1e3", "2.50", "A1", "12345678901234567890"],
    "express": ["TRUE", "FALSE", ""],
    "2024": ["0", "1", "2", "7", "N/A"],
    "Pipe  length ": ["1.5", "12", "0.125", "#DIV/0!", "-3e-2"],
    "built": ["15/06/45", "01/02/99", "03/04/1980", ""],
    "at": ["2024-06-05 12:00", "2024-01-31 03:30", "2023-11-02 18:45"],
    "start": ["11:44", "0:05", "3:15 PM", "08:00", "23:59:30", "6:30"],
    "power": ["175.4 kW", "9kW", "60 kW", "12.5 kW", "88 kW", "140 kW", "null"],
}
UNSEEN_CELLS = {
    "cover": ["", "none", "Other"],
    " depot": ["1", "3.0"],
    "express": ["true", "1"],
    "at": ["2024-06-05T12:00+10:00"],
}
ROW_STRATEGY = st.tuples(
    *(st.sampled_from([*cells, *UNSEEN_CELLS.get(name, [])]) for name, cells in TRAINING_CELLS.items())
)
EMPTY_ROW = ("",) * len(TRAINING_CELLS)


def format_csv(rows):
    return "".join(",".join(row) + "\n" for row in [TRAINING_CELLS, *rows])


def train_table_model(path, store, *overrides):
    return pipeline.train(
        "data=table", f"data.path={path}", *overrides, "launcher=inline", f"store.dir={store}", quiet=True
    )


@pytest.fixture
def training_path(tmp_path):
    """Return a CSV file of `TRAINING_CELLS`, with an imbalanced boolean target `late` that depends on every column."""
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({name: generator.choice(cells, 600) for name, cells in TRAINING_CELLS.items()})
    effect = sum(
        frame[name].map(dict(zip(cells, generator.normal(size=9), strict=False)))
        for name, cells in TRAINING_CELLS.items()
    )
    frame["late"] = effect + generator.normal(size=600) > effect.quantile(0.9)
    frame.to_csv(tmp_path / "training.csv", index=False)
    return tmp_path / "training.csv"


@pytest.mark.slow
def test_prediction_is_independent_of_interface_and_of_other_rows(training_path, store, tmp_path, monkeypatch):
    run_id = train_table_model(training_path, store, "data.target=late").run_id
    predictor = pipeline.load_model(run_id, f"store.dir={store}")
    model_uri = pipeline.export(run_id, f"store.dir={store}", to=tmp_path / "model")
    assert len(predictor.features.columns) == len(TRAINING_CELLS)
    mlflow_model, file_numbers = mlflow.pyfunc.load_model(model_uri), itertools.count()
    # Otherwise each call of `predict_file` would load the model again.
    monkeypatch.setattr("pipeline.workflows.predict.load_predictor", lambda *args, **kwargs: predictor)

    def predict_from_file(rows):
        (path := tmp_path / f"{next(file_numbers)}.csv").write_text(format_csv(rows))
        predictions = collect_predictions(run_id, path, store)
        return predictions.assign(prediction=predictions["prediction"] == "True")

    with serve_model(model_uri, tmp_path) as post_request:

        @settings(max_examples=25)
        @given(st.lists(ROW_STRATEGY | st.just(EMPTY_ROW), min_size=1, max_size=4))
        def assert_interfaces_agree(rows):
            expected = pd.concat([predict_from_file([row]) for row in rows], ignore_index=True)
            frame = pd.read_csv(io.StringIO(format_csv(rows)))
            for predictions in (
                predict_from_file(rows),
                predictor.predict(frame),
                pd.concat([predictor.predict(frame[index : index + 1]) for index in range(len(frame))]),
                mlflow_model.predict(frame),
                post_request(data=build_json_request(frame), headers={"Content-Type": "application/json"}),
                post_request(data=format_csv(rows), headers={"Content-Type": "text/csv"}),
            ):
                pd.testing.assert_frame_equal(predictions, expected, check_dtype=False, atol=1e-5)
                assert predictions["prediction"].dtype == bool

        assert_interfaces_agree()

    shuffled = pd.read_csv(training_path).sample(frac=1, random_state=0)
    for model in (predictor, mlflow_model):
        predictions = model.predict(shuffled)
        assert predictions.index.equals(shuffled.index)
        assert predictions["probability_True"].mean() == pytest.approx(shuffled["late"].mean(), abs=0.03)
        assert predictions["prediction"].mean() > shuffled["late"].mean()  # the decision favours the minority class


def test_predict_accepts_empty_rows_and_reports_outliers_and_unseen_categories(
    training_path, stub_trainer, store, tmp_path
):
    run_id = train_table_model(training_path, store, "data.target=late", "train.stop_epoch=1").run_id
    typical_row = [cells[0] for cells in TRAINING_CELLS.values()]
    atypical_rows = [["Other", *typical_row[1:5], length, *typical_row[6:]] for length in ("5000", "-999")]
    (tmp_path / "new.csv").write_text(format_csv([typical_row, EMPTY_ROW, *atypical_rows]) + "\n")
    messages = []
    assert len(collect_predictions(run_id, tmp_path / "new.csv", store, messages.append)) == 4
    assert messages == ["Cells far outside the training range: 2 in Pipe length.", "Unseen categories: 2 in cover."]


@pytest.mark.slow
def test_model_of_headerless_file_accepts_integer_column_names_and_keeps_target_precision(store, tmp_path):
    x, path = np.random.default_rng(0).normal(size=(300, 2)), tmp_path / "headerless.csv"
    np.savetxt(path, np.c_[x, 1.7e9 + x[:, 0] + x[:, 1] ** 2 / 9], "%.4f", ",")
    run = train_table_model(path, store, "data.target=-1", "data.scale=standardize")
    rows = pd.read_csv(path, header=None)
    model = mlflow.pyfunc.load_model(pipeline.export(run.run_id, f"store.dir={store}", to=tmp_path / "model"))
    assert (model.predict(rows)["prediction"] - rows[2]).abs().mean() < 0.1  # float32 has a spacing of 128 at 1.7e9
    assert run.metrics["final/test_rmse"] < 0.1
