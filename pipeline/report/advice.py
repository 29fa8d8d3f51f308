"""Suggest a search space for the next sweep, from the validation results of this one's trials.

benchmarks/advice.py measures that each kind of advice improves the test loss on several data sets. Widening the
range of the width, the depth or the dropout did not, so it is never suggested.
"""

import math
from dataclasses import dataclass

from pipeline.config.search_space import Dimension
from pipeline.evaluation.diagnosis import diagnose_fit
from pipeline.store.record_types import TrialRecord

_LEARNING_RATE_KEY, _STOP_EPOCH_KEY = "optimizer.learning_rate", "train.stop_epoch"
_MAX_LEARNING_RATE = 10
_UPPER_BOUND_POSITION = 0.95  # a value beyond this fraction of its range counts as at the upper bound
_MIN_EPOCH_FRACTION = 0.75  # of the space's maximum; a winner with fewer epochs was not limited by the space
_MIN_LOWER_TRIAL_COUNT = 3  # finished trials below the upper bound, needed as evidence that the bound is better


@dataclass(frozen=True)
class Advice:
    """One suggested change to the search space."""

    kind: str  # groups the results of benchmarks/advice.py
    text: str
    overrides: dict[str, str]  # for the next sweep's command line, by config key


def generate_advice(
    dimensions: dict[str, Dimension], trials: list[TrialRecord], winner: TrialRecord, tied_trials: list[TrialRecord]
) -> list[Advice]:
    """Return the changes to the search space `dimensions` that the results of `trials` support.

    `tied_trials` are those whose score is not significantly different from that of `winner`.
    """
    if winner.is_shortened:  # the time budget limited it, not the search space
        return []
    suggestions = [
        _suggest_lower_learning_rates(dimensions, trials),
        _suggest_higher_learning_rates(dimensions, trials, [winner, *tied_trials]),
        _suggest_more_epochs(dimensions, trials, winner, tied_trials),
    ]
    return [advice for advice in suggestions if advice]


def _suggest_lower_learning_rates(dimensions: dict[str, Dimension], trials: list[TrialRecord]) -> Advice | None:
    """Return advice if at least two of `trials`, and at least a tenth, diverged."""
    diverged_rates = [trial.config.optimizer.learning_rate for trial in trials if trial.state == "diverged"]
    if len(diverged_rates) < max(2, len(trials) / 10):
        return None
    high = min(diverged_rates) / 2
    current_bounds = _get_bounds(dimensions[_LEARNING_RATE_KEY]) if _LEARNING_RATE_KEY in dimensions else ()
    low = min([high / 100, *current_bounds])
    text = (
        f"{len(diverged_rates)} of {len(trials)} trials diverged, at learning rates of {min(diverged_rates):.2g} "
        "or more. Search lower learning rates."
    )
    return Advice("lower rates", text, {_LEARNING_RATE_KEY: f"tag(log,interval({low:.1e},{high:.1e}))"})


def _suggest_higher_learning_rates(
    dimensions: dict[str, Dimension], trials: list[TrialRecord], best_trials: list[TrialRecord]
) -> Advice | None:
    """Return advice if all `best_trials` have a learning rate at the upper bound, and none of `trials` diverged."""
    has_divergence = any(trial.state == "diverged" for trial in trials)
    if not _is_upper_bound_best(_LEARNING_RATE_KEY, dimensions, trials, best_trials) or has_divergence:
        return None
    dimension = dimensions[_LEARNING_RATE_KEY]
    low, high = _get_bounds(dimension)
    if (new_high := 10 * high) > _MAX_LEARNING_RATE:
        return None
    if dimension.choices:
        new_range = ",".join(f"{rate:g}" for rate in [*dimension.choices, new_high])
    else:
        new_range = f"tag(log,interval({low:g},{new_high:g}))"
    text = f"The best trials all have a learning rate near the upper bound, {high:g}. Search higher learning rates."
    return Advice("higher rates", text, {_LEARNING_RATE_KEY: new_range})


def _suggest_more_epochs(
    dimensions: dict[str, Dimension], trials: list[TrialRecord], winner: TrialRecord, tied_trials: list[TrialRecord]
) -> Advice | None:
    """Return advice if `winner` was still improving near the epoch limit, or it and all `tied_trials` reached it."""
    stop_epoch, is_swept = winner.config.train.stop_epoch, _STOP_EPOCH_KEY in dimensions
    max_epochs = int(_get_bounds(dimensions[_STOP_EPOCH_KEY])[1]) if is_swept else stop_epoch
    if stop_epoch >= _MIN_EPOCH_FRACTION * max_epochs and diagnose_fit(winner.curves).is_improving:
        reason = f"The winner's validation loss was still falling at epoch {winner.epochs}."
    elif _is_upper_bound_best(_STOP_EPOCH_KEY, dimensions, trials, [winner, *tied_trials]):
        reason = f"The best trials all have {_STOP_EPOCH_KEY} near the upper bound, {max_epochs}."
    else:
        return None
    # A fixed key stays a single value, since a range would multiply the size of a grid search.
    new_range = f"range({max_epochs},{3 * max_epochs + 1},{max(1, max_epochs // 2)})"
    return Advice(
        "longer", f"{reason} Allow longer training.", {_STOP_EPOCH_KEY: new_range if is_swept else str(2 * max_epochs)}
    )


def _is_upper_bound_best(
    key: str, dimensions: dict[str, Dimension], trials: list[TrialRecord], best_trials: list[TrialRecord]
) -> bool:
    """Return whether all `best_trials` have `key` at its upper bound, while enough of `trials` tried lower values.

    If a trial with a lower value ties with the winner, the winner may be at the bound by chance.
    """
    if key not in dimensions:
        return False
    to_scale = math.log if dimensions[key].log else float
    low, high = map(to_scale, _get_bounds(dimensions[key]))
    threshold = low + _UPPER_BOUND_POSITION * (high - low)

    def is_at_upper_bound(trial: TrialRecord) -> bool:
        return key in trial.params and to_scale(float(trial.params[key] or 0)) >= threshold

    lower_count = sum(trial.is_finished and not is_at_upper_bound(trial) for trial in trials)
    return low < high and lower_count >= _MIN_LOWER_TRIAL_COUNT and all(map(is_at_upper_bound, best_trials))


def _get_bounds(dimension: Dimension) -> tuple[float, float]:
    """Return the lowest and highest value of the numeric `dimension`. A null choice counts as 0."""
    values = [float(value or 0) for value in dimension.get_boundary_values()]
    return min(values), max(values)
