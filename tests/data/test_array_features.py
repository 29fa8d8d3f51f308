"""Test array data: validation arrays, scaling, outliers, constant features and pixel ranges."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.compose import ConfigRequest
from pipeline.data.array_features import fit_array_features
from pipeline.data.raw_dataset import RawDataset
from pipeline.data.readers import array_inputs, arrays
from pipeline.data.readers.builtin_datasets import load_bundled_dataset
from pipeline.errors import InputError
from pipeline.serving.columns import Column
from pipeline.serving.features import ArrayFeatures

DATA_CONFIG = ConfigRequest.from_overrides(["data=npz", "data.folds=1"]).compose_config().data
MEASUREMENTS = np.random.default_rng(0).normal(5, 2, (120, 3))
PHOTOS = np.random.default_rng(1).integers(70, 256, (120, 8, 10, 3), np.uint8)
LABELS = np.arange(120) % 2


def fit_on_all_rows(x):
    """Return the features fitted on every row of `x`, and the notes."""
    return fit_array_features(RawDataset(x, pd.DataFrame()), np.arange(len(x)), DATA_CONFIG)


def read_arrays(directory, reader=3, **named_arrays):
    """Save `named_arrays` as an .npz file in `directory`, and return its `RawDataset`."""
    np.savez(directory / "data.npz", **named_arrays)
    return arrays.read_array_dataset(DATA_CONFIG.model_copy(update={"reader": reader}), [directory / "data.npz"])


def split_arrays(x, x_val_name="x_val", y_val_name="y_val"):
    """Return `x` and LABELS as named training, validation and test arrays of 40 rows each."""
    name_pairs = [("x_train", "y_train"), (x_val_name, y_val_name), ("x_test", "y_test")]
    return {
        name: values[40 * index : 40 * index + 40].copy()
        for index, name_pair in enumerate(name_pairs)
        for name, values in zip(name_pair, (x, LABELS), strict=True)
    }


@pytest.mark.parametrize("names", [("x_val", "y_val"), ("X_valid", "Y_valid"), ("validation_x", "validation_y")])
def test_validation_arrays_are_appended_to_training_rows(tmp_path, names):
    raw_dataset = read_arrays(tmp_path, **split_arrays(MEASUREMENTS, *names))
    np.testing.assert_array_equal(raw_dataset.x, MEASUREMENTS)
    assert raw_dataset.test_mask.tolist() == [False] * 80 + [True] * 40


def test_reader_version_2_ignores_validation_arrays(tmp_path):
    raw_dataset = read_arrays(tmp_path, reader=2, **split_arrays(MEASUREMENTS))
    assert raw_dataset.test_mask.tolist() == [False] * 40 + [True] * 40


def test_validation_arrays_that_duplicate_test_rows_are_ignored(tmp_path):
    named_arrays = split_arrays(MEASUREMENTS) | {"x_val": MEASUREMENTS[100:], "y_val": LABELS[100:]}
    raw_dataset = read_arrays(tmp_path, **named_arrays)
    assert len(raw_dataset.x) == 80
    assert "x_val is a test row too" in raw_dataset.notes[0]


def test_unused_arrays_are_listed_in_note(tmp_path):
    raw_dataset = read_arrays(tmp_path, x=MEASUREMENTS, y=LABELS, x_val=MEASUREMENTS, weights=LABELS)
    assert raw_dataset.notes == ["Did not use the array(s) x_val, weights."]


@pytest.mark.parametrize("x", [PHOTOS, PHOTOS[..., 0], PHOTOS // 20, PHOTOS / 255, PHOTOS * (PHOTOS[0] > 180)])
def test_photographs_are_standardized_invertibly(x):
    features, _ = fit_on_all_rows(x)
    encoded = features.encode_rows(x)
    assert [encoded.mean(), encoded.std()] == pytest.approx([0, 1], abs=1e-4)
    np.testing.assert_allclose(features.unscale_rows(encoded), x, atol=1e-3)


@pytest.mark.parametrize("x", [PHOTOS, PHOTOS[..., 0]])
def test_dominant_mean_image_is_subtracted(x):
    masked_images = x * (x[0] > 160)
    features, _ = fit_on_all_rows(masked_images)
    encoded = features.encode_rows(masked_images)
    np.testing.assert_allclose(encoded.mean(0), 0, atol=1e-4)
    np.testing.assert_allclose(features.unscale_rows(encoded), masked_images, atol=1e-3)


def test_digits_on_black_background_are_divided_by_maximum():
    x = load_bundled_dataset("digits")["x_train"]
    np.testing.assert_array_equal(fit_on_all_rows(x)[0].encode_rows(x), x / 16)


@given(st.integers(0, 119), st.integers(0, 2), st.sampled_from([-9999, 99999, 1e30]))
def test_outlier_is_encoded_as_in_table_and_listed_in_note(row_index, feature_index, value):
    x = MEASUREMENTS.copy()
    x[row_index, feature_index] = value
    features, notes = fit_on_all_rows(x)
    values = pd.Series(x[:, feature_index])
    expected = Column(name="x", kind="number").fit(values, "auto").scaling.scale_values(values.to_numpy())[2]
    np.testing.assert_allclose(features.encode_rows(x)[:, feature_index], expected, atol=1e-5)
    assert f"x[{row_index}, {feature_index}] = {value:g}" in notes[0]


@pytest.mark.parametrize("shape", [(7, 3), (6, 6), (6, 6, 3)])
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_outlier_in_series_or_image_is_clipped_before_scaling(shape, dtype):
    x = np.random.default_rng(0).uniform(0, 100, (50, *shape)).astype(dtype)
    x[3, 2, 1] = -9999
    assert np.abs(fit_on_all_rows(x)[0].encode_rows(x)).max() < 2


def test_outlier_in_test_array_is_clipped_and_listed_with_array_name(tmp_path):
    named_arrays = split_arrays(MEASUREMENTS)
    named_arrays["x_test"][4, 1] = 1e30
    raw_dataset = read_arrays(tmp_path, **named_arrays)
    features, notes = fit_array_features(raw_dataset, np.arange(80), DATA_CONFIG)
    clipped_x = features.unscale_rows(features.encode_rows(raw_dataset.x))
    assert clipped_x[84, 1] == pytest.approx(MEASUREMENTS[:80, 1].max())
    assert "x_test[4, 1] = 1e+30" in notes[0]


def test_outliers_are_counted_at_prediction(tmp_path):
    np.save(tmp_path / "new.npy", [[5, 5, -9999], [5, 5, 5], [1e9, 5, 5]])
    features, messages = fit_on_all_rows(MEASUREMENTS)[0], []
    list(array_inputs.read_array_chunks(tmp_path / "new.npy", features, None, messages.append))
    assert [message.partition(" lie ")[0] for message in messages] == ["2 value(s)"]


def test_infinity_is_not_clipped_as_outlier():
    assert not np.isfinite(fit_on_all_rows(MEASUREMENTS)[0].encode_rows(np.array([[np.inf, 1e9, 0]]))[0, 0])


def test_constant_feature_is_encoded_as_zero_and_listed_in_note():
    features, notes = fit_on_all_rows(MEASUREMENTS * [1, 0, 1] + 0.1)
    assert not features.encode_rows(MEASUREMENTS)[:, 1].any()
    assert "index 1 of the last axis" in notes[0]


def test_identical_training_rows_are_rejected():
    with pytest.raises(InputError, match="identical or blank"):
        fit_on_all_rows(np.full((30, 8, 8), 255, np.uint8))


@pytest.mark.parametrize("x", [PHOTOS, PHOTOS[..., 0], PHOTOS.reshape(120, -1), PHOTOS[..., 0].astype(np.float32)])
def test_single_row_with_larger_or_smaller_pixel_range_is_rejected(x):
    unit_x = x / 255
    for train_x, rescaled_x in ((x, unit_x), (x, 2 * unit_x - 1), (x, 257.0 * x), (unit_x, x)):
        features = ArrayFeatures.model_validate_json(fit_on_all_rows(train_x)[0].model_dump_json())
        with pytest.raises(InputError, match="Rescale it"):
            features.encode_rows(np.concatenate([train_x[:5], rescaled_x[:1]]))


@pytest.mark.parametrize("maximum", [1, 255])
def test_dark_blank_and_saturated_images_are_encoded_independently_of_batch(maximum):
    features, _ = fit_on_all_rows(PHOTOS if maximum == 255 else PHOTOS / 255)
    x = np.stack([0 * PHOTOS[0], PHOTOS[0] % 2, PHOTOS[0] % 4, PHOTOS[0] | 255, PHOTOS[0]]) * (maximum / 255)
    expected = np.concatenate([features.encode_rows(row[None]) for row in x])
    np.testing.assert_array_equal(features.encode_rows(x), expected)


def test_test_array_with_different_pixel_range_is_rejected(tmp_path):
    raw_dataset = read_arrays(tmp_path, **split_arrays(PHOTOS) | {"x_test": PHOTOS[80:] / 255})
    with pytest.raises(InputError, match=r"x_test has values from 0\.27\d* to 1,"):
        fit_array_features(raw_dataset, np.arange(80), DATA_CONFIG)


def test_pixel_range_that_occurs_in_training_rows_is_accepted():
    x = np.concatenate([PHOTOS[:100], PHOTOS[100:] / 255])
    assert len(fit_on_all_rows(x)[0].encode_rows(x)) == 120
