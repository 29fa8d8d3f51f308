"""Print a command's result to stdout, as text, tables or JSON."""

import json
import math
from collections.abc import Sequence
from typing import Any

from pipeline.evaluation.metrics import format_split_scores
from pipeline.system.escaping import replace_control_characters


def print_json(**fields: Any) -> None:
    """Print `fields` as one JSON object. NaN and infinity become null, and other objects become strings."""
    print(json.dumps(_replace_non_finite(fields), default=str))


def _replace_non_finite(value: Any) -> Any:
    """Return `value` with every NaN and infinity, which JSON lacks, replaced by None."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_lines(*lines: str) -> None:
    """Print `lines` with their control characters replaced, since they may quote the user's data."""
    print(replace_control_characters("\n".join(lines)))


def shorten_run_id(run_id: str) -> str:
    """Return the first 8 digits of the MLflow id `run_id`. A record key, which contains a slash, is not shortened."""
    return run_id if "/" in run_id else run_id[:8]


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Return `rows` as indented, left-aligned columns. Floats have three significant digits."""
    cells = [
        [f"{cell:.3g}" if isinstance(cell, float) else " ".join(str(cell).split()) for cell in row] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def format_score_table(metrics: dict[str, float]) -> str:
    """Return the scores among a run's final `metrics` as a table, with a row per split and a column per metric."""
    scores_by_split = format_split_scores(metrics)
    metric_names = next(iter(scores_by_split.values()), {})
    return format_table([["", *metric_names], *([label, *row.values()] for label, row in scores_by_split.items())])
