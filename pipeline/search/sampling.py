"""Sampling a trial's candidate points, as a function of the sweep's spec, its number and the trials visible to it."""

from collections.abc import Iterator

import numpy as np
import optuna
from optuna.samplers import BaseSampler, RandomSampler, TPESampler

from pipeline.config.schema import ConfigValue
from pipeline.config.search_space import SearchPoint
from pipeline.errors import InputError
from pipeline.search.sweep_spec import SweepSpec

# TPE samples randomly until it has this many configurations to learn from.
_STARTUP_COUNT, _STARTUP_COUNT_WITH_STARTING_POINTS = 10, 3
# Attempts to find an untried configuration within `sweep.max_parameters`: with `sweep.sampler`, and in all.
_PRIMARY_SAMPLER_ATTEMPTS, _MAX_SAMPLE_ATTEMPTS = 10, 3000


def sample_points(spec: SweepSpec, number: int, visible_study: optuna.Study) -> Iterator[SearchPoint]:
    """Yield points for trial `number` within `sweep.max_parameters`, given the trials in `visible_study`.

    Any from `sweep.start` comes first, then those of `sweep.sampler`, then random ones.
    """
    configuration_index, replicate_index = divmod(number, spec.replicate_count)
    dimensions = spec.space.dimensions
    fixed_values = {"seed": dimensions["seed"].get_value_at(replicate_index)} if "seed" in dimensions else {}
    # With one seed for the sweep, every worker and every restart would repeat the same suggestions.
    seed = int(np.random.SeedSequence([spec.base_config.seed, configuration_index]).generate_state(1)[0])
    random_sampler: BaseSampler = RandomSampler(seed)
    primary_sampler = random_sampler
    if spec.sweep_config.sampler == "tpe":
        startup_count = _STARTUP_COUNT_WITH_STARTING_POINTS if spec.sweep_config.start else _STARTUP_COUNT
        # Multivariate TPE converges on one activation before a few dozen trials have tried the others.
        primary_sampler = TPESampler(
            seed=seed, multivariate=False, constant_liar=False, n_startup_trials=startup_count * spec.replicate_count
        )
    for attempt in range(_MAX_SAMPLE_ATTEMPTS):
        starting_point = spec.get_starting_point(number) if attempt == 0 else {}
        sampler = primary_sampler if attempt < _PRIMARY_SAMPLER_ATTEMPTS else random_sampler
        point = _sample_point(spec, sampler, visible_study, starting_point | fixed_values)
        if spec.is_within_parameter_limit(point):
            yield point


def require_feasible_point(spec: SweepSpec) -> None:
    """Raise InputError if sampling finds no point within `sweep.max_parameters`. `SweepSpec` checks a grid itself."""
    is_limited = spec.sweep_config.max_parameters and spec.sweep_config.sampler != "grid"
    if is_limited and next(sample_points(spec, 0, optuna.create_study()), None) is None:
        raise InputError(spec.parameter_limit_message)


def _sample_point(
    spec: SweepSpec, sampler: BaseSampler, visible_study: optuna.Study, fixed_values: SearchPoint
) -> SearchPoint:
    """Return a point whose active keys come from `fixed_values` or are sampled independently by `sampler`."""
    empty_trial = optuna.create_trial(state=optuna.trial.TrialState.RUNNING)

    def sample_value(key: str) -> ConfigValue:
        if key in fixed_values:
            return fixed_values[key]
        dimension = spec.space.dimensions[key]
        if (distribution := dimension.to_distribution()).single():
            return dimension.get_value_at(0)
        return sampler.sample_independent(visible_study, empty_trial, key, distribution)

    return spec.space.build_point(sample_value)
