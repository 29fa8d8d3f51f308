"""Test the prepare stage: caching, splits and cross-validation folds, task inference, scaling and image directories."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from pipeline.config.compose import ConfigRequest
from pipeline.data.duplicates import compute_duplicate_ids
from pipeline.data.raw_dataset import RawDataset
from pipeline.data.readers import images
from pipeline.data.readers.builtin_datasets import load_bundled_dataset
from pipeline.data.split import compute_group_ids, split_rows
from pipeline.errors import InputError
from pipeline.system import machine
from tests.support import load_split_array, prepare_config_and_dataset

DATA_CONFIG = ConfigRequest.from_overrides(["data.folds=1"]).compose_config().data
X = np.random.default_rng(0).normal(5, 3, (200, 4))
LABELS = np.arange(200) % 3


def compute_splits(raw_dataset, target_values, **overrides):
    """Return the row indices by split, with duplicates grouped and `overrides` applied to DATA_CONFIG."""
    group_ids = compute_group_ids(raw_dataset, compute_duplicate_ids(raw_dataset))
    return split_rows(raw_dataset, target_values, group_ids, DATA_CONFIG.model_copy(update=overrides))


def prepare_arrays(directory, *overrides, **arrays):
    """Save `arrays` as data.npz in the store `directory`, and return the prepared data set."""
    np.savez(directory / "data.npz", **arrays)
    return prepare_config_and_dataset(directory, "data=npz", f"data.path={directory / 'data.npz'}", *overrides)[1]


def prepare_images(image_directory):
    """Return the prepared data set of `image_directory`, with its parent as the store."""
    return prepare_config_and_dataset(image_directory.parent, "data=images", f"data.path={image_directory}")[1]


def write_image_directory(root, modes=("RGB", "L", "RGBA", "P")):
    """Write 12 dark images of the class Cat and 12 light ones of dog, in two sizes, with some non-image files."""
    for class_name, level in (("Cat", 40), ("dog", 200)):
        (root / class_name).mkdir(parents=True)
        for index in range(12):
            image = Image.new("RGB", (12, 8) if index % 4 else (30, 30), (level, level + index, level))
            image.convert(modes[index % len(modes)]).save(root / class_name / f"{index}.PNG")
        (root / class_name / "notes.txt").write_text("not an image")
        (root / class_name / "._0.png").write_text("a resource fork")
    return root


def test_digits_has_documented_row_counts_unit_pixels_and_one_hot_labels(tmp_path):
    dataset = prepare_config_and_dataset(tmp_path)[1]
    row_counts = dataset.info.row_counts
    assert (row_counts["train"] + row_counts["val"], row_counts["test"]) == (1438, 359)
    x, y = load_split_array(dataset, "x", "train"), load_split_array(dataset, "y", "train")
    assert isinstance(dataset.load_array("x"), np.memmap)
    assert (x.min(), x.max()) == (0, 1)
    assert (y.sum(1) == 1).all()
    assert set(load_split_array(dataset, "y", "val").sum(0)) <= {14, 15}


def test_bundled_digits_match_scikit_learn_split_used_by_benchmarks():
    x, y = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(
        x.reshape(-1, 8, 8), y, test_size=359, random_state=0, stratify=y
    )
    expected_arrays = x_train, y_train, x_test, y_test
    assert all(map(np.array_equal, load_bundled_dataset("digits").values(), expected_arrays, strict=True))


def test_cache_key_depends_on_content_and_not_filename(tmp_path):
    original_dataset = prepare_arrays(tmp_path, x=X, y=LABELS)
    original_mtime = (original_dataset.directory / "x.npy").stat().st_mtime_ns
    (tmp_path / "data.npz").rename(tmp_path / "moved.npz")
    moved_dataset = prepare_config_and_dataset(tmp_path, "data=npz", f"data.path={tmp_path / 'moved.npz'}")[1]
    assert (moved_dataset.directory / "x.npy").stat().st_mtime_ns == original_mtime
    assert prepare_arrays(tmp_path, x=X + 1, y=LABELS).directory != original_dataset.directory


def test_feature_scaling_is_fitted_on_training_rows_only(tmp_path):
    dataset = prepare_arrays(tmp_path, x_train=X + 1e9, y_train=LABELS, x_test=X + 1e9 + 300, y_test=LABELS)
    x_train = load_split_array(dataset, "x", "train")
    np.testing.assert_allclose([x_train.mean(0), x_train.std(0)], [[0] * 4, [1] * 4], atol=1e-5)
    assert load_split_array(dataset, "x", "test").mean() > 50


def test_target_scaling_is_fitted_on_training_rows_only(tmp_path):
    dataset = prepare_arrays(tmp_path, x=X, y=np.exp(X[:, 0] / 3))
    assert dataset.info.target.std == pytest.approx(load_split_array(dataset, "y", "train").std(0), rel=1e-4)


@given(st.lists(st.integers(10, 80), min_size=2, max_size=5), st.integers(0, 1000), st.sampled_from([0.1, 0.2, 0.5]))
def test_splits_are_stratified_partition(class_sizes, seed, test_fraction):
    labels = np.repeat(range(len(class_sizes)), class_sizes)
    raw_dataset = RawDataset(np.arange(len(labels))[:, None], pd.DataFrame({"y": labels}))
    splits = compute_splits(raw_dataset, labels, split_seed=seed, test_fraction=test_fraction)
    assert sorted(np.concatenate(list(splits.values()))) == list(range(len(labels)))
    assert np.abs(np.bincount(labels[splits["test"]]) - test_fraction * np.array(class_sizes)).max() <= 1
    train_labels = labels[splits["train"]]
    first_half_counts = np.bincount(train_labels[: len(train_labels) // 2], minlength=len(class_sizes))
    assert np.abs(first_half_counts - np.bincount(train_labels) / 2).max() <= 2


@given(st.integers(0, 1000))
def test_duplicate_rows_and_groups_stay_in_one_split(seed):
    generator = np.random.default_rng(seed)
    x, group_ids = generator.integers(0, 2000, (300, 1)), generator.integers(0, 100, 300)
    splits = compute_splits(RawDataset(x, pd.DataFrame({"y": x[:, 0] % 2}), group_ids=group_ids), x[:, 0] % 2)
    for keys in (x[:, 0], group_ids):
        keys_by_split = [set(keys[row_indices]) for row_indices in splits.values()]
        assert sum(map(len, keys_by_split)) == len(set.union(*keys_by_split))


def test_rows_are_reshuffled_after_folds_cover_all_rows():
    raw_dataset = RawDataset(X, pd.DataFrame({"y": LABELS}))
    first_indices, later_indices = (compute_splits(raw_dataset, LABELS, fold=fold)["val"] for fold in (0, 10))
    assert len(set(first_indices) & set(later_indices)) < len(first_indices) / 2


def test_folds_have_disjoint_validation_rows_and_equal_test_rows():
    raw_dataset = RawDataset(X, pd.DataFrame({"y": LABELS}))
    first_splits, second_splits = (compute_splits(raw_dataset, LABELS, fold=fold) for fold in (0, 1))
    assert np.array_equal(first_splits["test"], second_splits["test"])
    assert not set(first_splits["val"]) & set(second_splits["val"])


@given(st.integers(0, 1000))
def test_group_with_majority_of_rows_is_never_held_out(seed):
    group_ids = np.repeat(range(13), [140, *[5] * 12])
    raw_dataset = RawDataset(X, pd.DataFrame({"y": X[:, 0]}), group_ids=group_ids)
    assert len(compute_splits(raw_dataset, X[:, :1], split_seed=seed)["train"]) >= 140


def test_time_split_excludes_future_rows_of_training_group():
    timestamps, group_ids = np.arange(200.0), np.arange(200)
    group_ids[-1] = group_ids[0]
    splits = compute_splits(RawDataset(X, pd.DataFrame(LABELS), group_ids=group_ids, timestamps=timestamps), LABELS)
    train_times, val_times, test_times = (timestamps[splits[split]] for split in ("train", "val", "test"))
    assert train_times.max() < val_times.min() <= val_times.max() < test_times.min()


def test_groups_with_common_duplicate_row_are_merged():
    x = np.array([[0.0], [1.0], [1.0], [2.0], [3.0]])
    raw_dataset = RawDataset(x, pd.DataFrame(np.zeros(5)), group_ids=np.array([0, 0, 1, 1, 2]))
    group_ids = compute_group_ids(raw_dataset, compute_duplicate_ids(raw_dataset))
    assert len(set(group_ids[:4])) == 1
    assert group_ids[4] != group_ids[0]


@pytest.mark.parametrize(
    ("row_count", "overrides", "expected_fold_count"),
    [(200, [], 5), (200, ["data.val_fraction=0.2"], 1), (200, ["data.folds=3"], 3), (20_000, [], 1)],
)
def test_small_dataset_uses_stratified_cross_validation(tmp_path, row_count, overrides, expected_fold_count):
    x = np.random.default_rng(0).normal(size=(row_count, 2))
    dataset = prepare_arrays(tmp_path, "data.folds=auto", *overrides, x=x, y=np.arange(row_count) % 4)
    assert dataset.info.fold_count == expected_fold_count
    if expected_fold_count > 1:
        assert sorted([*dataset.splits["val"], *dataset.splits["test"]]) == list(range(row_count))
        class_counts = pd.crosstab(dataset.load_fold_indices(), dataset.splits["train"] % 4).to_numpy()
        assert class_counts.shape == (expected_fold_count, 4)
        assert np.ptp(class_counts) <= 1


@pytest.mark.parametrize(
    ("y", "expected_task", "expected_classes"),
    [
        (np.array([3, 7, 100])[LABELS], "classification", [3, 7, 100]),
        (np.array(["b", "a", "c"])[LABELS], "classification", ["a", "b", "c"]),
        (np.array([b"b", b"a", b"c"])[LABELS], "classification", ["a", "b", "c"]),
        (np.eye(3)[LABELS], "classification", [0, 1, 2]),
        (LABELS[:, None], "classification", [0, 1, 2]),
        (LABELS > 0, "classification", [False, True]),
        (X[:, :3] > 5, "multilabel", []),
        (X[:, 0], "regression", []),
        (X[:, :2], "regression", []),
    ],
)
def test_task_is_inferred_from_target(tmp_path, y, expected_task, expected_classes):
    target = prepare_arrays(tmp_path, x=X, y=y).info.target
    assert (target.task, target.classes) == (expected_task, expected_classes)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": LABELS}, "holds a, b. Expected x and y"),
        ({"x": X, "y": LABELS[:9]}, "one label per row"),
        ({"x": np.where(X > 13, np.inf, X), "y": LABELS}, r"x holds inf at index \[\d+, \d\]"),
        ({"x": X, "y": np.where(LABELS, 1, np.nan)}, "y holds nan"),
        ({"x": X, "y": LABELS.astype(object)}, "pickle"),
        ({"x": X, "y": LABELS * 0}, "only the class 0"),
        ({"x": X[:2], "y": LABELS[:2]}, "Too few rows"),
        ({"x_train": X, "y_train": LABELS, "x_test": X, "y_test": LABELS + 1}, "the class 3"),
        ({"x_train": X, "y_train": LABELS, "x_test": X[:, :2], "y_test": LABELS}, "differ in shape"),
    ],
)
def test_invalid_arrays_raise_error_with_cause(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        prepare_arrays(tmp_path, **arrays)


def test_single_row_class_is_in_training_split_and_adds_note(tmp_path):
    info = prepare_arrays(tmp_path, x=X, y=np.where(np.arange(200) == 0, 9, LABELS)).info
    assert info.target.class_counts[-1] == 1
    assert "class 9" in info.notes[0]


def test_encoded_size_above_memory_limit_raises_error_with_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "get_memory_limit", lambda: 3_000_000)
    x = np.random.default_rng(0).integers(0, 255, (1000, 25, 40), np.uint8)
    with pytest.raises(InputError, match=r"needs 4\.\d MB, and this machine has 3\.0 MB"):
        prepare_arrays(tmp_path, x=x, y=np.arange(1000) % 2)
    assert not list(tmp_path.glob("data/*/*.npy"))


def test_image_directory_accepts_mixed_sizes_modes_and_other_files(tmp_path):
    dataset = prepare_images(write_image_directory(tmp_path / "pets"))
    assert (dataset.info.features.shape, dataset.info.target.classes) == ([8, 12, 3], ["Cat", "dog"])
    assert sum(dataset.info.row_counts.values()) == 24
    is_light = load_split_array(dataset, "x", "train").mean((1, 2, 3)) > 0
    assert np.array_equal(is_light, load_split_array(dataset, "y", "train")[:, 1] == 1)


def test_train_and_test_directories_define_split(tmp_path):
    for split_name in ("seg_Train", "test set"):
        write_image_directory(tmp_path / "pets" / split_name, ["L"])
    info = prepare_images(tmp_path / "pets").info
    assert (info.row_counts["test"], info.features.shape) == (24, [8, 12])


def test_corrupt_image_raises_error_with_path(tmp_path):
    root = write_image_directory(tmp_path / "pets")
    image_path = root / "dog/3.PNG"
    image_path.write_bytes(image_path.read_bytes()[:60])
    with pytest.raises(InputError, match=r"dog/3\.PNG"):
        prepare_images(root)


def test_directory_named_train_is_class_unless_test_directory_exists(tmp_path):
    root = write_image_directory(tmp_path / "pets")
    (root / "Cat").rename(root / "train")
    assert prepare_images(root).info.target.classes == ["dog", "train"]
    (root / "dog").rename(root / "test")
    with pytest.raises(InputError, match="no class directory"):
        prepare_images(root)


@pytest.mark.parametrize("suffix", ["png", "pgm"])
def test_16_bit_pixels_are_scaled_and_not_clipped(tmp_path, suffix):
    image_path = tmp_path / f"image.{suffix}"
    Image.fromarray(np.array([[0, 32768, 65535]], np.uint16)).save(image_path)
    assert images.load_images([image_path], [1, 3], 8)[0].tolist() == [[[0, 128, 255]]]
