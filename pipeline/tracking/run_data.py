"""Converting a record to the params, metrics and tags of an MLflow run."""

import collections
import math
import re
import unicodedata

from mlflow.entities import Metric, Param, RunTag

from pipeline.config.search_space import SWEEPABLE_GROUPS
from pipeline.config.tree import flatten_tree
from pipeline.evaluation.metric_keys import SELECTED_EPOCH_KEY
from pipeline.search.ranking import Ranking
from pipeline.store.record_types import (
    EnsembleRecord,
    FinalistRecord,
    Record,
    RunKey,
    RunRecord,
    SingleRunRecord,
    SweepRecord,
    TrialRecord,
)
from pipeline.system.files import hash_json
from pipeline.tracking import run_descriptions, saved_views
from pipeline.tracking.tracking_target import TrackingTarget

RECORD_KEY_TAG = "densesweep.record"
RUN_NAME_TAG = "mlflow.runName"
MAX_RUN_NAME_LENGTH = 240  # MLflow allows 250 characters, and the winner's name gets a prefix
_MAX_PARAM_NAME_LENGTH = 250
_MUTABLE_KEY_PREFIXES = ("runtime.", "train.halt_epoch", "train.shortened")  # may change until the run finishes


def build_identity_tags(record: Record, tracking_target: TrackingTarget) -> dict[str, str]:
    """Return the tags that the run of `record` is created with: its key, its kind and the runs that it belongs to."""
    get_run_id = tracking_target.get_run_id
    tags = {
        RECORD_KEY_TAG: f"{tracking_target.store.id}/{record.key}",
        "densesweep.kind": record.kind,
        "mlflow.source.name": "densesweep",
    }
    match record:
        case TrialRecord():
            sweep_run_id = get_run_id(RunKey(record.parent_id))
            tags |= {
                "trial.number": str(record.number),
                "mlflow.parentRunId": sweep_run_id,
                saved_views.TRIALS_VIEW_TAG: sweep_run_id,
            }
        case FinalistRecord():
            tags |= {"finalist_of": get_run_id(record.trial_key), saved_views.FOLLOW_UP_VIEW_TAG: record.parent_id}
        case EnsembleRecord():
            tags["ensemble_of"] = get_run_id(RunKey(record.parent_id))
        case SingleRunRecord(rerun_of=RunKey() as original_key) | SweepRecord(rerun_of=RunKey() as original_key):
            tags |= {"rerun_of": get_run_id(original_key), saved_views.FOLLOW_UP_VIEW_TAG: original_key.parent_id}
    return tags


def build_params(record: Record, ranking: Ranking | None) -> list[Param]:
    """Return the config of `record` as params or, for a sweep, the identity in its `ranking` (None for other records).

    MLflow's params are immutable, so keys that may still change are omitted until the run has finished.
    """
    if ranking:
        values = ranking.spec.identity
    else:
        values = flatten_tree(record.config.model_dump())
        if isinstance(record, TrialRecord):
            values |= {key: value for key, value in record.params.items() if key in SWEEPABLE_GROUPS}
        # An ensemble has its first member's config, so the keys in which the members differ are omitted.
        member_keys = {key for member in record.config.ensemble for key in member.settings}
        values = {key: value for key, value in values.items() if member_keys.isdisjoint([key, key.split(".")[0]])}
        if not record.is_finished:
            values = {key: value for key, value in values.items() if not key.startswith(_MUTABLE_KEY_PREFIXES)}
    param_names = _build_param_names(list(values))
    return [Param(param_names[key], _format_param_value(value)) for key, value in values.items() if value != {}]


def _build_param_names(keys: list[str]) -> dict[str, str]:
    """Return a valid MLflow param name for each config key. Names that would collide end in a hash of their key."""
    names = {key: re.sub(r"[^\w.\- ]", "_", key)[:_MAX_PARAM_NAME_LENGTH] for key in keys}
    name_counts = collections.Counter(map(_get_collation_key, names.values()))
    for key, name in names.items():
        if name_counts[_get_collation_key(name)] > 1:
            names[key] = f"{name[: _MAX_PARAM_NAME_LENGTH - 9]} {hash_json(key)[:8]}"
    return names


def _get_collation_key(name: str) -> str:
    """Return `name` as MySQL's default collation compares it: without case, accents or trailing spaces."""
    return re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name)).casefold().rstrip()


def _format_param_value(value: object) -> str:
    """Return `value` in the syntax of a command-line override, such as null, true or [1,2]."""
    if isinstance(value, list):
        return f"[{','.join(map(_format_param_value, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def build_metrics(record: Record, logged_point_counts: dict[str, int]) -> list[Metric]:
    """Return the points of the learning curves of `record` and, once it has finished, its final metrics.

    `logged_point_counts` is the number of points that MLflow already has, by metric name. Those are omitted.
    """
    end_time_ms = int((record.end_time or 0) * 1000)
    if isinstance(record, SweepRecord):
        # An extended sweep may get a new winner, whose scores have a later step. MLflow ignores an exact duplicate.
        sweep_metrics = record.metrics if record.is_finished else {}
        step = record.final_trial_count or 0
        return [Metric(name, value, end_time_ms, step) for name, value in sweep_metrics.items()]
    assert isinstance(record, RunRecord)
    curve_points = [
        Metric(name, value if math.isfinite(value) else math.nan, int(record.epoch_end_times[epoch] * 1000), epoch)
        for name, curve in record.curves.items()
        for epoch, value in enumerate(curve)
        if epoch >= logged_point_counts.get(name, 0)
    ]
    if not record.is_finished:
        return curve_points
    # A pruned trial's scores are not final, and would sort it among the complete trials.
    final_metrics = {
        name: value for name, value in record.metrics.items() if record.state != "pruned" or name == SELECTED_EPOCH_KEY
    }
    final_metrics |= {f"seconds/{stage}": seconds for stage, seconds in record.stage_seconds.items()}
    final_metrics["model/parameters"] = record.parameter_count
    final_metrics[saved_views.LOG_LEARNING_RATE_METRIC] = math.log10(record.config.optimizer.learning_rate)
    return curve_points + [
        Metric(name, value, end_time_ms, 0) for name, value in final_metrics.items() if name not in logged_point_counts
    ]


def build_tags(
    record: Record, tracking_target: TrackingTarget, ranking: Ranking | None, current_tags: dict[str, str]
) -> list[RunTag]:
    """Return the tags of `record` that change over time, including its description. `ranking` is set for a sweep only.

    `current_tags` are the run's tags in MLflow. A name or description that the user has edited there is preserved.
    """
    tags: dict[str, str | None] = {}
    if ranking:
        description = run_descriptions.describe_sweep(ranking, tracking_target)
        if ranking.winner_key and ranking.best_trial:
            tags["sweep.winner"] = tracking_target.get_run_id(ranking.winner_key)
            tags[saved_views.WINNER_TITLE_TAG] = (ranking.ensemble or ranking.best_trial).display_name
    else:
        assert isinstance(record, RunRecord)
        description = run_descriptions.describe_run(record, tracking_target)
        tags["weights_sha256"] = record.weights_sha256
        tags["trial.state"] = record.state if record.kind == "trial" else None
        # The table has no room for a state column, and a pruned trial has the same status icon as a complete one.
        run_name = record.display_name.replace(" ", " pruned: ", 1) if record.state == "pruned" else record.display_name
        is_renamed_by_user = current_tags.get(RUN_NAME_TAG) != record.name[:MAX_RUN_NAME_LENGTH]
        if run_name != record.name and not is_renamed_by_user:
            tags[RUN_NAME_TAG] = run_name[:MAX_RUN_NAME_LENGTH]
    tags |= run_descriptions.build_description_tags(description, current_tags)
    return [RunTag(key, value) for key, value in tags.items() if value]
