"""Saved views of MLflow's UI (tables and charts that compare runs), and links to them.

Each view is an experiment tag. Its format is undocumented, and tests/tracking/test_browser.py pins it.
"""

import json
import math
from typing import Any
from urllib.parse import quote

from pipeline.config.search_space import SWEEPABLE_GROUPS, Dimension
from pipeline.config.tree import flatten_tree
from pipeline.evaluation.metric_keys import format_score_key
from pipeline.evaluation.metrics import get_metric_sign, get_primary_metric
from pipeline.search.ranking import Ranking
from pipeline.search.sweep_spec import SweepSpec
from pipeline.store.record_types import RunKey
from pipeline.tracking.tracking_target import TrackingTarget

LOG_LEARNING_RATE_METRIC = "model/log10_learning_rate"  # MLflow's parallel coordinates have only linear axes
TOP_RANK_TAG = "trial.rank"  # on the top five trials
RANK_METRIC = "rank"  # on the winner and all complete trials; sorts the table of a finished sweep
WINNER_TITLE_TAG = "winner"  # on a sweep: its winner's display name
# MLflow's filters have no OR, so the runs of one view share a tag. The UI hides tags under "mlflow.".
TRIALS_VIEW_TAG = "mlflow.densesweep.table"  # on a sweep's trials, and on its ensemble if that wins
FOLLOW_UP_VIEW_TAG = "mlflow.densesweep.follows"  # on a sweep's reruns and confirmation runs
WORKFLOW_TYPE_QUERY = "workflowType=machine_learning"  # without it, the UI opens its GenAI view

_LEARNING_RATE_KEY = "optimizer.learning_rate"
_SWEEPS_VIEW_ID = "sweeps"
_FOLLOW_UP_VIEW_SUFFIX = "-after"  # appended to a sweep's id, which is the id of its trials view
_TABLE_WIDTH_PIXELS = 1070  # available for the name, metric and param columns in a window of 1,440 pixels
_MIN_NAME_WIDTH_PIXELS, _MAX_NAME_WIDTH_PIXELS = 140, 720
_PAGE_SIZE = 100  # rows that the UI loads initially
_MAX_AXIS_CATEGORIES = 30  # the UI's limit for one axis of the parallel coordinates


def list_view_tag_keys(parent_id: str) -> list[str]:
    """Return the keys of the experiment tags that hold the trials view and follow-up view of the sweep `parent_id`."""
    return [_format_view_tag_key(parent_id), _format_view_tag_key(parent_id + _FOLLOW_UP_VIEW_SUFFIX)]


def get_best_epoch_metric(ranking: Ranking) -> str | None:
    """Return the MLflow metric for a trial's objective at its best epoch, or None if no trial has `train.keep=best`.

    With no such trial, the last point of the validation curve is the trial's score, and no extra metric is needed.
    """
    keeps_best_epoch = any(trial.config.train.keep == "best" for trial in ranking.trials)
    return f"kept/val_{ranking.spec.metric}" if keeps_best_epoch else None


def build_sweeps_view(ranking: Ranking, creation_time: float) -> tuple[str, str]:
    """Return the experiment tag (key, value) of the table of all sweeps on the data set of `ranking`.

    It is sorted by the winners' primary metric, which every sweep has whatever its objective.
    """
    primary_metric = get_primary_metric(ranking.spec.data_info.target)
    score_keys = [format_score_key(split, primary_metric) for split in ("val", "test")]
    state: dict[str, Any] = {
        "searchFilter": "tags.`densesweep.kind` = 'sweep'",
        "orderByKey": f"metrics.`{score_keys[0]}`",
        "orderByAsc": get_metric_sign(primary_metric) < 0,
        **_build_column_layout(score_keys, [], name_width=200),
    }
    winner_column = f"tags.`{WINNER_TITLE_TAG}`"
    state["selectedColumns"].append(winner_column)
    state["columnOrder"].insert(-1, winner_column)
    state["columnWidths"][winner_column] = 640
    return _build_view_tag(_SWEEPS_VIEW_ID, "all sweeps", creation_time, state)


def build_follow_up_view(ranking: Ranking, tracking_target: TrackingTarget, creation_time: float) -> tuple[str, str]:
    """Return the experiment tag (key, value) of the table of a sweep's reruns and confirmation runs."""
    spec = ranking.spec
    state = {
        "searchFilter": f"tags.`{FOLLOW_UP_VIEW_TAG}` = '{spec.parent_id}'"
        f" and tags.`densesweep.record` LIKE '{tracking_target.store.id}/%'",
        **_build_column_layout(_list_score_keys(spec), ["seed"], name_width=620),
    }
    view_name = f"{spec.name}: reruns and confirmations"
    return _build_view_tag(spec.parent_id + _FOLLOW_UP_VIEW_SUFFIX, view_name, creation_time, state)


def build_trials_view(ranking: Ranking, tracking_target: TrackingTarget, creation_time: float) -> tuple[str, str]:
    """Return the experiment tag (key, value) of the table of a sweep's trials, best first, and of its charts."""
    spec = ranking.spec
    score_keys, param_keys = _list_score_keys(spec), list(spec.space.dimensions)
    state = {
        "searchFilter": f"tags.`{TRIALS_VIEW_TAG}` = '{tracking_target.get_run_id(RunKey(spec.parent_id))}'",
        "orderByKey": f"metrics.`{RANK_METRIC if ranking.winner_key else score_keys[0]}`",
        "orderByAsc": bool(ranking.winner_key) or get_metric_sign(spec.metric) < 0,
        **_build_column_layout(score_keys, param_keys, _compute_name_width(score_keys, param_keys)),
        "runsHiddenMode": "FIRST_10_RUNS",
        **_build_chart_layout(ranking),
    }
    return _build_view_tag(spec.parent_id, spec.name, creation_time, state)


def build_ui_links(ranking: Ranking, tracking_target: TrackingTarget) -> dict[str, str]:
    """Return the URL fragments ("#/...") of a sweep's pages in the UI, by label. "Top five" needs two ranked trials."""
    sync_state = tracking_target.read_sync_state(RunKey(ranking.spec.parent_id))
    experiment_id = sync_state.experiment_id if sync_state else None
    view_url_prefix = f"#/experiments/{experiment_id}/runs?{WORKFLOW_TYPE_QUERY}&viewStateShareKey="
    trials_url = view_url_prefix + ranking.spec.parent_id
    links = {"Trials": trials_url, "Charts": f"{trials_url}&compareRunsMode=CHART"}
    if len(ranking.top_trials) > 1:
        run_ids = [tracking_target.get_run_id(trial.key) for trial in ranking.top_trials]
        runs, experiments = (quote(json.dumps(ids, separators=(",", ":"))) for ids in (run_ids, [experiment_id]))
        links["Top five"] = f"#/compare-runs?runs={runs}&experiments={experiments}&{WORKFLOW_TYPE_QUERY}"
    return links | {"Sweeps": view_url_prefix + _SWEEPS_VIEW_ID, "Reruns": trials_url + _FOLLOW_UP_VIEW_SUFFIX}


def _format_view_tag_key(view_id: str) -> str:
    return f"mlflow.sharedViewState.{view_id}"


def _build_view_tag(view_id: str, view_name: str, creation_time: float, state: dict[str, Any]) -> tuple[str, str]:
    """Return the key and value of the experiment tag that saves the UI `state`. `creation_time` is in Unix seconds."""
    state_json = json.dumps(state, separators=(",", ":"))
    view = {"name": view_name, "createdAt": int(creation_time * 1000), "state": state_json}
    return _format_view_tag_key(view_id), json.dumps(view)


def _list_score_keys(spec: SweepSpec) -> list[str]:
    """Return the metric keys of the sweep's objective on the validation set and its primary metric on the test set."""
    return [format_score_key("val", spec.metric), format_score_key("test", get_primary_metric(spec.data_info.target))]


def _estimate_column_width(heading: str) -> int:
    """Return the width in pixels at which a column shows all of `heading`."""
    return round(28 + 6.6 * len(heading))


def _compute_name_width(score_keys: list[str], param_keys: list[str]) -> int:
    """Return the width in pixels that the score and param columns leave for the run name on a laptop's screen.

    If the param columns do not fit, the name takes their space, since it lists the hyperparameters too.
    """
    width_without_params = _TABLE_WIDTH_PIXELS - sum(map(_estimate_column_width, score_keys))
    width = width_without_params - sum(map(_estimate_column_width, param_keys))
    return width if width >= _MIN_NAME_WIDTH_PIXELS else min(width_without_params, _MAX_NAME_WIDTH_PIXELS)


def _build_column_layout(score_keys: list[str], param_keys: list[str], name_width: int) -> dict[str, Any]:
    """Return the view state for the columns: name (`name_width` pixels), status, scores, params and duration."""
    selected_widths = {f"metrics.`{key}`": _estimate_column_width(key) for key in score_keys}
    selected_widths |= {f"params.`{key}`": _estimate_column_width(key) for key in param_keys}
    widths = {"attributes.`Run Name`": name_width, "runDateAndNestInfo": 40, **selected_widths, "duration": 80}
    return {"selectedColumns": list(selected_widths), "columnOrder": list(widths), "columnWidths": widths}


def _is_plottable_dimension(spec: SweepSpec, key: str, dimension: Dimension) -> bool:
    """Return whether every trial has `key`, with values that are either all numbers or a few categories.

    MLflow's parallel coordinates silently omit each run that lacks an axis, or has a string on a numeric axis.
    """
    is_numeric = [
        isinstance(value, int | float) and not isinstance(value, bool) for value in dimension.get_boundary_values()
    ]
    is_in_all_variants = key in SWEEPABLE_GROUPS or all(
        key in flatten_tree(variant.template) for variant in spec.space.variants
    )
    is_categorical = not any(is_numeric) and dimension.cardinality <= _MAX_AXIS_CATEGORIES
    return is_in_all_variants and (all(is_numeric) or is_categorical)


def _format_parallel_coordinates_title(ranking: Ranking, axis_keys: list[str]) -> str:
    """Return a title that states which trials the chart shows, and which dimensions are not among `axis_keys`."""
    spec, trial_count = ranking.spec, len(ranking.trials)
    scored_count = sum(math.isfinite(trial.get_score("val", spec.metric)) for trial in ranking.trials)
    if trial_count >= _PAGE_SIZE:
        trials_text = f"the trials with a score among the table's rows: {_PAGE_SIZE}, until you load more"
    elif scored_count == trial_count:
        trials_text = f"all {trial_count} trials"
    else:
        trials_text = f"the {scored_count} of {trial_count} trials that have a score"
    omitted_keys = [key for key in spec.space.dimensions if key not in axis_keys]
    return f"Parallel coordinates of {trials_text}" + (f"; without {', '.join(omitted_keys)}" if omitted_keys else "")


def _build_chart(chart_id: str, chart_type: str, section_id: str, **options: Any) -> dict[str, Any]:
    chart = {"uuid": chart_id, "type": chart_type, "metricSectionId": section_id}
    return {**chart, "deleted": False, "isGenerated": False, **options}


def _build_chart_section(section_id: str, title: str, column_count: int) -> dict[str, Any]:
    flags = {"display": True, "isReordered": True, "deleted": False, "isGenerated": False}
    return {"uuid": section_id, "name": title, **flags, "columns": column_count, "cardHeight": 360}


def _build_chart_layout(ranking: Ranking) -> dict[str, Any]:
    """Return the view state for a sweep's charts: parallel coordinates, and learning curves of two metrics."""
    spec, dimensions = ranking.spec, ranking.spec.space.dimensions
    axis_keys = [key for key, dimension in dimensions.items() if _is_plottable_dimension(spec, key, dimension)]
    has_log_learning_rate = _LEARNING_RATE_KEY in dimensions and dimensions[_LEARNING_RATE_KEY].log
    score_metric = get_best_epoch_metric(ranking) or f"val/{spec.metric}"
    parallel_coordinates = _build_chart(
        "parallel", "PARALLEL", "search",
        selectedParams=[key for key in axis_keys if not (has_log_learning_rate and key == _LEARNING_RATE_KEY)],
        selectedMetrics=[LOG_LEARNING_RATE_METRIC, score_metric] if has_log_learning_rate else [score_metric],
        showAllRuns=True,
    )  # fmt: skip
    learning_curves = [
        _build_chart(
            metric_name, "LINE", "curves",
            metricKey=f"val/{metric_name}", selectedMetricKeys=[f"train/{metric_name}", f"val/{metric_name}"],
            displayName=f"training and validation {metric_name}",
            xAxisKey="step", scaleType="log" if metric_name == "loss" else "linear",
            xAxisScaleType="linear", lineSmoothness=0, range={},
        )
        for metric_name in ("loss", get_primary_metric(spec.data_info.target))
    ]  # fmt: skip
    return {
        "compareRunCharts": [parallel_coordinates, *learning_curves],
        "compareRunSections": [
            _build_chart_section("search", _format_parallel_coordinates_title(ranking, axis_keys), column_count=1),
            _build_chart_section("curves", "Learning curves of the table's first ten rows", column_count=2),
        ],
        "isAccordionReordered": True,
    }
