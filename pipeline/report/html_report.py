"""Render a sweep's report as one self-contained HTML file."""

import base64
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

from pipeline.evaluation.curves import SPLIT_NAMES
from pipeline.evaluation.diagnosis import get_budget_findings
from pipeline.evaluation.metric_keys import format_score_key
from pipeline.evaluation.metrics import format_score, get_metric, get_metric_sign, get_primary_metric
from pipeline.evaluation.result import Evaluation
from pipeline.report import chart_data
from pipeline.report.advice import generate_advice
from pipeline.search import result_tables
from pipeline.search.ranking import Ranking
from pipeline.stages.plot import plot_run
from pipeline.store.paths import build_baseline_key
from pipeline.store.record_types import BaselineRecord, RunKey, RunRecord, TrialRecord, format_state_counts
from pipeline.store.store import Store
from pipeline.system.files import write_text_atomically

REPORT_FILENAME = "report.html"
# Together, these limits keep the file under 2 MB.
_MAX_TRIAL_COUNT = 1500  # in the trial table, and in each chart
_MAX_POINT_COUNT = 9000  # in all charts together
_MAX_REPLICATE_ROW_COUNT = 300
_MAX_PLOT_BYTES = 600_000  # of all PNG files together

CommandFormatter = Callable[..., str]


def write_report(ranking: Ranking, format_command: CommandFormatter, get_run_id: Callable[[RunKey], str]) -> Path:
    """Write the report of the sweep in `ranking` to the sweep's directory, and return its path.

    `format_command` turns a subcommand and its arguments into a shell command for this store. `get_run_id` returns
    the id by which such a command names a run.
    """
    template = jinja2.Environment(
        loader=jinja2.PackageLoader("pipeline", "report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    ).get_template("report.html.jinja")
    spec = ranking.spec
    sweep = ranking.store.records.load(RunKey(spec.parent_id))
    context = {
        "spec": spec,
        "ranking": ranking,
        "is_running": not (sweep and sweep.is_finished),
        "error": sweep.error_summary if sweep else "",
        "table_trials": _sort_trials(ranking)[:_MAX_TRIAL_COUNT],
        "primary_metric": get_primary_metric(spec.data_info.target),
        "state_summary": format_state_counts(ranking.state_counts),
        "best_trial": ranking.best_trial,
        "tied_numbers": [],
        "split_names": SPLIT_NAMES,
        "get_metric": get_metric,
        "format_score": _format_optional_score,
        "format_score_key": format_score_key,
        "format_hyperparameter": chart_data.format_hyperparameter,
    }
    if ranking.best_trial:
        context |= _build_winner_context(ranking, ranking.best_trial, format_command, get_run_id)
    path = ranking.store.paths.get_run_directory(RunKey(spec.parent_id)) / REPORT_FILENAME
    write_text_atomically(path, template.render(context))
    return path


def _format_optional_score(metric: str, score: float | None) -> str:
    return "" if score is None or math.isnan(score) else format_score(metric, score)


def _sort_trials(ranking: Ranking) -> list[TrialRecord]:
    """Return the best trial, then the complete and the pruned trials by validation score, then all others."""
    metric, state_ranks = ranking.spec.metric, {"complete": 0, "pruned": 1}

    def get_sort_key(trial: TrialRecord) -> tuple[int, float]:
        if trial.state not in state_ranks:
            return len(state_ranks), 0
        return state_ranks[trial.state], -get_metric_sign(metric) * trial.get_score("val", metric)

    return sorted(sorted(ranking.trials, key=get_sort_key), key=lambda trial: trial is not ranking.best_trial)


def _build_winner_context(
    ranking: Ranking, best_trial: TrialRecord, format_command: CommandFormatter, get_run_id: Callable[[RunKey], str]
) -> dict[str, Any]:
    """Return the template variables that exist only once a trial is complete."""
    spec, trials = ranking.spec, ranking.trials
    dimensions, tied_trials = spec.space.dimensions, ranking.find_tied_trials()
    winner = ranking.best_run or best_trial
    winner_directory = ranking.store.paths.get_run_directory(winner.key)
    frontier = chart_data.find_pareto_frontier(ranking.ranked_trials)
    frontier_scores = {trial.key: ranking.compute_mean_score(trial, "val", spec.metric) for trial in frontier}
    stride = math.ceil(len(trials) / min(_MAX_TRIAL_COUNT, _MAX_POINT_COUNT // (len(dimensions) + 2)))
    charted_trials = [
        trial
        for index, trial in enumerate(trials)
        if index % stride == 0 or trial in ranking.top_trials or trial.key in frontier_scores
    ]
    replicate_rows = []
    if spec.replicate_count > 1:
        replicate_rows = result_tables.build_replicate_table(ranking)[:_MAX_REPLICATE_ROW_COUNT].to_dict("records")
    suggestions = [] if spec.original_trials else generate_advice(dimensions, trials, best_trial, tied_trials)
    return {
        "winner": winner,
        "plots": _encode_plots(winner, winner_directory),
        "evaluation": Evaluation.from_directory(winner_directory),
        "boosting_baseline": _load_baseline(ranking, is_boosting=True),
        "linear_baseline": _load_baseline(ranking, is_boosting=False),
        "sweep_findings": collect_sweep_findings(ranking),
        "tied_numbers": [trial.number for trial in tied_trials],
        "importances": chart_data.compute_hyperparameter_importances(dimensions, trials, spec.metric),
        "charts": chart_data.build_charts(dimensions, charted_trials, frontier_scores, spec.metric),
        "frontier": frontier,
        "replicate_rows": replicate_rows,
        "pruning_savings": chart_data.estimate_pruning_savings(trials),
        "advice": [
            (advice.text, format_command("sweep", *spec.build_arguments(advice.overrides))) for advice in suggestions
        ],
        "confirm_command": format_command("confirm", spec.name),
        "rerun_command": format_command("rerun", get_run_id(winner.key)),
    }


def _encode_plots(record: RunRecord, run_directory: Path) -> dict[str, str]:
    """Return the run's PNG plots in base64, by name, omitting any that would exceed the total size limit."""
    plots, remaining_bytes = {}, _MAX_PLOT_BYTES
    for path in plot_run(record, run_directory, all_plots=True):
        if len(content := path.read_bytes()) <= remaining_bytes:
            remaining_bytes -= len(content)
            plots[path.stem] = base64.b64encode(content).decode()
    return plots


def _load_baseline(ranking: Ranking, is_boosting: bool) -> BaselineRecord | None:
    """Return the sweep's gradient boosting or linear baseline, or None unless it is complete."""
    key = build_baseline_key(ranking.spec.parent_id, is_boosting=is_boosting)
    record = ranking.store.records.load(key, BaselineRecord)
    return record if record and record.state == "complete" else None


def describe_baseline_failures(store: Store, parent_id: str) -> list[str]:
    """Return a message for each baseline of the sweep `parent_id` that failed or diverged."""
    return [
        f"The winner is not compared with {'gradient boosting' if record.is_boosting else 'the linear baseline'}, "
        f"which {record.state}. {record.error_summary}".strip()
        for record in store.records.load_children(parent_id, BaselineRecord)
        if record.state in ("failed", "diverged")
    ]


def collect_sweep_findings(ranking: Ranking) -> list[str]:
    """Return findings on baselines that beat the winner or failed, and on a best trial shortened by the timeout."""
    baselines = {
        "Gradient boosting on the same folds": _load_baseline(ranking, is_boosting=True),
        "The linear baseline": _load_baseline(ranking, is_boosting=False),
    }
    findings = [_compare_with_baseline(ranking, name, baseline) for name, baseline in baselines.items() if baseline]
    findings += describe_baseline_failures(ranking.store, ranking.spec.parent_id)
    if ranking.ensemble and (trial := ranking.best_trial):  # a winning trial has this among its own findings
        findings += get_budget_findings(trial.config, trial.curves, "The best trial")
    return [finding for finding in findings if finding]


def _compare_with_baseline(ranking: Ranking, baseline_name: str, baseline: BaselineRecord) -> str | None:
    """Return a finding if `baseline` has a better test score than the winner at the displayed precision."""
    spec, winner = ranking.spec, ranking.best_run
    if not winner:
        return None
    metric = get_primary_metric(spec.data_info.target) if spec.metric == "loss" else spec.metric
    winner_score, baseline_score = winner.get_score("test", metric), baseline.get_score("test", metric)
    winner_text, baseline_text = format_score(metric, winner_score), format_score(metric, baseline_score)
    if not get_metric_sign(metric) * (baseline_score - winner_score) > 0 or baseline_text == winner_text:
        return None
    low, high = Evaluation.from_directory(ranking.store.paths.get_run_directory(winner.key)).confidence_intervals[
        metric
    ]
    caveat = ", though within the winner's 95% confidence interval" if low <= baseline_score <= high else ""
    return (
        f"{baseline_name} is better here{caveat}: its test {get_metric(metric).label} is {baseline_text}, "
        f"against the winner's {winner_text}."
    )
