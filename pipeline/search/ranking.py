"""The ranking of a sweep's trials, and the statistical significance of their differences, on validation data only."""

import collections
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.evaluation.metrics import get_metric_sign
from pipeline.evaluation.result import SAMPLES_FILENAME
from pipeline.evaluation.significance import is_significant_improvement, is_significantly_better
from pipeline.search.confirmation import Confirmation, Finalist, RepeatVariation
from pipeline.search.sweep_spec import SweepSpec
from pipeline.store.record_types import (
    TERMINAL_STATES,
    EnsembleRecord,
    FinalistRecord,
    RunKey,
    RunRecord,
    SweepRecord,
    TrialRecord,
)
from pipeline.store.store import Store


@dataclass(frozen=True)
class Ranking:
    """A snapshot of a sweep's records, ranked by `sweep.metric`. Replicates are trials that differ only in the seed."""

    store: Store
    spec: SweepSpec
    trials: list[TrialRecord]  # in any state, sorted by number
    finalist_runs: dict[RunKey, FinalistRecord]  # the finished repeats of `confirm`, by key
    winner_key: RunKey | None = None  # None until the sweep has finished

    @staticmethod
    def from_store(store: Store, parent_id: str) -> Ranking:
        """Return the current ranking of the sweep `parent_id`. Raise CorruptFileError if a file of it is corrupt."""
        finalist_runs = {
            run.key: run for run in store.records.load_children(parent_id, FinalistRecord) if run.is_finished
        }
        sweep = store.records.load(RunKey(parent_id), SweepRecord)
        spec, trials = SweepSpec.from_store(store, parent_id), store.records.load_trials(parent_id)
        return Ranking(store, spec, trials, finalist_runs, sweep.winner if sweep else None)

    @property
    def state_counts(self) -> dict[str, int]:
        """The number of trials in each terminal state."""
        counts = collections.Counter(trial.state for trial in self.trials)
        return {state: counts[state] for state in TERMINAL_STATES}

    @property
    def total_epoch_count(self) -> int:
        return sum(trial.epochs for trial in self.trials)

    @functools.cached_property
    def _replicates_by_key(self) -> dict[RunKey, list[TrialRecord]]:
        """The complete trials of each configuration, one per seed, under the key of every one of them."""
        trials_by_configuration: dict[str, dict[int, TrialRecord]] = collections.defaultdict(dict)
        for trial in (trial for trial in self.trials if trial.state == "complete"):
            configuration = repr(trial.params | {"seed": None}) if self.spec.replicate_count > 1 else str(trial.key)
            trials_by_seed = trials_by_configuration[configuration]
            if trial.config.seed not in trials_by_seed or trial.key == self.winner_key:
                trials_by_seed[trial.config.seed] = trial
        groups = [list(trials_by_seed.values()) for trials_by_seed in trials_by_configuration.values()]
        return {trial.key: group for group in groups for trial in group}

    def get_replicates(self, trial: TrialRecord) -> list[TrialRecord]:
        """Return the complete replicates of the complete `trial`, including itself."""
        return self._replicates_by_key[trial.key]

    def compute_mean_score(self, trial: TrialRecord, split: str, metric: str) -> float:
        """Return the mean of `metric` on `split` over the replicates of `trial`."""
        return float(np.mean([replicate.get_score(split, metric) for replicate in self.get_replicates(trial)]))

    def _compute_sort_key(self, runs: Sequence[RunRecord]) -> tuple[float, float]:
        """Return a key that sorts by the mean validation score of `runs`, best first, and then by their mean loss.

        It sorts last if any of `runs` is not complete or has no score.
        """
        metric = self.spec.metric
        if any(run.state != "complete" or math.isnan(run.get_score("val", metric)) for run in runs):
            return math.inf, math.inf
        score, loss = (sum(run.get_score("val", name) for run in runs) / len(runs) for name in (metric, "loss"))
        return round(-get_metric_sign(metric) * score, 12), loss

    @functools.cached_property
    def ranked_trials(self) -> list[TrialRecord]:
        """The complete trials, best first. A finished sweep's winner stays first, however it was selected.

        A configuration with replicates is represented by its first seed, since its best would be a biased estimate.
        One that lacks some replicates ranks below those that have all.
        """
        groups = {group[0].key: group for group in self._replicates_by_key.values()}.values()
        sorted_groups = sorted(groups, key=lambda group: (-len(group), self._compute_sort_key(group)))
        representatives = [
            next((trial for trial in group if trial.key == self.winner_key), group[0]) for group in sorted_groups
        ]
        return sorted(representatives, key=lambda trial: trial.key != self.winner_key)

    @functools.cached_property
    def ensemble(self) -> EnsembleRecord | None:
        """The ensemble, if the sweep has finished with it as the winner."""
        return self.store.records.load(self.winner_key, EnsembleRecord) if self.winner_key else None

    @property
    def ensemble_weights(self) -> dict[int, float]:
        """The weights of the winning ensemble's members, by trial number. Empty if there is no such ensemble."""
        numbers = {trial.key: trial.number for trial in self.trials}
        members = zip(self.ensemble.trial_keys, self.ensemble.config.ensemble, strict=False) if self.ensemble else ()
        return {numbers[key]: member.weight for key, member in members if key in numbers}

    @property
    def best_run(self) -> RunRecord | None:
        """The run that `best` refers to: the winning ensemble, or else the best trial."""
        return self.ensemble or self.best_trial

    def is_better(self, run: RunRecord, other: RunRecord) -> bool:
        """Return whether `run` has a better validation score than `other`, or the same score and a lower loss."""
        return self._compute_sort_key([run]) < self._compute_sort_key([other])

    @property
    def top_trials(self) -> list[TrialRecord]:
        """The five best trials, best first."""
        return self.ranked_trials[:5]

    @property
    def best_trial(self) -> TrialRecord | None:
        """The best single trial, or None if none is complete."""
        return next(iter(self.top_trials), None)

    def find_tied_trials(self) -> list[TrialRecord]:
        """Return the other ranked trials that are not significantly worse than the best one."""
        return [
            trial for trial in self.ranked_trials[1:] if not self.is_significantly_better(self.ranked_trials[0], trial)
        ]

    def is_significantly_better(self, trial: TrialRecord, other: TrialRecord) -> bool:
        """Return whether `trial` beats `other` in a paired test at 95%, over swept seeds or else validation rows."""
        metric = self.spec.metric
        if self.spec.replicate_count == 1:
            differences = self._load_row_scores(trial) - self._load_row_scores(other)
            return is_significant_improvement(differences * get_metric_sign(metric))
        scores, other_scores = self._get_scores_by_seed(trial), self._get_scores_by_seed(other)
        seeds = sorted(scores.keys() & other_scores.keys())
        return len(seeds) > 1 and is_significantly_better(
            [scores[seed] for seed in seeds], [other_scores[seed] for seed in seeds], metric
        )

    def _get_scores_by_seed(self, trial: TrialRecord) -> dict[int, float]:
        return {run.config.seed: run.get_score("val", self.spec.metric) for run in self.get_replicates(trial)}

    def _load_row_scores(self, trial: TrialRecord) -> np.ndarray:
        """Return the stored validation samples of `sweep.metric` for `trial`, which are paired across trials."""
        with np.load(self.store.paths.get_run_directory(trial.key) / SAMPLES_FILENAME) as samples:
            return samples[f"val_{self.spec.metric}"].astype(np.float64)

    @functools.cached_property
    def confirmation(self) -> Confirmation | None:
        """The comparison of finalists over the best trial's repeats, or None if it has fewer than two.

        Repeats with different variations are never mixed.
        """
        if self.spec.has_time_split:
            return self._compare_finalists("seeds") or self._compare_finalists("seeds and periods")
        return self._compare_finalists("seeds and splits")

    def _compare_finalists(self, variation: RepeatVariation) -> Confirmation | None:
        runs_by_repeat = {
            (run.trial_key, run.repeat_index): run
            for run in self.finalist_runs.values()
            if run.repeat_index >= self.spec.first_repeat_index
            and (run.config.data.fold == self.spec.base_config.data.fold) == (variation == "seeds")
        }
        best_trial = self.best_trial
        repeat_indices = [index for trial_key, index in runs_by_repeat if best_trial and trial_key == best_trial.key]
        if not best_trial or len(repeat_indices) < 2:
            return None
        metric, finalists = self.spec.metric, self._rank_finalists(runs_by_repeat, repeat_indices)
        winner = next(finalist for finalist in finalists if finalist.trial.key == best_trial.key)
        # A failure may depend on the machine, so it is no evidence against a finalist.
        tied_finalists = [
            finalist
            for finalist in finalists
            if finalist is not winner
            and (finalist.failure_count or not is_significantly_better(winner.scores, finalist.scores, metric))
        ]
        return Confirmation(metric, finalists, winner, tied_finalists, variation)

    def _rank_finalists(
        self, runs_by_repeat: dict[tuple[RunKey, int], FinalistRecord], repeat_indices: Sequence[int]
    ) -> list[Finalist]:
        """Return the trials that have all `repeat_indices`, best first. The keys are a trial key and a repeat index."""
        trials_with_runs = [
            (trial, [runs_by_repeat[trial.key, index] for index in repeat_indices])
            for trial in self.ranked_trials
            if all((trial.key, index) in runs_by_repeat for index in repeat_indices)
        ]
        trials_with_runs.sort(key=lambda pair: self._compute_sort_key(pair[1]))
        return [Finalist.from_runs(trial, runs, self.spec.metric) for trial, runs in trials_with_runs]
