"""Stage 2: split, scale and encode the data. The arrays are cached under a hash of its content and its config."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.config.schema import TRAINING_VERSION, DataConfig, ImageDataConfig, TableDataConfig
from pipeline.data.array_features import fit_array_features
from pipeline.data.dataset import DATA_INFO_FILENAME, SPLITS_FILENAME, DataInfo, Dataset
from pipeline.data.duplicates import compute_duplicate_ids, should_group_duplicates
from pipeline.data.leaks import check_leaks
from pipeline.data.raw_dataset import RawDataset
from pipeline.data.readers import arrays, images, table
from pipeline.data.split import compute_group_ids, split_rows
from pipeline.data.target import fit_target, infer_target
from pipeline.errors import CorruptFileError, format_truncated_list
from pipeline.serving.features import ArrayFeatures, Preprocessing, slice_rows
from pipeline.serving.table import TableFeatures
from pipeline.serving.target import Target
from pipeline.stages.download import DataFiles
from pipeline.store.migrations import migrate_prepared_splits
from pipeline.store.store import Store
from pipeline.system import machine
from pipeline.system.files import (
    CHECKSUMS_FILE,
    find_corrupt_file,
    hash_json,
    remove_path,
    write_atomically,
    write_checksums,
)
from pipeline.system.locks import hold_lock


@dataclass(frozen=True)
class FittedData:
    """The fitted preprocessing and the splits of a data set, before its rows are encoded."""

    info: DataInfo
    split_indices: dict[str, np.ndarray]  # row indices, by split
    target_values: np.ndarray  # a class index per row, or a column per target
    group_ids: np.ndarray  # per row
    fold_indices: np.ndarray | None  # per training row; None without cross-validation


def get_prepared_directory(data_config: DataConfig, store: Store) -> Path:
    """Return the directory in `store` for the prepared arrays of `data_config`, whose `sha256` must be set."""
    config_hash = hash_json([TRAINING_VERSION, data_config.get_identity_fields()])
    return store.paths.get_prepared_path(f"{data_config.name}-{config_hash[:16]}")


def prepare_data(
    files: DataFiles, store: Store, stored_preprocessing: Preprocessing | None, log_message: Callable[[str], None]
) -> Dataset:
    """Return the prepared data set of `files`, and first write it to `store` if it is missing or corrupt there.

    `stored_preprocessing`, which an earlier run fitted on the same data, reproduces that run's arrays. If it is None,
    the preprocessing is fitted anew.
    """
    directory = get_prepared_directory(files.data_config, store)
    with hold_lock(directory.with_suffix(".lock")):
        if corrupt_path := find_corrupt_file(directory):
            if (directory / CHECKSUMS_FILE).exists():
                log_message(f"{corrupt_path} is corrupt or missing. Preparing the data again.")
            raw_dataset = read_raw_dataset(files, stored_preprocessing)
            files.require_unchanged()
            fitted_data = fit_preprocessing(raw_dataset, files.data_config, stored_preprocessing)
            for stale_path in [directory, *directory.parent.glob(f".*.{directory.name}")]:
                remove_path(stale_path)
            _write_dataset(directory, raw_dataset, fitted_data)
    return Dataset.from_directory(directory)


def open_cached_dataset(data_config: DataConfig, store: Store, missing_reason: str) -> Dataset:
    """Return the prepared data set in `store` for a `data_config` whose source files are unavailable.

    Raises CorruptFileError if it is corrupt, with `missing_reason` as the explanation of why it cannot be rebuilt.
    """
    directory = get_prepared_directory(data_config, store)
    with hold_lock(directory.with_suffix(".lock")):
        migrate_prepared_splits(directory)
    if corrupt_path := find_corrupt_file(directory):
        raise CorruptFileError(corrupt_path, f"It cannot be rebuilt: {missing_reason}")
    return Dataset.from_directory(directory)


def read_raw_dataset(files: DataFiles, stored_preprocessing: Preprocessing | None = None) -> RawDataset:
    """Read `files` as a table, images or arrays. `stored_preprocessing`, unless None, replaces type inference."""
    if isinstance(files.data_config, TableDataConfig):
        return table.read_table_dataset(files.data_config, files.paths, stored_preprocessing)
    if isinstance(files.data_config, ImageDataConfig):
        return images.read_image_dataset(files.data_config, files.paths[0], stored_preprocessing)
    return arrays.read_array_dataset(files.data_config, files.paths)


def fit_preprocessing(
    raw_dataset: RawDataset, data_config: DataConfig, stored_preprocessing: Preprocessing | None = None
) -> FittedData:
    """Split `raw_dataset`, fit its preprocessing on the training rows, and check for data leakage. Writes no file.

    `stored_preprocessing`, unless None, is reused instead of fitted, and makes an exact leak a warning and no error.
    """
    stored_target = stored_preprocessing.target if stored_preprocessing else None
    target, target_values, target_notes = infer_target(raw_dataset, data_config.task, stored_target)
    notes = [*raw_dataset.notes, *target_notes]

    duplicate_ids = compute_duplicate_ids(raw_dataset)
    duplicates_grouped = (
        should_group_duplicates(raw_dataset, duplicate_ids, target_values)
        if data_config.group_identical == "auto"
        else data_config.group_identical
    )
    duplicates_ungrouped = data_config.group_identical == "auto" and not duplicates_grouped
    if duplicates_ungrouped:
        notes.append(
            f"{len(duplicate_ids) - duplicate_ids.max() - 1:,} rows duplicate another row's features, and are treated "
            "as separate observations. If they are copies, set data.group_identical=true."
        )
    group_ids = compute_group_ids(raw_dataset, duplicate_ids if duplicates_grouped else None)
    split_indices = split_rows(raw_dataset, target_values, group_ids, data_config)
    fold_indices = split_indices.pop("folds", None)
    notes += _describe_split_problems(raw_dataset, target, target_values, split_indices, duplicate_ids)

    features: ArrayFeatures | TableFeatures
    if stored_preprocessing:
        features = stored_preprocessing.features
        target = target.model_copy(update={"prior_correction": []})  # it is specific to one trained network
    else:
        target = fit_target(target, target_values[split_indices["train"]], data_config)
        features, feature_notes = _fit_features(raw_dataset, split_indices["train"], data_config)
        notes += feature_notes

    # A leak holds in every row, so the split is ignored. A predefined test set may lack the leaked values.
    test_mask = raw_dataset.test_mask
    checked_indices = np.arange(len(target_values)) if test_mask is None else np.flatnonzero(~test_mask)
    if duplicates_grouped:  # otherwise each row would be predicted by its copy
        checked_indices = checked_indices[np.unique(duplicate_ids[checked_indices], return_index=True)[1]]
    leak_warnings = check_leaks(
        raw_dataset.x, target, target_values, checked_indices, data_config, strict=not stored_preprocessing
    )
    info = DataInfo(
        features=features,
        target=target,
        row_counts={split: len(row_indices) for split, row_indices in split_indices.items()},
        excluded_columns=raw_dataset.excluded_columns,
        notes=notes + leak_warnings,
        leak_warnings=leak_warnings,
        duplicates_ungrouped=duplicates_ungrouped,
        fold_count=1 if fold_indices is None else int(fold_indices.max()) + 1,
    )
    return FittedData(info, split_indices, target_values, group_ids, fold_indices)


def _fit_features(
    raw_dataset: RawDataset, train_indices: np.ndarray, data_config: DataConfig
) -> tuple[ArrayFeatures | TableFeatures, list[str]]:
    """Return the feature preprocessing fitted on the rows at `train_indices`, and notes for the user."""
    if not (raw_dataset.table_features and isinstance(data_config, TableDataConfig)):
        return fit_array_features(raw_dataset, train_indices, data_config)
    features = raw_dataset.table_features.fit(raw_dataset.x, train_indices, data_config.scale)
    notes = [
        f"Read {', '.join(column.merged_spellings)} in {column.name}, "
        "since pandas would not distinguish them at prediction."
        for column in features.columns
        if column.merged_spellings
    ]
    if data_config.embed:
        features = features.fit_embedding(raw_dataset.x, train_indices, data_config.scale)
    return features, notes


def _describe_split_problems(
    raw_dataset: RawDataset,
    target: Target,
    target_values: np.ndarray,
    split_indices: dict[str, np.ndarray],
    duplicate_ids: np.ndarray,
) -> list[str]:
    """Return notes on classes missing from a split, rows in no split, and test rows that duplicate training rows."""
    notes = []
    for split in ("val", "test") if target.classes else ():
        missing_indices = np.setdiff1d(range(len(target.classes)), target_values[split_indices[split]])
        if len(missing_indices) and len(split_indices[split]):
            class_list = format_truncated_list([target.output_names[index] for index in missing_indices], 10)
            notes.append(f"Too few rows of the class {class_list} to put any in the {split} split.")
    unused_count = len(target_values) - sum(map(len, split_indices.values()))
    if raw_dataset.timestamps is not None and unused_count:
        notes.append(f"Excluded {unused_count:,} row(s) that are later than the start of the holdout period.")
    if (test_mask := raw_dataset.test_mask) is not None and len(split_indices["test"]):
        overlap_count = np.isin(duplicate_ids[test_mask], duplicate_ids[~test_mask]).sum()
        if overlap_count:
            notes.append(f"{overlap_count:,} of the {test_mask.sum():,} test rows also occur in the training data.")
    return notes


def _write_dataset(directory: Path, raw_dataset: RawDataset, fitted_data: FittedData) -> None:
    """Encode `raw_dataset` and write it to `directory` atomically. Raises InputError if it would exceed the memory."""
    info, target_values, split_indices = fitted_data.info, fitted_data.target_values, fitted_data.split_indices
    row_count, row_shape, output_count = len(target_values), info.features.shape, len(info.target.output_names)
    machine.require_memory(
        4 * (row_count * math.prod(row_shape) + target_values.size) + info.scoring_memory_bytes,
        f"With {row_count:,} rows of {math.prod(row_shape):,} inputs and {output_count:,} outputs, the data",
        "Use fewer rows, columns or classes.",
    )
    with write_atomically(directory) as temporary_path:
        temporary_path.mkdir()
        _write_encoded_features(temporary_path / "x.npy", raw_dataset, info.features)
        np.save(temporary_path / "y.npy", np.ascontiguousarray(info.target.encode_values(target_values)))
        np.savez(
            temporary_path / SPLITS_FILENAME,
            allow_pickle=False,
            **{split: row_indices.astype(np.int32) for split, row_indices in split_indices.items()},
        )
        if np.bincount(fitted_data.group_ids).max() > 1:
            np.save(temporary_path / "groups.npy", fitted_data.group_ids)
        if fitted_data.fold_indices is not None:
            np.save(temporary_path / "folds.npy", fitted_data.fold_indices)
        if (weights := raw_dataset.sample_weights) is not None:
            np.save(temporary_path / "weights.npy", (weights / weights[split_indices["train"]].mean()).astype("f"))
        (temporary_path / DATA_INFO_FILENAME).write_text(info.model_dump_json(), encoding="utf-8")
        write_checksums(temporary_path)


def _write_encoded_features(path: Path, raw_dataset: RawDataset, features: ArrayFeatures | TableFeatures) -> None:
    """Encode `raw_dataset.x` into the float32 .npy file `path`, in chunks, so that it is never in memory whole."""
    row_count = len(raw_dataset.y)
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (row_count, *features.shape)}
        np.lib.format.write_array_header_1_0(file, header)
        for row_slice in slice_rows(row_count, math.prod(features.shape)):
            file.write(np.ascontiguousarray(features.encode_rows(raw_dataset.x[row_slice])).data)
