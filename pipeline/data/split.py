"""Split rows into training, validation and test sets: stratified holdout, k-fold cross-validation, or by time.

Rows with the same group id are never in different splits, except for a predefined test set.
"""

import numpy as np
import pandas as pd

from pipeline.config.schema import DataConfig
from pipeline.data.raw_dataset import RawDataset
from pipeline.errors import InputError


def split_rows(
    raw_dataset: RawDataset, target_values: np.ndarray, group_ids: np.ndarray, data_config: DataConfig
) -> dict[str, np.ndarray]:
    """Return the row indices of "train", "val" and "test", stratified by `target_values` and grouped by `group_ids`.

    Any prefix of "train" is itself a stratified sample. With cross-validation, "val" equals "train", and "folds" holds
    the fold that holds out each of those rows. Raises InputError if there are too few rows or groups.
    """
    all_indices = np.arange(len(target_values))
    # RandomState's stream is frozen across NumPy's versions; Generator's is not.
    random_state = np.random.RandomState(data_config.split_seed)

    def split_holdout(row_indices: np.ndarray, fraction: float, fold_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the remaining `row_indices`, shuffled, and the held-out `fraction` that `fold_index` selects."""
        if raw_dataset.timestamps is not None:
            is_train, is_holdout = _split_by_time(
                raw_dataset.timestamps[row_indices], group_ids[row_indices], fraction, fold_index
            )
            return row_indices[is_train][random_state.permutation(is_train.sum())], row_indices[is_holdout]
        repetition = int(fold_index * fraction + 1e-9)  # once the folds have covered all rows, these are reshuffled
        holdout_state = np.random.RandomState([data_config.split_seed, repetition]) if repetition else random_state
        strata = _compute_strata(target_values[row_indices], raw_dataset)
        remaining, holdout = _split_stratified(strata, group_ids[row_indices], fraction, fold_index, holdout_state)
        return row_indices[remaining], row_indices[holdout]

    if not data_config.test_fraction:
        train_val_indices, test_indices = all_indices, all_indices[:0]
    elif raw_dataset.test_mask is None:
        train_val_indices, test_indices = split_holdout(all_indices, data_config.test_fraction, 0)
    else:
        train_val_indices, test_indices = all_indices[~raw_dataset.test_mask], all_indices[raw_dataset.test_mask]
    train_val_indices, test_indices = np.sort(train_val_indices), np.sort(test_indices)
    is_test_missing = bool(data_config.test_fraction) and not len(test_indices)

    fold_count = resolve_fold_count(raw_dataset, len(train_val_indices), data_config)
    if fold_count > 1:
        fold_state = np.random.RandomState([data_config.split_seed, data_config.fold, fold_count])
        strata = _compute_strata(target_values[train_val_indices], raw_dataset)
        order, fold_indices = _assign_folds(strata, group_ids[train_val_indices], fold_count, fold_state)
        if len(np.unique(fold_indices)) == fold_count and not is_test_missing:
            train_indices = train_val_indices[order]
            return {"train": train_indices, "val": train_indices.copy(), "test": test_indices, "folds": fold_indices}
        if data_config.folds != "auto":
            raise InputError(f"Too few rows or groups for data.folds={fold_count}. Use fewer folds.")

    train_indices, val_indices = split_holdout(train_val_indices, data_config.holdout_fraction, data_config.fold)
    if not len(train_indices) or is_test_missing or (data_config.holdout_fraction and not len(val_indices)):
        row_count, group_count = len(all_indices), len(np.unique(group_ids))
        remedy = " If identical rows are separate observations, set data.group_identical=false."
        raise InputError(
            f"Too few rows to split: {row_count} rows in {group_count} groups leave {len(train_indices)} for training, "
            f"{len(val_indices)} for validation and {len(test_indices)} for testing."
            f"{remedy if group_count < row_count else ''}"
        )
    return {"train": train_indices, "val": np.sort(val_indices), "test": test_indices}


def resolve_fold_count(raw_dataset: RawDataset, row_count: int, data_config: DataConfig) -> int:
    """Return the number of cross-validation folds for `row_count` non-test rows, where 1 means a single holdout.

    Raises InputError if `data.folds` conflicts with `data.time` or `data.val_fraction`.
    """
    if data_config.val_fraction == 0:
        return 1
    if data_config.folds != "auto":
        fold_count = int(data_config.folds)
        if fold_count > 1 and raw_dataset.timestamps is not None:
            raise InputError("data.time validates on the latest rows, which allows only one fold. Set data.folds=1.")
        if fold_count > 1 and data_config.val_fraction != "auto":
            raise InputError(
                f"With data.folds={fold_count}, cross-validation uses every training row for validation. "
                "Set data.val_fraction=auto."
            )
        return fold_count
    if data_config.val_fraction != "auto" or raw_dataset.timestamps is not None:
        return 1
    # Training time is proportional to the fold count, and small data sets benefit most.
    if raw_dataset.table_features:
        return 5 if row_count <= 50_000 else 3 if row_count <= 200_000 else 1
    return 5 if row_count <= 10_000 and row_count * raw_dataset.x[0].size <= 2_000_000 else 1


def compute_group_ids(raw_dataset: RawDataset, duplicate_ids: np.ndarray | None) -> np.ndarray:
    """Return an id per row that is equal for rows in one `data.group`, or with equal `duplicate_ids` unless None."""
    if duplicate_ids is None:
        return np.arange(len(raw_dataset.y)) if raw_dataset.group_ids is None else raw_dataset.group_ids
    if raw_dataset.group_ids is None:
        return duplicate_ids

    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    # Two of the user's groups that contain an identical row are merged.
    row_count = len(duplicate_ids)
    edges = duplicate_ids, row_count + raw_dataset.group_ids
    graph = coo_array((np.ones(row_count), edges), shape=(2 * row_count, 2 * row_count))
    return connected_components(graph, directed=False)[1][duplicate_ids]


def _compute_strata(target_values: np.ndarray, raw_dataset: RawDataset) -> np.ndarray:
    """Return each row's stratum: its class index or, for a matrix of `target_values`, the first column's quantile."""
    if target_values.ndim == 1:
        return target_values
    # Deciles are used if there are enough rows for each to be split.
    bin_count = 1 if raw_dataset.group_ids is not None else min(10, max(1, len(target_values) // 50))
    return np.searchsorted(np.quantile(target_values[:, 0], np.arange(1, bin_count) / bin_count), target_values[:, 0])


def _shuffle_groups(
    strata: np.ndarray, group_ids: np.ndarray, random_state: np.random.RandomState
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a shuffled frame of the groups, and each row's index label in that frame.

    Its columns are `stratum` (of the group's first row), `size` (its row count) and `position` (the fraction of the
    stratum's rows that precede the group's midpoint).
    """
    group_codes = pd.factorize(group_ids)[0]
    _, first_indices, sizes = np.unique(group_codes, return_index=True, return_counts=True)
    groups = pd.DataFrame({"stratum": strata[first_indices], "size": sizes}).take(random_state.permutation(len(sizes)))
    sizes_by_stratum = groups.groupby("stratum")["size"]
    groups["position"] = (sizes_by_stratum.cumsum() - groups["size"] / 2) / sizes_by_stratum.transform("sum")
    return groups, group_codes


def _assign_folds(
    strata: np.ndarray, group_ids: np.ndarray, fold_count: int, random_state: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Return a stratified row order, and the fold of each row in that order. Groups are assigned round-robin."""
    groups, group_codes = _shuffle_groups(strata, group_ids, random_state)
    # Assigning the largest groups first balances the fold sizes.
    groups = groups.sort_values(["stratum", "size"], ascending=[True, False], kind="stable")
    groups["fold"] = np.arange(len(groups)) % fold_count
    positions, fold_indices = (groups[name].sort_index().to_numpy()[group_codes] for name in ("position", "fold"))
    order = np.argsort(positions, kind="stable")
    return order, fold_indices[order]


def _split_stratified(
    strata: np.ndarray, group_ids: np.ndarray, fraction: float, fold_index: int, random_state: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the remaining and of the held-out rows, each in a stratified order.

    The holdout is a window of `fraction` of each stratum's shuffled rows. It starts at `fold_index * fraction`, and
    wraps around.
    """
    groups, group_codes = _shuffle_groups(strata, group_ids, random_state)
    stratum, size, position = groups["stratum"], groups["size"], (groups["position"] - fold_index * fraction) % 1
    is_holdout = position < fraction
    # A stratum with no group in the window holds out its first group of at most median size.
    fallback_position = (
        position.where(size <= size.groupby(stratum).transform("median")).groupby(stratum).transform("min")
    )
    is_holdout |= (position == fallback_position) & ~is_holdout.groupby(stratum).transform("any") & (fraction > 0)
    # Every stratum keeps at least one group for training.
    is_last = position == position.groupby(stratum).transform("max")
    is_holdout &= ~(is_holdout.groupby(stratum).transform("all") & is_last)
    holdout_mask = is_holdout.sort_index().to_numpy()[group_codes]
    order = np.argsort(position.sort_index().to_numpy()[group_codes], kind="stable")
    return order[~holdout_mask[order]], order[holdout_mask[order]]


def _split_by_time(
    timestamps: np.ndarray, group_ids: np.ndarray, fraction: float, fold_index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the training rows and of the latest `fraction` of rows, ordered by their group's start.

    Each increment of `fold_index` moves the holdout back by `fraction`. Later rows are in neither mask.
    """
    group_starts = pd.Series(timestamps).groupby(group_ids).transform("min")
    tail_fraction = 1 - (group_starts.rank(method="min").to_numpy() - 1) / len(timestamps)  # from this row to the last
    max_tail_fraction = (fold_index + 1) * fraction + 1e-9
    is_holdout = (tail_fraction <= max_tail_fraction) & (tail_fraction > fold_index * fraction + 1e-9)
    # The rows of an earlier group that fall within the holdout period would leak future data into training.
    is_train = (tail_fraction > max_tail_fraction) & (timestamps < timestamps[is_holdout].min(initial=np.inf))
    return is_train, is_holdout
