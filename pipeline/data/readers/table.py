"""Reading a table and its optional test file for training: row filtering, sample weights and column exclusion."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd

from pipeline.config.schema import TableDataConfig
from pipeline.data import identifiers, labels, type_inference
from pipeline.data.raw_dataset import RawDataset
from pipeline.data.readers import summary_rows
from pipeline.data.readers.column_roles import ColumnRoles, assign_roles, infer_head_types, resolve_column_names
from pipeline.data.readers.table_file import TableFile, translate_table_errors
from pipeline.data.readers.table_formats import open_table_file
from pipeline.data.readers.table_parser import ParsedTable, parse_table
from pipeline.data.readers.table_targets import MAX_INTEGER_CLASSES, parse_targets
from pipeline.errors import InputError, format_truncated_list
from pipeline.serving import cells
from pipeline.serving.columns import Column
from pipeline.serving.features import Preprocessing
from pipeline.serving.table import TableFeatures


def read_table_dataset(data: TableDataConfig, paths: list[Path], stored: Preprocessing | None = None) -> RawDataset:
    """Read the main table `paths[0]` and, if `data.test_path` is set, the test table `paths[1]`.

    `stored` is an earlier run's preprocessing of the same files, and fixes the feature columns, the decimal mark,
    the summary rows and the task. Raise an InputError that names the file if a table is invalid.
    """
    stored_features = stored.features if stored and isinstance(stored.features, TableFeatures) else None
    with translate_table_errors(paths[0], data):
        table_file = open_table_file(paths[0], data, data.target)
        main_table, roles = _parse_main_table(table_file, data, stored_features)
    tables, notes = [main_table], _describe_layout(table_file) + main_table.notes
    if data.test_path:
        with translate_table_errors(paths[1], data):
            tables.append(_parse_test_table(paths[1], data, main_table, roles, stored_features))

    y = parse_targets(tables, paths, data, stored.target.task if stored else data.task)
    retained_mask = _find_labelled_rows(y, main_table, paths[0], notes)
    if stored_features:
        subtotal_indices = stored_features.subtotal_row_indices
    else:
        subtotal_indices = summary_rows.find_subtotal_rows(_select_numeric_columns(main_table, y))
    if subtotal_indices:
        row_numbers = [str(row_number) for row_number in main_table.raw_targets.index[subtotal_indices]]
        notes.append(f"Skipped row {format_truncated_list(row_numbers, 8)}, as totals or subtotals of other rows.")
        retained_mask = retained_mask & ~np.isin(np.arange(len(y)), subtotal_indices)
    weights = _collect_sample_weights(tables, roles.weight, retained_mask, paths) if roles.weight else None
    if weights is not None and data.reader > 1 and (has_zero_weight := retained_mask & (weights == 0)).any():
        # Such rows may hold arbitrary values, which would still affect the scaling and the split.
        notes.append(f"Dropped {has_zero_weight.sum():,} row(s) with a weight of 0.")
        retained_mask = retained_mask & ~has_zero_weight
    y, frame = y[retained_mask].reset_index(drop=True), _concatenate_tables(tables, retained_mask)
    main_row_count = int(retained_mask[: len(main_table.raw_targets)].sum())

    exclusion_reasons = dict.fromkeys(roles.dropped, "named in data.drop")
    if stored_features:
        feature_columns = stored_features.columns
    else:
        exclusion_reasons |= _find_excluded_columns(frame.iloc[:main_row_count], main_table.columns, roles, table_file)
        feature_columns = [main_table.columns[name] for name in frame if name not in exclusion_reasons]
        _require_features(feature_columns, exclusion_reasons, paths[0])
        notes += [
            f"Read {column.name} as a category, since its ids repeat. "
            f"To test on unseen ids, set data.group={column.name}."
            for column in feature_columns
            if column.name not in roles.explicitly_typed and identifiers.is_repeated_id(column.name, frame[column.name])
        ]
    if roles.group and (ungrouped_count := frame[roles.group].isna().sum()):
        notes.append(f"{ungrouped_count:,} row(s) have no value in data.group={roles.group}. Each is a separate group.")
    if roles.time and (missing_time_count := frame[roles.time].isna().sum()):
        raise InputError(f"{paths[0]}: data.time={roles.time} is missing in {missing_time_count} row(s).")
    x = frame[[column.name for column in feature_columns]]

    if not stored and len(roles.targets) == 1 and y.dtypes.iloc[0] == "str":
        replacements, merge_notes = labels.find_label_merges(
            y.iloc[:main_row_count, 0], x.iloc[:main_row_count], data.merge_labels
        )
        y, notes = y.replace(replacements), notes + merge_notes
    return RawDataset(
        x=x,
        y=y,
        test_mask=np.arange(len(frame)) >= main_row_count if data.test_path else None,
        label_names=dict(enumerate(roles.targets)) if len(roles.targets) > 1 else {},
        has_typed_labels=table_file.has_types and main_table.raw_targets.dtypes.iloc[0] == "str",
        max_class_count=MAX_INTEGER_CLASSES,
        group_ids=_compute_group_ids(frame[roles.group]) if roles.group else None,
        sample_weights=None if weights is None else weights[retained_mask],
        timestamps=frame[roles.time].to_numpy(np.float64) if roles.time else None,
        table_features=TableFeatures(
            columns=feature_columns,
            header=table_file.column_names,
            decimal=main_table.decimal_mark,
            footer_row_counts=(main_table.summary_row_count, tables[-1].summary_row_count if data.test_path else 0),
            subtotal_row_indices=subtotal_indices,
            reader_version=data.reader,
        ),
        retained_mask=retained_mask,
        first_file_row_count=len(main_table.raw_targets),
        excluded_columns=exclusion_reasons,
        notes=notes,
    )


def _parse_main_table(
    table_file: TableFile, data: TableDataConfig, stored_features: TableFeatures | None
) -> tuple[ParsedTable, ColumnRoles]:
    """Parse `table_file`, and return it with its column roles. `stored_features`, unless None, fixes the features."""
    decimal = stored_features.decimal if stored_features else data.decimal
    inferred_columns, decimal = infer_head_types(table_file, data, decimal)
    roles, columns = assign_roles(table_file, inferred_columns, data)
    stored_columns: dict[str, Column] = {}
    summary_row_count = None
    if stored_features:
        stored_columns = {column.name: column for column in stored_features.columns}
        role_names = (*roles.targets, roles.group, roles.time, roles.weight)
        columns = {name: columns[name] for name in role_names if name} | stored_columns
        summary_row_count = stored_features.footer_row_counts[0]
    table = parse_table(table_file, columns, roles.targets, decimal, data, set(stored_columns), summary_row_count)
    return table, roles


def _parse_test_table(
    path: Path,
    data: TableDataConfig,
    main_table: ParsedTable,
    roles: ColumnRoles,
    stored_features: TableFeatures | None,
) -> ParsedTable:
    """Parse the test file `path` with the column names and types of `main_table`, and its own decimal mark."""
    table_file, columns = open_table_file(path, data, data.target), main_table.columns
    test_names = resolve_column_names(table_file.column_names, columns, "data.test_path")
    main_name_by_test_name = dict(zip(test_names, columns, strict=True))
    formatted_names = [name for name, main_name in main_name_by_test_name.items() if columns[main_name].time_format]
    unformatted_head = table_file.head.drop(columns=formatted_names)
    _, decimal = type_inference.infer_column_types(
        unformatted_head, table_file.separator, data.decimal, main_table.decimal_mark, data.reader
    )
    table_file = table_file.rename_columns(main_name_by_test_name)
    summary_row_count = stored_features.footer_row_counts[1] if stored_features else None
    return parse_table(table_file, columns, roles.targets, decimal, data, set(columns), summary_row_count)


def _describe_layout(table_file: TableFile) -> list[str]:
    """Return notes about the title rows and the row of units that were skipped in `table_file`."""
    notes = []
    if table_file.title_row_count:
        notes.append(f"Skipped {table_file.title_row_count} title row(s) above the table.")
    if units := list(table_file.units.values()):
        notes.append(f"Skipped the row of units under the header: {format_truncated_list(units, 5)}.")
    return notes


def _find_labelled_rows(y: pd.DataFrame, main_table: ParsedTable, path: Path, notes: list[str]) -> np.ndarray:
    """Return a mask of the rows of `y` with no missing target, and append the count of the others to `notes`.

    `y` starts with the rows of `main_table`. If none of those has a target, raise an InputError that names `path`.
    """
    is_labelled, raw_targets = y.notna().all(axis=1).to_numpy(), main_table.raw_targets
    is_main_labelled, target_names = is_labelled[: len(raw_targets)], list(raw_targets.columns)
    if not is_main_labelled.any():
        raise InputError(f"{path}: no row has a value in the target {', '.join(target_names)}.")
    if not is_labelled.all():
        notes.append(f"Dropped {(~is_labelled).sum():,} row(s) without a target.")
        if len(target_names) == 1 and (cells.to_text(raw_targets.iloc[~is_main_labelled, 0]) != "").any():
            notes[-1] += f" If a token such as NA is a class, set data.types.{target_names[0]}=category."
    return is_labelled


def _select_numeric_columns(table: ParsedTable, y: pd.DataFrame) -> list[np.ndarray]:
    """Return up to four numeric targets of `y`, which subtotals most often fill, then four features of `table`."""
    targets = [y[name].to_numpy()[: len(table.raw_targets)] for name in y.select_dtypes("number")]
    features = (np.asarray(values) for name, values in table.values.items() if table.columns[name].kind == "number")
    return [*targets[:4], *itertools.islice(features, 4)]


def _concatenate_tables(tables: list[ParsedTable], retained_mask: np.ndarray) -> pd.DataFrame:
    """Return the rows of `tables` that `retained_mask` selects.

    Each table's `values` is emptied column by column, so that the data is never in memory twice.
    """
    values_by_name = {}
    for name in list(tables[0].values):
        values_by_file = [table.values.pop(name) for table in tables]
        if len(values_by_file) == 1:
            values = values_by_file[0]
        elif isinstance(values_by_file[0], pd.Categorical):
            values = pd.concat(map(pd.Series, values_by_file)).astype("category").array
        else:
            values = np.concatenate(values_by_file)
        values_by_name[name] = values if retained_mask.all() else values[retained_mask]
    return pd.DataFrame(values_by_name, pd.RangeIndex(retained_mask.sum()), copy=False)


def _find_excluded_columns(
    frame: pd.DataFrame, columns: dict[str, Column], roles: ColumnRoles, table_file: TableFile
) -> dict[str, str]:
    """Return the columns of `frame` that are not features, such as ids and constants, each with the reason."""
    role_reasons = {
        roles.group: "the groups of the split",
        roles.time: "the order of the split",
        roles.weight: "the rows' weights",
    }
    exclusion_reasons = {}
    for name, values in frame.items():
        if name not in roles.dropped and name not in roles.explicitly_typed:
            is_unnamed_first = name == "0" and table_file.has_header and table_file.column_names[1:2] != ["1"]
            reason = role_reasons.get(name) or identifiers.get_exclusion_reason(columns[name], values, is_unnamed_first)
            if reason:
                exclusion_reasons[name] = reason
    return exclusion_reasons


def _require_features(feature_columns: list[Column], exclusion_reasons: dict[str, str], path: Path) -> None:
    """Raise an InputError that names `path` and lists `exclusion_reasons` if `feature_columns` is empty."""
    if feature_columns:
        return
    details = "; ".join(f"{name}: {reason}" for name, reason in exclusion_reasons.items()) or "there is only the target"
    if identifiers.FREE_TEXT_REASON in exclusion_reasons.values():
        advice = " Free text is not supported: convert it to numbers first, such as word counts or embeddings."
    else:
        advice = " data.types.NAME=number keeps a column." if exclusion_reasons else ""
    raise InputError(f"{path}: no feature column is left ({details}).{advice}")


def _collect_sample_weights(
    tables: list[ParsedTable], column_name: str, retained_mask: np.ndarray, paths: list[Path]
) -> np.ndarray:
    """Return the column `column_name` for all rows of `tables`, read from `paths`.

    Raise InputError if a weight under `retained_mask` is missing or negative, or if all of one file's are zero.
    """
    masks = np.split(retained_mask, [len(tables[0].raw_targets)])
    for table, mask, path in zip(tables, masks, paths, strict=False):
        weights = pd.Series(table.values[column_name], table.raw_targets.index, name=column_name)[mask]
        if (is_invalid := ~(weights >= 0).to_numpy()).any():
            error = cells.build_cell_error(weights, is_invalid, "cannot be a weight. Give a number of 0 or more.")
            raise InputError(f"{path}: {error}")
        if not weights.any():
            raise InputError(f"{path}: data.weight={column_name} is zero in every row.")
    return np.concatenate([table.values[column_name] for table in tables], dtype=np.float64)


def _compute_group_ids(values: pd.Series) -> np.ndarray:
    """Return consecutive integer ids for the distinct `values`. Each missing value gets a separate id."""
    codes = pd.factorize(values)[0]
    return pd.factorize(np.where(codes < 0, -1 - np.arange(len(codes)), codes))[0]
