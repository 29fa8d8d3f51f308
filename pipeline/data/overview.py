"""Format a text summary of a prepared data set, for the terminal, `inspect` and data.txt."""

import math

import numpy as np

from pipeline.data.dataset import DataInfo
from pipeline.errors import format_truncated_list
from pipeline.serving.columns import Column
from pipeline.serving.table import TableFeatures
from pipeline.serving.target import Target

OVERVIEW_FILENAME = "data.txt"


def format_data_overview(info: DataInfo, *, verbose: bool) -> str:
    """Return the splits, inputs, task and notes of `info`. `verbose` adds a line per column and target statistics."""
    lines = [_format_headline(info)]
    if info.target.log_scale:
        lines.append(
            "The target is log-transformed for training, and predicted in its original units. "
            "data.transform=none disables that."
        )
    if verbose:
        if isinstance(info.features, TableFeatures):
            lines += ["", *_format_column_lines(info, info.features)]
        lines += ["", "In the training rows:", *_format_target_statistics(info.target)]
    elif exclusions := [f"{name} ({reason})" for name, reason in info.excluded_columns.items()]:
        lines.append(f"Excluded: {format_truncated_list(exclusions, 8)}.")
    return "\n".join([*lines, *info.notes])


def _format_headline(info: DataInfo) -> str:
    """Return one line with the split sizes, the input shape and the task."""
    target, features = info.target, info.features
    if len(target.classes) == 2:
        task = "binary classification"
    else:
        task = f"{len(target.classes)} classes" if target.classes else target.task
    if info.fold_count > 1:
        template = "{train:,} training rows in {fold_count} folds, and {test:,} test rows"
    else:
        template = "{train:,} training, {val:,} validation and {test:,} test rows"
    split_sizes = template.format(fold_count=info.fold_count, **info.row_counts)
    if isinstance(features, TableFeatures):
        inputs = f"{len(features.columns)} columns as {features.shape[0]} inputs; target {', '.join(target.columns)}:"
    else:
        inputs = f"{' x '.join(map(str, features.shape))} inputs, scaled as {features.scale};"
    return f"Data: {split_sizes}; {inputs} {task}{', with class weights' if target.uses_class_weights else ''}."


def _format_column_lines(info: DataInfo, features: TableFeatures) -> list[str]:
    """Return an aligned line per feature, excluded and target column, in the order of the file's header."""
    descriptions = {column.name: _describe_column(column) for column in features.columns}
    descriptions |= {name: f"excluded: {reason}" for name, reason in info.excluded_columns.items()}
    descriptions |= dict.fromkeys(info.target.columns, "the target")
    name_width = max(len(name) for name in features.header)
    return [f"{name:<{name_width}}  {descriptions[name]}" for name in features.header if name in descriptions]


def _format_target_statistics(target: Target) -> list[str]:
    """Return a line with the row count of each class, or with the mean and standard deviation of each column."""
    class_counts = zip(target.output_names, target.class_counts, strict=False)
    moments = zip(target.columns, target.mean, target.std, strict=False)
    return [
        *(f"  {name}: {count:,}" for name, count in class_counts),
        *(f"  {name}: mean {mean:.4g}, standard deviation {std:.4g}" for name, mean, std in moments),
    ]


def _describe_column(column: Column) -> str:
    """Return the type and the fitted encoding of the feature `column`."""
    statistic_name = "median" if column.soft_clipped else "mean"
    if column.kind == "category":
        parts = [f"category: {format_truncated_list(column.categories, 6) or 'no frequent value'}"]
        if column.is_embedded:
            parts.append(f"{len(column.categories):,} values, embedded")
        if column.has_infrequent_category:
            parts.append("infrequent values pooled")
        if column.missing_category:
            parts.append(f"a missing cell is read as {column.missing_category}")
    elif column.kind == "date":
        field_order = {True: ", day first", False: ", month first", None: ""}[column.day_first]
        parts = [f"date{field_order}: timestamp"]
        if cycles := [{1: "day", 7: "week"}.get(int(days), "year") for days in column.cycle_periods]:
            parts[0] += f", and cyclical encoding by {', '.join(cycles)}"
        if column.inlier_range:
            parts.append("from {} to {}".format(*(np.datetime64(math.floor(day), "D") for day in column.inlier_range)))
    elif column.kind == "clock":
        parts = ["clock time: cyclical encoding by day"]
    elif column.kind == "duration":
        parts = [f"duration: {statistic_name} {column.fill_value:.4g} hours"]
    else:
        parts = [f"number: {statistic_name} {column.fill_value:.4g} {column.unit}".strip()]
    if column.time_format:
        parts.append(f"format {column.time_format}")
    if column.has_outliers:
        parts.append("extreme outliers clipped, with an indicator")
    if column.has_missing_indicator:
        parts.append("missing-value indicator")
    return "; ".join(parts)
