"""Progress reporting on stderr: live progress bars on a terminal, and plain log lines in a notebook or a pipe."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from pipeline.evaluation.curves import get_held_out_split
from pipeline.evaluation.metric_keys import format_score_key
from pipeline.evaluation.metrics import format_score, get_metric_sign
from pipeline.store.record_types import RunKey, RunRecord
from pipeline.store.store import Store
from pipeline.system.escaping import replace_control_characters

_MAX_RUN_BARS = 12
_NOTEBOOK_LINE_COUNT = 10  # approximate, for each sweep or run


class ProgressDisplay:
    """Writes a command's messages and progress to stderr, unless `quiet`."""

    def __init__(self, quiet: bool = False) -> None:
        self.console = Console(
            stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False
        )
        self.is_notebook = "ipykernel" in sys.modules

    def log_message(self, text: str) -> None:
        """Print `text` with its control characters replaced, since it may quote the user's data."""
        self.console.print(replace_control_characters(text))

    @contextmanager
    def track_progress(
        self, store: Store, list_keys: Callable[[], list[RunKey]], total: int | None, metric: str, label: str
    ) -> Iterator[Callable[[], None]]:
        """Yield a function that reloads the records of `list_keys()` and shows their progress and `metric`.

        `total` is the expected number of runs, or None if only a time budget limits it. `label` names the overall bar.
        Runs that had finished before this call are counted, but not logged.
        """
        view = _ProgressView(self, store, list_keys, total, metric, label)
        view.refresh_records(log_finished=False)
        with view.bars:
            yield view.refresh_records
            view.refresh_records()


class _ProgressView:
    """The state of one `track_progress` call.

    Without a terminal it logs a line for each finished run or, if there is only one run, for each epoch.
    """

    def __init__(
        self,
        display: ProgressDisplay,
        store: Store,
        list_keys: Callable[[], list[RunKey]],
        total: int | None,
        metric: str,
        label: str,
    ) -> None:
        self.display, self.store, self.list_keys, self.total, self.metric = display, store, list_keys, total, metric
        self.is_live = sys.stderr.isatty() and not display.is_notebook
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=display.console,
            transient=True,
            refresh_per_second=4,
            disable=not self.is_live,
        )
        self.overall_task = self.bars.add_task(label, total=total, status="")
        self.tasks_by_key: dict[RunKey, TaskID] = {}
        self.epochs_by_key: dict[RunKey, int] = {}
        self.finished_keys: set[RunKey] = set()
        self.best_score: float | None = None
        self.next_logged_count = 0

    def refresh_records(self, log_finished: bool = True) -> None:
        """Reload the records that were unfinished, and show what has changed."""
        for key in self.list_keys():
            if key in self.finished_keys or not (record := self.store.records.load(key, RunRecord)):
                continue
            if record.is_finished:
                self._show_finished_run(record, log_finished)
            elif record.curves and self.epochs_by_key.get(record.key) != record.epochs:
                self._show_epoch(record)
        self.bars.update(self.overall_task, completed=len(self.finished_keys), status=self._format_best_score())

    def _show_finished_run(self, record: RunRecord, log_finished: bool) -> None:
        self.finished_keys.add(record.key)
        if record.key in self.tasks_by_key:
            self.bars.remove_task(self.tasks_by_key.pop(record.key))
        if record.state == "complete" and format_score_key("val", self.metric) in record.metrics:
            score, sign = record.get_score("val", self.metric), get_metric_sign(self.metric)
            if self.best_score is None or sign * score > sign * self.best_score:
                self.best_score = score
        if log_finished and self.total != 1 and (not self.is_live or record.state == "failed"):
            finished_count = len(self.finished_keys)
            counter = f"{finished_count}/{self.total}" if self.total else finished_count
            line = f"[{counter}] {record.display_name}: {_format_outcome(record, self.metric)}"
            if self.display.is_notebook and self.best_score is not None:  # the best run's line may have been skipped
                line += f" ({self._format_best_score()})"
            self._log_progress(line, finished_count, self.total)

    def _show_epoch(self, record: RunRecord) -> None:
        self.epochs_by_key[record.key] = record.epochs
        last_epoch, status = record.planned_last_epoch, _format_latest_score(record, self.metric)
        if record.key not in self.tasks_by_key and len(self.tasks_by_key) < _MAX_RUN_BARS:
            description = f"  {replace_control_characters(record.name)}"
            self.tasks_by_key[record.key] = self.bars.add_task(description, status="")
        if record.key in self.tasks_by_key:
            self.bars.update(self.tasks_by_key[record.key], completed=record.epochs, total=last_epoch, status=status)
        if not self.is_live and self.total == 1:
            self._log_progress(f"epoch {record.epochs}/{last_epoch}: {status}", record.epochs, last_epoch)

    def _log_progress(self, line: str, count: int, total: int | None) -> None:
        """Log `line`, which reports `count` of `total` runs or epochs.

        A notebook saves all output, so there only every tenth of `total` is logged, and the last line.
        If `total` is None, the interval grows in proportion to `count`.
        """
        if not self.display.is_notebook or count >= self.next_logged_count or count == total:
            self.next_logged_count = count + math.ceil(total / _NOTEBOOK_LINE_COUNT if total else count / 2)
            self.display.log_message(line)

    def _format_best_score(self) -> str:
        return "" if self.best_score is None else f"best {format_score(self.metric, self.best_score)}"


def _format_latest_score(record: RunRecord, metric: str) -> str:
    """Return the held-out score of `record`, such as "val loss 0.12". The loss is used if `metric` has no curve."""
    split = get_held_out_split(record.curves)
    metric = metric if f"{split}/{metric}" in record.curves else "loss"
    # A finished run is scored on the weights of its selected epoch, which need not be its last.
    score = record.metrics.get(format_score_key(split, metric), record.curves[f"{split}/{metric}"][-1])
    return f"{split} {metric} {format_score(metric, score)}"


def _format_outcome(record: RunRecord, metric: str) -> str:
    """Return the state of the finished run `record`, with its error or its last epoch and score."""
    if record.state == "failed":
        return f"failed, {record.error_summary}"
    outcome = f"{record.state} at epoch {record.epochs}"
    return outcome if record.state == "diverged" else f"{outcome}, {_format_latest_score(record, metric)}"
