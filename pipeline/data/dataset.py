"""Load a prepared data set: arrays on disk that every worker memory-maps, and the row indices of each split."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import Field, ValidationError

from pipeline.serving.features import Preprocessing
from pipeline.serving.table import TableFeatures

DATA_INFO_FILENAME, SPLITS_FILENAME = "data.json", "splits.npz"


class DataInfo(Preprocessing, frozen=True):
    """The fitted preprocessing and the metadata of a prepared data set, as stored in data.json."""

    row_counts: dict[str, int]  # by split
    excluded_columns: dict[str, str]  # the reason, by column name
    notes: list[str]  # messages for the user about how the data was read
    leak_warnings: list[str] = Field(default=[])  # the notes about target leakage, which are repeated beside each score
    fold_count: int = 1  # above 1 (cross-validation), every training row is also a validation row
    duplicates_ungrouped: bool = False  # rows with identical features were split as independent observations

    def get_fingerprint_values(self) -> list[object]:
        """Return the fitted values, for hashing. Two reads of one file with equal values yield equal arrays."""
        target, features = self.target, self.features
        statistics = [*target.class_counts, *target.mean, *target.std, *target.target_offset]
        structure: list[object] = [
            self.row_counts,
            features.shape,
            target.task,
            target.uses_class_weights,
            self.duplicates_ungrouped,
        ]
        if isinstance(features, TableFeatures):
            for column in features.columns:
                statistics += [column.fill_value, column.offset, column.divisor]
                structure.append([column.name, column.encoded_width, column.categories])
        else:
            statistics += [*features.offset, *features.divisor]
        if self.has_fold_axis or target.log_scale or target.prediction_limits:
            structure += [self.fold_count, target.log_scale, target.prediction_limits]
        return [*structure, [f"{statistic:.9g}" for statistic in statistics]]

    @property
    def has_fold_axis(self) -> bool:
        """Return whether the model's weights have a leading fold axis, as they always do with table embeddings."""
        return self.fold_count > 1 or (isinstance(self.features, TableFeatures) and self.features.uses_embeddings)

    @property
    def has_small_validation_set(self) -> bool:
        """Return whether there are too few validation rows for a single score to rank good trials reliably."""
        return self.row_counts["val"] < 1000

    @property
    def scoring_memory_bytes(self) -> int:
        """Return the peak memory of scoring one run: every split's float32 predictions, and temporary arrays."""
        # Classification is scored in chunks. Other tasks are not, and their metrics hold several float64 copies.
        return (4 if self.target.classes else 40) * sum(self.row_counts.values()) * len(self.target.output_names)

    @property
    def monitored_split(self) -> str:
        """Return the split that learning curves compare with training: the first non-empty of val, test and train."""
        return next(split for split in ("val", "test", "train") if self.row_counts[split])


@dataclass(frozen=True)
class Dataset:
    """A directory of prepared arrays. Each has one entry per row of all splits, unless its loader says otherwise."""

    directory: Path
    info: DataInfo

    @staticmethod
    def from_directory(directory: Path) -> Dataset:
        """Open the prepared data set in `directory`, without verifying its checksums."""
        return Dataset(directory, DataInfo.model_validate_json((directory / DATA_INFO_FILENAME).read_bytes()))

    @staticmethod
    def try_load_info(directory: Path) -> DataInfo | None:
        """Return the data.json in `directory`, or None if it is missing or invalid."""
        try:
            return Dataset.from_directory(directory).info
        except FileNotFoundError, ValidationError:
            return None

    def load_array(self, name: str) -> np.ndarray:
        """Return the array in the file `name`.npy, memory-mapped."""
        # Copy-on-write: shared like a read-only map, but TensorFlow copies any buffer that is not writable.
        return np.load(self.directory / f"{name}.npy", mmap_mode="c")

    @functools.cached_property
    def y(self) -> np.ndarray:
        """Return the targets of all rows, as `Target.encode_values` encodes them."""
        encoded_targets = self.load_array("y")
        is_one_hot = bool(self.info.target.classes) and encoded_targets.ndim == 2  # as in store formats 1 and 2
        return encoded_targets.argmax(1).astype(np.int32) if is_one_hot else encoded_targets

    def load_targets(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the targets at `row_indices` as a float32 matrix with a column per output."""
        return self.info.target.expand_labels(self.y[row_indices])

    @functools.cached_property
    def splits(self) -> dict[str, np.ndarray]:
        """Return the row indices of the splits train, val and test."""
        with np.load(self.directory / SPLITS_FILENAME) as archive:
            return dict(archive)

    def load_fold_indices(self) -> np.ndarray:
        """Return, for each row of `splits["train"]`, the fold that holds it out. Requires `info.fold_count` > 1."""
        return self.load_array("folds")

    def load_sample_weights(self) -> np.ndarray | None:
        """Return each row's weight, normalized to a mean of 1 over the training rows, or None if unweighted."""
        return self.load_array("weights") if (self.directory / "weights.npy").exists() else None

    def load_group_ids(self) -> np.ndarray | None:
        """Return an id per row that duplicates and members of one group share, or None if no rows are grouped."""
        return self.load_array("groups") if (self.directory / "groups.npy").exists() else None

    @property
    def size_bytes(self) -> int:
        """Return the total size of the .npy files."""
        return sum(path.stat().st_size for path in self.directory.glob("*.npy"))
