"""The results that the public API returns. Estimators pickle them, so this module's path and the fields are stable."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.config.schema import ConfigValue
from pipeline.config.search_space import SWEEPABLE_GROUPS
from pipeline.evaluation.metric_keys import format_score_key
from pipeline.orchestration.notebook_html import render_html_summary
from pipeline.store.record_types import format_state_counts

if TYPE_CHECKING:
    import pandas as pd

    from pipeline.search.confirmation import Confirmation


@dataclass(frozen=True)
class RunResult:
    """The finished run that `train` and `refit` return. See their examples."""

    run_id: str
    state: str
    epochs: int
    weights_sha256: str | None
    metrics: dict[str, float]  # the final metrics, under keys such as final/test_loss
    findings: list[str]  # diagnostics, such as overfitting, as sentences
    folder: Path  # the directory of its artifacts
    rerun_command: str

    def _repr_html_(self) -> str:
        heading = f"Run {self.run_id}: {self.state} after {self.epochs} epochs"
        return render_html_summary(heading, self.metrics, self.findings, self.folder)


@dataclass(frozen=True)
class RerunResult(RunResult):
    """The new run that `rerun` returns, compared with the original. See its example."""

    identical: bool
    overridden: bool  # whether an override changed the config, so that differences are expected
    differences: list[str]  # in the results
    changes: list[str]  # in the config, the libraries, the hardware and the code
    sweep: SweepResult | None  # if a whole sweep was rerun; the other fields then describe its winner


@dataclass(frozen=True)
class SweepWinner:
    """A sweep's selected model. If that is an ensemble, `number` and `params` are still the best single trial's."""

    run_id: str
    number: int
    params: dict[str, ConfigValue]  # the searched hyperparameters
    metrics: dict[str, float]
    model_uri: str
    findings: list[str]
    folder: Path  # the directory of its artifacts


@dataclass(frozen=True)
class SweepResult:
    """The finished sweep that `sweep`, `load_sweep` and `confirm` return. See their examples."""

    sweep: str
    run_id: str
    metric: str
    epochs: int  # of all trials together
    report: Path
    config: Path  # the sweep.yaml from which `rerun` reproduces the whole sweep
    counts: dict[str, int]  # of trials, by state
    best: SweepWinner
    top: list[int]  # trial numbers, the best first
    ensemble: dict[int, float]  # the members' weights by trial number; empty if the winner is a single trial
    trials: pd.DataFrame = field(repr=False)  # a row per trial, indexed by its number
    over_seeds: pd.DataFrame | None = field(repr=False)  # if seeds are swept: a row per configuration, the best first
    confirmation: Confirmation | None = field(repr=False)
    commands: dict[str, str] = field(repr=False)  # suggested command lines, by purpose

    @property
    def hyperparameter_names(self) -> list[str]:
        """The columns of `trials` that hold searched hyperparameters, without the seed."""
        return [key for key in self.trials if "." in key.partition("/")[0] or key in SWEEPABLE_GROUPS]

    def _repr_html_(self) -> str:
        winner = f"trial {self.best.number}"
        if self.ensemble:
            members = (f"{number} ({weight:.0%})" for number, weight in self.ensemble.items())
            winner = f"an ensemble of trials {', '.join(members)}"
        names = self.hyperparameter_names
        top_trials = self.trials.loc[self.top, [format_score_key("val", self.metric), *names]].infer_objects()
        top_trials = top_trials.set_axis([f"val {self.metric}", *(name.rpartition(".")[2] for name in names)], axis=1)
        heading = f"{self.sweep}: {format_state_counts(self.counts)}. The winner is {winner}."
        return render_html_summary(
            heading, self.best.metrics, self.best.findings, self.best.folder, top_trials.rename_axis("trial")
        )
