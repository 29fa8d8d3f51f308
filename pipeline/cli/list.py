"""`densesweep list`: list the sweeps and runs in a store, or one sweep's trials."""

import collections
import time
from argparse import Namespace
from typing import Any

from pipeline.cli.output import format_table, print_json, print_lines, shorten_run_id
from pipeline.config.compose import ConfigRequest
from pipeline.errors import CorruptFileError
from pipeline.evaluation.metric_keys import select_split_scores
from pipeline.evaluation.metrics import METRICS, format_score, get_metric
from pipeline.orchestration.run_lookup import find_sweep
from pipeline.orchestration.session import Session, open_session
from pipeline.store.record_types import Record, RunKey, TrialRecord

_HEADINGS = ["run", "started", "data", "state", "trials", "metric", "validation", "test", "name"]


def run_command(args: Namespace) -> None:
    with open_session(ConfigRequest.from_overrides(args.overrides).compose_store_config()) as session:
        session.tracker.flush()
        if args.run:
            records: list[Record] = [*session.store.records.load_trials(find_sweep(session, args.run).parent_id)]
        else:
            records = _load_parent_records(session)
        summaries = [_summarize_record(session, record) for record in records]
    if args.json:
        print_json(
            sweeps=[summary for summary in summaries if "trials" in summary],
            runs=[summary for summary in summaries if "trials" not in summary],
        )
    else:
        print_lines(format_table([_HEADINGS, *map(_format_row, summaries)]))


def _load_parent_records(session: Session) -> list[Record]:
    """Return the records of all sweeps and single runs, oldest first. Corrupt records are logged and skipped."""
    records: list[Record] = []
    for parent_id in session.store.records.list_parent_ids():
        try:
            records += filter(None, [session.store.records.load(RunKey(parent_id))])
        except CorruptFileError as error:
            session.display.log_message(str(error))
    return sorted(records, key=lambda record: record.started)


def _summarize_record(session: Session, record: Record) -> dict[str, Any]:
    """Return the JSON fields of `record`. Only a sweep has "trials", which counts its trials by state."""
    summary = {
        "run_id": session.tracking_target.get_run_id(record.key),
        "name": record.display_name,
        **record.model_dump(include={"experiment", "state", "started", "metrics"}),
    }
    if record.kind == "sweep":
        records = session.store.records
        trials = [records.load_if_intact(key) for key in records.list_keys(record.parent_id, TrialRecord)]
        summary["trials"] = dict(collections.Counter(trial.state if trial else "unreadable" for trial in trials))
    if not record.is_finished:
        summary["state"] = "unfinished"
    return summary


def _format_row(summary: dict[str, Any]) -> list[object]:
    """Return the table cells for `summary`, with the scores of its opt-in objective or else its primary metric."""
    split_scores = [select_split_scores(summary["metrics"], split) for split in ("val", "test")]
    scored_metrics = {name for scores in split_scores for name in scores} - {"loss"}
    opt_in_metrics = sorted(name for name in scored_metrics if get_metric(name).is_opt_in)
    metric = next(iter(opt_in_metrics or [name for name in METRICS if name in scored_metrics]), "")
    return [
        shorten_run_id(summary["run_id"]),
        time.strftime("%Y-%m-%d %H:%M", time.localtime(summary["started"])),
        summary["experiment"],
        summary["state"],
        sum(summary.get("trials", {}).values()) or "",
        metric,
        *(format_score(metric, scores[metric]) if metric in scores else "" for scores in split_scores),
        summary["name"],
    ]
