"""Test inputs at the boundary of an inference heuristic: each is read correctly, or rejected with the cause."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.data.readers.image_layout import label_images
from pipeline.errors import InputError
from tests.data.test_leaks import run_leak_check
from tests.support import build_data_request, prepare_config_and_dataset


def prepare_array_features(directory, x):
    """Prepare `x` with alternating labels in the store `directory`, and return its fitted features."""
    np.savez(directory / "data.npz", x=x, y=np.arange(len(x)) % 2)
    return prepare_config_and_dataset(directory, "data=npz", f"data.path={directory}/data.npz")[1].info.features


def test_features_fitted_on_unit_range_reject_centered_pixels(tmp_path):
    images = np.random.default_rng(0).random((60, 8, 8))
    features = prepare_array_features(tmp_path, images)
    for rescaled_images in (2 * images - 1, (images - 0.5) / 0.29):
        with pytest.raises(InputError, match="Rescale it"):
            features.encode_rows(rescaled_images[:1])


def test_small_measurements_and_single_large_count_pass_pixel_range_check(tmp_path):
    generator = np.random.default_rng(0)
    rainfall_features = prepare_array_features(tmp_path, generator.uniform(0, 90, (60, 8, 8)))
    assert rainfall_features.encode_rows(generator.uniform(0, 0.9, (1, 8, 8))).max() < 0
    binary_features = prepare_array_features(tmp_path, generator.integers(0, 2, (60, 80)))
    assert binary_features.encode_rows(2 * np.eye(80)[:1]).argmax() == 0


def test_square_sensor_windows_are_standardized_per_sensor(tmp_path):
    windows = np.random.default_rng(0).normal(size=(60, 10, 10)) * np.r_[1000, np.ones(9)]
    np.testing.assert_allclose(prepare_array_features(tmp_path, windows).encode_rows(windows).std((0, 1)), 1, atol=0.1)


@pytest.mark.parametrize("separator", [",", "\t"])
def test_dot_thousands_are_rejected_despite_decimal_point_in_other_column(tmp_path, separator):
    columns = {"price": ["250", "4.230", "4.500", "875"] * 10, "rating": [4.5, 3.1] * 20, "y": np.arange(40) % 3}
    pd.DataFrame(columns).to_csv(tmp_path / "prices.csv", sep=separator, index=False)
    with pytest.raises(InputError, match=r"column price: '4\.230' may have decimals or thousands"):
        prepare_config_and_dataset(tmp_path, "data=table", f"data.path={tmp_path}/prices.csv", "data.target=y")


def test_format_overrides_category_inferred_from_digit_strings(store):
    frame = pd.DataFrame({"month": ["202203", "202204", "202311"] * 20, "y": np.arange(60) % 2})
    data_config = (
        build_data_request(["data.formats.month=%Y%m", f"store.dir={store}"], frame, "y").compose_config().data
    )
    assert (data_config.types, data_config.formats) == ({}, {"month": "%Y%m"})


def test_pair_rule_on_few_rows_and_many_columns_is_warning():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 150))).add_prefix("t")
    difference = frame["t3"] - frame["t7"]
    (warning,) = run_leak_check(frame, difference > difference.median())
    assert "almost perfectly from t3, t7 alone" in warning


def test_estimator_warns_about_exact_rule_in_array(store, stub_trainer):
    x = np.random.default_rng(0).normal(size=(200, 3))
    estimator = pipeline.SweepClassifier(
        1, refit=False, launcher="inline", data__folds=1, train__stop_epoch=1, store__dir=str(store)
    )
    with pytest.warns(UserWarning, match="follows exactly from x0, x1"):
        estimator.fit(x, x[:, 0] > x[:, 1])


def test_unlabeled_validation_directory_is_rejected():
    paths = ["train/cat/images/0.png", "train/dog/images/0.png", "val/images/0.png"]
    with pytest.raises(InputError, match="are in images, which is no training class"):
        label_images(Path("tiny"), paths, reader=3)


def test_class_named_train_with_subdirectories_is_not_split():
    paths = [f"{vehicle}/{time}/0.png" for vehicle in ("bus", "car", "train") for time in ("day", "night")]
    images, _ = label_images(Path("vehicles"), paths, reader=3)
    assert [image.class_name for image in images] == ["bus", "bus", "car", "car", "train", "train"]
