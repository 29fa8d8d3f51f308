"""Data frames, mappings and functions as arguments of the API, and scikit-learn's interface."""

import inspect
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pipeline
from benchmarks.estimator_checks import generate_checks
from pipeline.config.notebook_source import build_module_source
from pipeline.config.search_space import compose_sweep
from pipeline.errors import InputError
from pipeline.orchestration.in_memory_inputs import build_request
from pipeline.run import load_data
from pipeline.store.store import Store
from tests.support import build_data_request


def generate_sales():
    """Return a frame with a shuffled index and a column of each type, and a target that depends on its `size`."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "size": rng.normal(size=300),
            "floor": pd.Categorical(rng.integers(0, 9, 300)),
            "zip": rng.choice(["01234", "99999", "00042"], 300),
            "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 700, 300), "D"),
            7: pd.array(rng.integers(0, 9, 300), "Int64"),
            "mixed": rng.choice(np.array(["a", 1, None], object), 300),
        },
        rng.permutation(300),
    )
    return frame, (3 * frame["size"] + rng.normal(0, 0.5, 300)).rename("price, net")


FRAME, PRICE = generate_sales()


def compose_data_config(store, frame, target, *overrides):
    return build_data_request([{"store.dir": store}, *overrides], frame, target).compose_config().data


def test_frame_keeps_its_column_types_and_equal_data_gets_the_same_file(store):
    data_config = compose_data_config(store, FRAME.join(PRICE), PRICE.name)
    assert data_config == compose_data_config(store, FRAME, PRICE)
    data_info = load_data(data_config, Store(store)).dataset.info
    assert [column.name for column in data_info.features.columns] == list(map(str, FRAME))
    expected_kinds = ["number", "category", "category", "date", "number", "category"]
    assert [column.kind for column in data_info.features.columns] == expected_kinds
    assert data_info.target.columns == ["price, net"]


@pytest.mark.parametrize(
    ("data", "target", "message"),
    [
        (FRAME, "sise", "Did you mean size"),
        (FRAME, PRICE.sort_index(), "another index"),
        (FRAME, np.zeros(5), "5 values"),
        (FRAME, None, "needs target"),
        (FRAME, FRAME["size"] + 1, "rename one"),
        (FRAME.assign(wave=1j), PRICE, "wave holds complex"),
        (FRAME.assign(blob=b"\xff"), PRICE, "blob holds bytes"),
        ("sales.csv", "y", "pandas frame"),
    ],
)
def test_invalid_data_is_rejected_and_leaves_no_file(store, data, target, message):
    with pytest.raises(InputError, match=message):
        build_data_request([{"store.dir": store}], data, target)
    assert not list(store.glob("inputs/*"))


def test_interval_period_and_sparse_columns_encode_equally_in_training_and_prediction(store):
    frame = pd.DataFrame({"interval": pd.cut(FRAME["size"], 3), "month": FRAME["sold"].dt.to_period("M")})
    frame = frame.assign(sparse=FRAME["size"].clip(0).astype(pd.SparseDtype(float, 0)))
    dataset = load_data(compose_data_config(store, frame, PRICE), Store(store)).dataset
    features = dataset.info.features
    assert [column.kind for column in features.columns] == ["category", "date", "number"]
    np.testing.assert_array_equal(features.encode_rows(features.parse_rows(frame, "point")), dataset.load_array("x"))


def test_rows_with_zero_weight_do_not_affect_the_prepared_data(store):
    weighted_rows = FRAME[["size"]].assign(price=PRICE, w=1.0)
    all_rows = pd.concat([weighted_rows.assign(price=9999, size=50, w=0.0), weighted_rows])
    expected, actual = (
        load_data(compose_data_config(store, frame, "price", "data.weight=w"), Store(store)).dataset
        for frame in (weighted_rows, all_rows)
    )
    for name in ("x", "y", "weights"):
        np.testing.assert_array_equal(actual.load_array(name), expected.load_array(name))


def test_table_with_one_numeric_feature_trains(store):
    """The number and its bin are two inputs, but span no plane for the plot of decision regions."""
    overrides = ("train.stop_epoch=2", "data.folds=2", "launcher=inline", f"store.dir={store}")
    assert pipeline.train(*overrides, data=FRAME[["size"]], target=PRICE > 0, quiet=True).state == "complete"


def test_invalid_cell_is_reported_by_its_row_and_column_in_the_frame(store):
    frame = pd.DataFrame({"size": [*range(5), np.inf, *range(94)], "y": np.arange(100) % 2})
    with pytest.raises(InputError, match=r"^data= \(its rows counted from 1\): row 6, column size"):
        pipeline.train({"store.dir": store}, "launcher=inline", data=frame, target="y")


def test_every_public_name_has_an_inspectable_signature():
    assert all(inspect.signature(getattr(pipeline, name)).parameters for name in pipeline.__all__)


def test_mapping_overrides_equal_their_command_line_form():
    mapping = {"model": {"width": [8, 16], "batch_norm": True}, "optimizer": "sgd", "train.patience": None}
    mapping["sweep"] = {"start": [{"model": {"width": 8}}]}
    arguments = ["model.width=8,16", "model.batch_norm=true", "optimizer=sgd", "sweep.start=[{model.width:8}]"]
    assert compose_sweep(build_request([mapping])) == compose_sweep(build_request(arguments))


def test_function_that_refers_to_a_global_series_is_rejected_with_its_name():
    def score_with_global(targets, predictions):
        return PRICE.mean()

    with pytest.raises(InputError, match="uses PRICE, a Series"):
        build_module_source(score_with_global)


@pytest.mark.slow
def test_estimators_support_cloning_pipelines_cross_validation_and_pickling(store):
    parameters = {"store__dir": store, "data__folds": 2, "train__batch_size": 8, "optimizer__weight_decay": 0.02}
    parameters["launcher"] = "inline"
    frame = FRAME.rename(columns=str)
    labels = np.where(PRICE > 0, "Yes", "yes")  # which a file's reader might merge into one class
    classifier = clone(pipeline.SweepClassifier(1, **parameters)).fit(frame, labels, np.ones(300))
    assert list(classifier.feature_names_in_) == list(frame)
    assert classifier.score(frame, labels) > 0.85
    assert classifier.run_id_ != classifier.result_.best.run_id

    regressor = make_pipeline(StandardScaler(), pipeline.SweepRegressor(1, refit=False))
    regressor.set_params(**{f"sweepregressor__{key}": value for key, value in parameters.items()})
    assert cross_val_score(regressor, FRAME[["size"]], PRICE, cv=2).min() > 0.9

    shutil.rmtree(store)
    unpickled = pickle.loads(pickle.dumps(classifier))
    np.testing.assert_array_equal(unpickled.predict_proba(frame), classifier.predict_proba(frame))


@pytest.mark.parametrize("estimator_name", ["SweepClassifier", "SweepRegressor"])
def test_scikit_learn_checks_that_need_no_fit_pass(estimator_name, store):
    keywords = ("cloneable", "tags", "repr", "attributes_set_in_init", "unfitted", "default", "y_none")
    keywords += ("get_params", "set_params")
    selected_checks = [
        check
        for name, check in generate_checks(estimator_name, str(store))
        if any(keyword in name for keyword in keywords)
    ]
    assert len(selected_checks) >= 8
    for run_check in selected_checks:
        run_check()
