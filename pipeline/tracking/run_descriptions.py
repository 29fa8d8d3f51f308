"""The Markdown description on a run's page in MLflow, and updating it without overwriting the user's edits."""

from collections.abc import Callable

from pipeline.evaluation.metrics import format_score, get_metric, get_primary_metric
from pipeline.search.ranking import Ranking
from pipeline.store.record_types import RunKey, RunRecord, format_state_counts
from pipeline.system.escaping import escape_markdown, format_markdown_code
from pipeline.system.files import hash_json
from pipeline.tracking.saved_views import WORKFLOW_TYPE_QUERY, build_ui_links
from pipeline.tracking.tracking_target import TrackingTarget

_DESCRIPTION_TAG = "mlflow.note.content"
_FINGERPRINT_TAG = "mlflow.densesweep.note"  # HASH:LENGTH of the generated text; the UI hides tags under "mlflow."
_MAX_TAG_LENGTH = 8000  # MLflow's limit
_MAX_GENERATED_LENGTH = 6000  # leaves room for the user's own text


def build_description_tags(generated_text: str, current_tags: dict[str, str]) -> dict[str, str]:
    """Return the tags that replace the previously generated part of a run's description with `generated_text`.

    Text that the user has added around that part in `current_tags` is preserved. If the user has edited the part
    itself, or the result would exceed MLflow's limit, no tags are returned.
    """
    description = generated_text = generated_text[:_MAX_GENERATED_LENGTH]
    current_text = current_tags.get(_DESCRIPTION_TAG, "")
    previous_hash, _, length_text = current_tags.get(_FINGERPRINT_TAG, ":0").partition(":")
    if current_text or previous_hash:
        length = int(length_text)
        offsets = range(len(current_text) - length + 1)
        start = next(
            (index for index in offsets if _hash_text(current_text[index : index + length]) == previous_hash), None
        )
        if start is None or len(current_text) - length + len(generated_text) > _MAX_TAG_LENGTH:
            return {}
        description = current_text[:start] + generated_text + current_text[start + length :]
    return {_DESCRIPTION_TAG: description, _FINGERPRINT_TAG: f"{_hash_text(generated_text)}:{len(generated_text)}"}


def _hash_text(text: str) -> str:
    return hash_json(text)[:16]


def describe_run(record: RunRecord, tracking_target: TrackingTarget) -> str:
    """Return Markdown with the command that reruns `record`, its findings, and its traceback if it failed."""
    rerun_command = tracking_target.format_command("rerun", tracking_target.get_run_id(record.key))
    paragraphs = ["Retrain this run and compare the results:", format_markdown_code(rerun_command)]
    paragraphs += map(escape_markdown, record.findings)
    if record.error:
        paragraphs += [
            f"**Failed.** {escape_markdown(record.error_summary)}",
            format_markdown_code(record.error[-3000:]),
        ]
    return "\n\n".join(paragraphs)


def describe_sweep(ranking: Ranking, tracking_target: TrackingTarget) -> str:
    """Return Markdown with links to the report and saved views of the sweep of `ranking`, its result and top trials."""
    spec = ranking.spec
    sync_state = tracking_target.read_sync_state(RunKey(spec.parent_id))
    assert sync_state
    runs_url = f"#/experiments/{sync_state.experiment_id}/runs"
    urls = {
        "Report": f"{runs_url}/{sync_state.run_id}/artifacts/report.html?{WORKFLOW_TYPE_QUERY}",
        **build_ui_links(ranking, tracking_target),
    }

    def format_run_link(run: RunRecord) -> str:
        return f"[{escape_markdown(run.name)}]({runs_url}/{tracking_target.get_run_id(run.key)}?{WORKFLOW_TYPE_QUERY})"

    # The links come first: the UI collapses all but the first few lines, and collapsed links cannot be clicked.
    lines = [" · ".join(f"[{label}]({url})" for label, url in urls.items()), ""]
    lines.append(_describe_sweep_result(ranking, format_run_link))
    if ranking.confirmation:
        lines += ["", escape_markdown(ranking.confirmation.verdict)]
    if ranking.top_trials:
        score_prefix = "mean " if spec.replicate_count > 1 else ""
        lines += ["", f"| top five | {score_prefix}validation {escape_markdown(spec.metric)} |", "|---|---|"]
        for trial in ranking.top_trials:
            score_text = format_score(spec.metric, ranking.compute_mean_score(trial, "val", spec.metric))
            lines.append(f"| {format_run_link(trial)} | {score_text} |")
    return "\n".join(lines)


def _describe_sweep_result(ranking: Ranking, format_run_link: Callable[[RunRecord], str]) -> str:
    """Return one paragraph on the sweep's failure, its progress, or its winner and that run's test score."""
    spec, best_trial = ranking.spec, ranking.best_trial
    sweep_record = ranking.store.records.load(RunKey(spec.parent_id))
    counts_text = f"Trials: {format_state_counts(ranking.state_counts) or 'none has finished'}."
    if sweep_record and sweep_record.state == "failed":
        return f"**There is no winner.** {escape_markdown(sweep_record.error_summary)}"
    if not ranking.winner_key or not best_trial:
        # No test score yet: stopping the sweep at a good one would be selection on the test set.
        is_running = ranking.store.locks.is_in_use(spec.parent_id)
        state_text = "Running" if is_running else "Not finished, and nothing is training now"
        leader_text = f" Trial {best_trial.number} leads so far." if best_trial else ""
        total_text = f" of {spec.planned_trial_count}" if spec.planned_trial_count else ""
        finished_count = sum(ranking.state_counts.values())
        return f"**{state_text}:** {finished_count}{total_text} trials have finished.{leader_text} {counts_text}"
    metric_name = get_primary_metric(spec.data_info.target)
    metric_label = escape_markdown(get_metric(metric_name).label)
    trial_score = format_score(metric_name, best_trial.get_score("test", metric_name))
    if ensemble := ranking.ensemble:
        ensemble_score = format_score(metric_name, ensemble.get_score("test", metric_name))
        return (
            f"**The {format_run_link(ensemble)} wins**, with a test {metric_label} of **{ensemble_score}**. "
            f"The best single trial is {best_trial.number}, with {trial_score}. {counts_text}"
        )
    seed_text = ", as the first seed of the configuration with the best mean" if spec.replicate_count > 1 else ""
    return (
        f"**Trial {best_trial.number} wins**{seed_text}, with a test {metric_label} of **{trial_score}**. {counts_text}"
    )
