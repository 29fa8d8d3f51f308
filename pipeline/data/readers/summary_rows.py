"""Detecting a spreadsheet's summary rows (totals, subtotals and means) from their values, in any language.

Throughout, `columns` holds numeric columns of equal length, with NaN for a missing cell.
"""

import numpy as np

MAX_FOOTER_ROWS = 8  # summary rows and the footnotes below them


def count_trailing_summary_rows(columns: list[np.ndarray]) -> int:
    """Return how many last rows of `columns` are sums or means of the rows above, or footnotes below such rows."""
    row_count = end = len(columns[0]) if columns else 0
    while end > max(0, row_count - MAX_FOOTER_ROWS) and all(np.isnan(column[end - 1]) for column in columns):
        end -= 1  # a footnote has no numbers
    for start in range(max(3, end - 3, row_count - MAX_FOOTER_ROWS), end):
        if all(_is_summary_row(columns, start, row_index) for row_index in range(start, end)):
            return row_count - start
    return 0


def find_subtotal_rows(columns: list[np.ndarray]) -> list[int]:
    """Return the row indices of a leading total, or of subtotals that partition `columns` and their grand total."""
    if len(columns) < 2 or len(columns[0]) < 8:
        return []
    if _is_sum_row(columns, 0, slice(1, None)):
        return [0]
    # The first column yields the candidates, and all columns confirm them.
    values, subtotal_indices, start = np.nan_to_num(columns[0]), [], 0
    prefix_sums = np.cumsum(values) - values
    while start < len(values) - 1:
        window = slice(start + 2, start + 100_000)
        block_sums = prefix_sums[window] - prefix_sums[start]
        is_candidate = np.isclose(values[window], block_sums, rtol=1e-3) & (values[window] != 0)
        candidates = (start + 2 + int(offset) for offset in np.flatnonzero(is_candidate)[:100])
        end = next((index for index in candidates if _is_sum_row(columns, index, slice(start, index))), None)
        if end is None:
            return []
        subtotal_indices.append(end)
        start = end + 1
    if start < len(values) and _is_sum_row(columns, start, subtotal_indices):
        subtotal_indices.append(start)
    return subtotal_indices if len(subtotal_indices) > 1 else []


def _is_sum_row(columns: list[np.ndarray], row_index: int, summed_rows: slice | list[int]) -> bool:
    """Return whether row `row_index` is the sum of `summed_rows` in at least two, and half, of its filled columns."""
    pairs = [(column[row_index], column[summed_rows]) for column in columns if not np.isnan(column[row_index])]
    match_count = sum(
        abs(value - np.nansum(terms)) <= 1e-3 * abs(value) and abs(value) > np.abs(np.nan_to_num(terms)).max()
        for value, terms in pairs
    )
    return bool(match_count >= max(2, len(pairs) / 2))


def _is_summary_row(columns: list[np.ndarray], data_row_count: int, row_index: int) -> bool:
    """Return whether row `row_index` holds the sums or means of the first `data_row_count` rows of `columns`."""
    filled_columns = [column for column in columns if not np.isnan(column[row_index])]
    sum_count = mean_count = mismatch_count = 0
    for column in filled_columns:
        data, value = column[:data_row_count], column[row_index]
        data = data[~np.isnan(data)]
        if np.count_nonzero(data) < 3 or not np.ptp(data):
            continue
        total = data.sum()
        # The cells may have been rounded after the sum was computed. A value far larger than all others gets a wider
        # tolerance, since a few rows may have been removed afterwards.
        tolerance = 0.05 if abs(value) > 10 * np.abs(data).max() else 1e-3
        if abs(value - total) <= tolerance * abs(total) and not data.min() <= value <= data.max():
            sum_count += 1
        elif abs(value - total / len(data)) <= 5e-3 * data.std():
            mean_count += 1
        elif (mismatch_count := mismatch_count + 1) > len(filled_columns) / 2 and not sum_count:
            return False
    return (sum_count > 0 and 2 * (sum_count + mean_count) >= mismatch_count) or (
        mean_count >= 2 and not mismatch_count
    )
