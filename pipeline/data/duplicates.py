"""Detect duplicate rows, and decide whether they are copies, which must stay in one split, or observations."""

import hashlib

import numpy as np
import pandas as pd

from pipeline.data.raw_dataset import RawDataset

_MAX_UNSPLITTABLE_GROUP_COUNT = 30  # this many distinct rows are too few to be split as groups


def compute_duplicate_ids(raw_dataset: RawDataset) -> np.ndarray:
    """Return an id per row, counted from 0, that is equal for rows with identical features and timestamps."""
    x, timestamps = raw_dataset.x, raw_dataset.timestamps
    if isinstance(x, pd.DataFrame):
        if (row_ids := _factorize_rows(x.iloc[:, :4])).max() + 1 == len(row_ids):
            return row_ids  # the first columns already distinguish all rows
        # The same features at another time are another observation.
        return _factorize_rows(x if timestamps is None else x.assign(**{"": timestamps}))
    rows = np.ascontiguousarray(x).reshape(len(x), -1)
    return pd.factorize(np.frombuffer(b"".join(hashlib.sha256(row).digest()[:8] for row in rows), np.uint64))[0]


def _factorize_rows(frame: pd.DataFrame) -> np.ndarray:
    """Return an id per row of `frame`, counted from 0, that is equal for identical rows."""
    return pd.factorize(pd.util.hash_pandas_object(frame, index=False))[0]


def should_group_duplicates(raw_dataset: RawDataset, duplicate_ids: np.ndarray, target_values: np.ndarray) -> bool:
    """Return whether rows with equal `duplicate_ids` should stay in one split.

    They should if they are rare, or are copies: equal in `target_values`, and too frequent to be due to chance. Other
    duplicates recur in new data too, and grouping them would test on a few unseen rows, each many times.
    """
    row_count, distinct_count = len(duplicate_ids), int(duplicate_ids.max()) + 1
    if distinct_count >= 0.8 * row_count:  # grouping so few duplicates is harmless, whatever their cause
        return True
    if distinct_count <= min(_MAX_UNSPLITTABLE_GROUP_COUNT, row_count / 3):
        return False
    target_ids = pd.Series(_factorize_rows(pd.DataFrame(target_values)))
    target_counts = target_ids.groupby(duplicate_ids).agg(["size", "nunique"])
    if (target_counts["nunique"] > 1).sum() >= max(3, (target_counts["size"] > 1).sum() / 4):
        return False
    return _count_chance_duplicates(raw_dataset) < (row_count - distinct_count) / 2


def _count_chance_duplicates(raw_dataset: RawDataset) -> int:
    """Return the number of duplicate rows after permuting each column independently, which destroys every copy."""
    x, random_state = raw_dataset.x, np.random.RandomState(0)
    if raw_dataset.timestamps is not None:
        return 0
    frame = x if isinstance(x, pd.DataFrame) else pd.DataFrame(x.reshape(len(x), -1), copy=False)
    row_ids = np.zeros(len(frame), np.int64)
    for _, column in frame.items():
        codes, distinct_values = pd.factorize(column, use_na_sentinel=False)
        row_ids = pd.factorize(row_ids * len(distinct_values) + random_state.permutation(codes))[0]
        if row_ids.max() + 1 == len(row_ids):
            break
    return len(row_ids) - int(row_ids.max()) - 1
