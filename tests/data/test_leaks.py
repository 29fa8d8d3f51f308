"""Test data leakage detection: exact rules raise an error, nearly exact ones a warning, and other data neither."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets

import pipeline
from pipeline.config.compose import ConfigRequest
from pipeline.data.leaks import check_leaks
from pipeline.errors import InputError
from pipeline.serving.target import Target
from tests.support import prepare_config_and_dataset, require_shared_file

TABLE_CONFIG = ConfigRequest.from_overrides(["data=table"]).compose_config().data
# The function that computes the target, and the columns that the error must name.
EXACT_RULES = {
    "comparison": (lambda x: x.a >= x.b, "a, b"),
    "ratio": (lambda x: x.a / x.b > 1.3, "a, b"),
    "rare difference": (lambda x: x.a - x.b > 40, "a, b"),
    "sum": (lambda x: x.a + x.b > 100, "a, b"),
    "days between dates": (lambda x: x.end - x.start > 7, "start, end"),
    "binned ratio": (lambda x: np.digitize(x.a / x.b, [0.5, 1, 1.5]), "a, b"),
    "threshold by category": (lambda x: x.a > 30 + 20 * x.tier.cat.codes, "a, tier"),
    "rounded product": (lambda x: (x.a * x.b).round(1), "a, b"),
    "quotient": (lambda x: x.a / x.b, "a, b"),
    "rate by category": (lambda x: x.b * (1 + x.tier.cat.codes), "b, tier"),
}


def build_feature_frame(seed, row_count=400, noise_column_count=4):
    """Return independent columns, except for the days `start` and `end`, neither of which predicts their difference."""
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(generator.normal(size=(row_count, noise_column_count))).add_prefix("noise")
    start = generator.integers(19_000, 20_000, row_count).astype(float)
    return frame.assign(
        a=generator.uniform(10, 100, row_count).round(1),
        b=generator.lognormal(4, 0.4, row_count).round(1),
        start=start,
        end=start + generator.integers(0, 15, row_count),
        tier=pd.Categorical(generator.choice(["basic", "plus", "pro"], row_count)),
    )


def run_leak_check(x, y):
    """Return the warnings of a strict check on all rows. A float `y` is a regression target, and any other, classes."""
    y = np.asarray(y)
    if y.dtype.kind == "f":
        target = Target(task="regression", columns=["y"])
    else:
        classes, y = np.unique(y, return_inverse=True)
        target = Target(task="classification", columns=["y"], classes=list(map(str, classes)))
    return check_leaks(x, target, y, np.arange(len(y)), TABLE_CONFIG, strict=True)


def get_leak_warnings(store, path, target_name):
    """Prepare the table at `path` in `store`, and return its leak warnings."""
    _, dataset = prepare_config_and_dataset(store, "data=table", f"data.path={path}", f"data.target={target_name}")
    return dataset.info.leak_warnings


@pytest.mark.parametrize("rule_name", EXACT_RULES)
@pytest.mark.parametrize("seed", range(3))
def test_exact_pair_rule_raises_error_with_both_columns(rule_name, seed):
    frame, (compute_target, expected_columns) = build_feature_frame(seed), EXACT_RULES[rule_name]
    with pytest.raises(InputError, match=f"follows exactly from {expected_columns}:"):
        run_leak_check(frame, compute_target(frame))


def test_exact_rule_is_detected_among_many_columns_and_missing_cells():
    frame = build_feature_frame(0, row_count=3000, noise_column_count=150)
    is_late = frame.end - frame.start > 12
    frame.loc[::10, "end"] = np.nan
    with pytest.raises(InputError, match="follows exactly from start, end:"):
        run_leak_check(frame, is_late)


@pytest.mark.parametrize(
    ("compute_target", "expected_columns"),
    [
        (lambda x: (x.a > x.b) ^ (x.index % 50 == 0), "a, b"),
        (lambda x: (x.a > 50) ^ (x.index % 50 == 0), "a"),
        (lambda x: ((x.a > 40) & (x.b < 70)) ^ (x.index % 100 == 0), "a, b"),
        (lambda x: x.a * (1 + x.noise0 / 50), "a"),
        (lambda x: 3 * x.a - 2 * x.b + x.index % 7, "a, b"),
        (lambda x: x.a / x.b**2 * (1 + x.index % 7 / 100), "a, b"),
    ],
)
def test_nearly_exact_rule_returns_warning(compute_target, expected_columns):
    frame = build_feature_frame(0, row_count=1000)
    (warning,) = run_leak_check(frame.drop(columns="noise0"), compute_target(frame))
    assert f"almost perfectly from {expected_columns} alone" in warning


@given(st.integers(0, 10_000), st.sampled_from([20, 40, 300]), st.booleans())
def test_noisy_target_returns_no_warning(seed, row_count, is_regression):
    frame = build_feature_frame(seed, row_count, noise_column_count=20)
    y = frame.a - frame.b + np.random.default_rng(seed + 1).normal(0, 40, row_count)
    assert run_leak_check(frame, y if is_regression else y > 0) == []


@pytest.mark.parametrize(
    ("load_dataset", "classes"),
    [(datasets.load_iris, [0, 1, 2]), (datasets.load_iris, [1, 2]), (datasets.load_wine, [0, 1, 2])],
)
def test_separable_classes_are_not_exact_leak(load_dataset, classes):
    x, y = load_dataset(return_X_y=True, as_frame=True)
    assert not any("exactly" in warning for warning in run_leak_check(x[y.isin(classes)], y[y.isin(classes)]))


@given(st.integers(0, 10_000))
def test_clusters_separated_by_column_difference_return_warning(seed):
    generator = np.random.default_rng(seed)
    y, width = np.arange(200) % 2, generator.normal(50, 10, 200)
    frame = pd.DataFrame({"length": width + 7 * y + generator.normal(size=200), "width": width})
    (warning,) = run_leak_check(frame, y)
    assert "almost perfectly from length, width alone" in warning


def test_label_constant_per_entity_suggests_group_key():
    patient_ids = np.arange(400) % 40
    frame = build_feature_frame(0).assign(patient=pd.Categorical(patient_ids.astype(str)))
    with pytest.raises(InputError, match=r"data\.group=patient"):
        run_leak_check(frame, patient_ids % 3 == 0)


def test_duplicate_rows_are_not_leak(tmp_path):
    frame = build_feature_frame(0, row_count=60).assign(y=np.arange(60) % 2)
    pd.concat([frame] * 20).to_parquet(tmp_path / "duplicates.parquet")
    assert get_leak_warnings(tmp_path, tmp_path / "duplicates.parquet", "y") == []


def test_target_column_in_feature_array_is_reported_in_findings(tmp_path, stub_trainer):
    x = np.random.default_rng(0).normal(size=(200, 3))
    overrides = ["train.stop_epoch=1", "launcher=inline", f"store.dir={tmp_path}"]
    result = pipeline.train(*overrides, data=x, target=x[:, 2], quiet=True)
    assert "follows exactly from feature 2" in result.findings[0]


@pytest.mark.parametrize("name", ["vehicle", "anneal", "concrete", "communities_crime", "website_phishing"])
def test_public_tables_return_no_warning(tmp_path, name):
    path = require_shared_file(f"suite/{name}.csv.gz")
    target_name = pd.read_csv(require_shared_file("suite/suite.csv"), index_col="name").loc[name, "target"]
    assert get_leak_warnings(tmp_path, path, target_name) == []
