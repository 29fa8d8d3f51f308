"""The result of `confirm`: the finalists' scores over their repeats, and whether the winner's lead is significant."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pipeline.evaluation.significance import compute_error_margin
from pipeline.store.record_types import RunRecord, TrialRecord

# What differs between repeats. Only format 2 and earlier stored repeats on earlier periods of a time split.
type RepeatVariation = Literal["seeds and splits", "seeds", "seeds and periods"]
_VARIATION_TEXT: dict[RepeatVariation, str] = {
    "seeds and splits": "fresh seeds and validation splits",
    "seeds": "fresh seeds, all on the sweep's own training and validation rows (data.time fixes the split)",
    "seeds and periods": "fresh seeds and earlier validation periods, each with fewer training rows than the sweep had",
}


@dataclass(frozen=True)
class Finalist:
    """The validation scores of a trial's hyperparameters, retrained once for each repeat."""

    trial: TrialRecord
    scores: list[float]  # by repeat; NaN if that run diverged or failed
    mean: float
    margin: float  # the half-width of the mean's 95% confidence interval
    failure_count: int = 0  # of its repeats

    @staticmethod
    def from_runs(trial: TrialRecord, runs: Sequence[RunRecord], metric: str) -> Finalist:
        """Return the statistics of the validation `metric` over `runs`, which are the repeats of `trial`."""
        scores = [run.get_score("val", metric) for run in runs]
        failure_count = sum(run.state == "failed" for run in runs)
        return Finalist(trial, scores, float(np.mean(scores)), compute_error_margin(scores), failure_count)


@dataclass(frozen=True)
class Confirmation:
    """The comparison of a sweep's winner with the other finalists, by paired t-tests over their repeats."""

    metric: str
    finalists: list[Finalist]  # best first
    winner: Finalist
    rivals: list[Finalist]  # the finalists that are not significantly worse than the winner
    varied: RepeatVariation = "seeds and splits"  # the default is for estimators that densesweep 0.2 pickled

    @property
    def lead_is_real(self) -> bool:
        """Whether there are other finalists, and the winner is significantly better than all of them."""
        return len(self.finalists) > 1 and not self.rivals

    @property
    def verdict(self) -> str:
        """The result in a sentence, followed by one for each finalist with failed repeats."""
        failures = "".join(
            f" Trial {finalist.trial.number} failed in {finalist.failure_count} repeat(s), which `confirm` retries."
            for finalist in self.finalists
            if finalist.failure_count
        )
        return f"On {len(self.winner.scores)} {_VARIATION_TEXT[self.varied]}, {self._describe_lead()}{failures}"

    def _describe_lead(self) -> str:
        winner_number, best_number = self.winner.trial.number, self.finalists[0].trial.number
        if len(self.finalists) == 1:
            return f"trial {winner_number} has no other finalist to be compared with."
        if self.lead_is_real:
            return f"trial {winner_number} is significantly better than every other finalist."
        tied_numbers = ", ".join(str(finalist.trial.number) for finalist in self.rivals)
        best_mean_note = f" Trial {best_number} has the best mean." if best_number != winner_number else ""
        return f"trial {winner_number} is not significantly better than trial {tied_numbers}.{best_mean_note}"
