"""Chunked reading of a table for prediction, with warnings about cells that are out of the training distribution."""

import collections
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from pipeline.config.schema import TableDataConfig
from pipeline.data import type_inference
from pipeline.data.readers.table_file import translate_table_errors
from pipeline.data.readers.table_formats import open_table_file
from pipeline.errors import InputError, format_truncated_list, suggest_name
from pipeline.serving import cells
from pipeline.serving.columns import Column
from pipeline.serving.table import TableFeatures

type AnomalyCounts = collections.Counter[tuple[str, str]]  # cell counts by (description, column name)


def read_table_chunks(
    path: Path,
    features: TableFeatures,
    target_names: list[str],
    dialect: TableDataConfig,
    log_message: Callable[[str], None],
    passthrough_names: Sequence[str],
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Yield each chunk of `path`, empty rows included, as parsed `features` and unparsed `passthrough_names` columns.

    `dialect` has the file's encoding, separator and so on. A file without a header may omit the columns `target_names`.
    `log_message` gets the counts of unseen categories, outliers and unparsable cells after the last chunk.
    """
    feature_names = [column.name for column in features.columns]
    units = {column.name: column.units_row_text for column in features.columns if column.units_row_text}
    if dialect.day_first != "auto":
        columns = [column.replace_fields(day_first=dialect.day_first) for column in features.columns]
        features = features.model_copy(update={"columns": columns})
    dialect = dialect.model_copy(update={"reader": features.reader_version})
    with translate_table_errors(path, dialect):
        table_file = open_table_file(path, dialect, feature_names, units)
        if table_file.units:
            log_message("Skipped the row of units under the header.")
        if not table_file.has_header:
            new_names = _match_columns_by_position(table_file.column_names, features.header, target_names)
            table_file = table_file.rename_columns(new_names)
        column_by_name = {str(raw.name): column for column, raw in features.match_columns(table_file.head)}
        passthrough_names = _resolve_passthrough_names(table_file.column_names, passthrough_names)
        default_decimal = "point" if table_file.separator in (",", None) else features.decimal
        unformatted_head = table_file.head[[name for name, column in column_by_name.items() if not column.time_format]]
        _, decimal = type_inference.infer_column_types(
            unformatted_head, table_file.separator, dialect.decimal, default_decimal, dialect.reader
        )
        # Whether 1,234 is about one or a thousand must not depend on the file's other rows.
        is_decimal_ambiguous = dialect.decimal == "auto" and decimal != features.decimal and table_file.separator
        numeric_names = [name for name, column in column_by_name.items() if column.kind == "number"]
        plain_names = {
            name for name in numeric_names if column_by_name[name].is_plain_number and not is_decimal_ambiguous
        }
        row_count = 0
        anomaly_counts: AnomalyCounts = collections.Counter()
        for chunk in table_file.read_chunks(plain_names - set(passthrough_names), decimal):
            for name in numeric_names if is_decimal_ambiguous else ():
                _reject_ambiguous_decimals(column_by_name[name], chunk[name])
            if len(chunk):
                row_count += len(chunk)
                parsed = features.parse_rows(chunk, decimal)
                for name, column in column_by_name.items():
                    anomaly_counts.update(_count_anomalies(column, chunk[name], parsed[column.name]))
                yield parsed, chunk[passthrough_names]
        if not row_count:
            raise InputError("the table has a header and no rows.")
    for message in _describe_anomalies(anomaly_counts):
        log_message(message)


def _resolve_passthrough_names(column_names: list[str], requested_names: Sequence[str]) -> list[str]:
    """Return the distinct `column_names` that match `requested_names`. Raise InputError if one has no match."""
    name_by_key = {cells.normalize_column_name(name): name for name in column_names}
    for name in requested_names:
        if cells.normalize_column_name(name) not in name_by_key:
            raise InputError(f"there is no column {name} to keep.{suggest_name(name, column_names)}")
    return list(dict.fromkeys(name_by_key[cells.normalize_column_name(name)] for name in requested_names))


def _reject_ambiguous_decimals(column: Column, raw: pd.Series) -> None:
    """Raise InputError for the first cell of `raw`, such as 1,234, whose value depends on the decimal mark."""
    is_ambiguous = column.strip_units(raw).str.fullmatch(cells.AMBIGUOUS_DECIMAL_PATTERN + "%?").to_numpy()
    if is_ambiguous.any():
        problem = "may have decimals or thousands. Set data.decimal=comma or point."
        raise cells.build_cell_error(raw, is_ambiguous, problem)


def _count_anomalies(column: Column, raw: pd.Series, values: pd.Series) -> AnomalyCounts:
    """Count the unseen categories, outliers and unparsable cells among `values`, which `column` parsed from `raw`."""
    if column.kind == "category":
        description = (
            "Categories that were unseen or rare in training" if column.has_infrequent_category else "Unseen categories"
        )
        masks = {description: (column.compute_category_codes(values) < 0) & values.notna()}
    else:
        masks = {"Cells far outside the training range": column.scaling.compute_outlier_signs(values.to_numpy(), 1)}
        if column.lenient:
            masks["Unparsable cells, read as missing"] = values.isna() & cells.strip_number_formatting(raw).notna()
    return collections.Counter(
        {(description, column.name): int(np.count_nonzero(mask)) for description, mask in masks.items()}
    )


def _describe_anomalies(anomaly_counts: AnomalyCounts) -> list[str]:
    """Return one message per kind of anomaly, with its nonzero counts by column in descending order."""
    entries_by_description = collections.defaultdict(list)
    for (description, name), count in (+anomaly_counts).most_common():
        entries_by_description[description].append(f"{count:,} in {name}")
    return [
        f"{description}: {format_truncated_list(entries, 20)}."
        for description, entries in sorted(entries_by_description.items())
    ]


def _match_columns_by_position(names: list[str], training_header: list[str], target_names: list[str]) -> dict[str, str]:
    """Map `names` in order to `training_header`, with or without `target_names`. Raise InputError if neither fits."""
    for training_names in (training_header, [name for name in training_header if name not in target_names]):
        if len(training_names) == len(names):
            return dict(zip(names, training_names, strict=True))
    raise InputError(
        f"without a header, the table needs the {len(training_header)} columns of the training file, with or without "
        f"the target. It has {len(names)}."
    )
