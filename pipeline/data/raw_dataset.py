"""Define the result type of every reader."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from pipeline.serving.table import TableFeatures
from pipeline.serving.target import Label


@dataclass(frozen=True)
class RawDataset:
    """The parsed rows of a data set, including any predefined test set, before splitting, scaling and encoding."""

    x: np.ndarray | pd.DataFrame
    y: pd.DataFrame  # a column per target
    test_mask: np.ndarray | None = None  # the rows of a predefined test set; None if there is none
    label_names: dict[Label, Label] = field(
        default_factory=dict
    )  # by value in `y`, for labels that are stored as codes
    has_typed_labels: bool = True  # the file format has types, so a string label stays a string, even "1"
    max_class_count: int = 1000  # an integer target with more distinct values is a regression target
    bit_depth: int = 8  # of an image's pixels
    background_level: int | None = None  # the gray level under transparent pixels; None if no image has any
    array_lengths: dict[str, int] = field(default_factory=dict)  # row counts of the arrays concatenated into `x`
    group_ids: np.ndarray | None = None  # per row, from data.group
    sample_weights: np.ndarray | None = None
    timestamps: np.ndarray | None = None  # per row, from data.time
    table_features: TableFeatures | None = None  # a table's column types, not yet fitted
    excluded_columns: dict[str, str] = field(default_factory=dict)  # the reason, by column name
    notes: list[str] = field(default_factory=list)  # messages for the user
    retained_mask: np.ndarray | None = None  # which of the files' rows are in `x`; None for arrays and images
    first_file_row_count: int | None = None  # the training file's part of `retained_mask`

    def get_file_row_indices(self) -> np.ndarray:
        """Return each row's zero-based index in the file that it came from, counting dropped rows too."""
        row_indices = np.arange(len(self.y)) if self.retained_mask is None else np.flatnonzero(self.retained_mask)
        if self.test_mask is None:
            return row_indices
        return row_indices - self.test_mask * (self.first_file_row_count or np.count_nonzero(~self.test_mask))
