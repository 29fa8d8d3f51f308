"""Compute the report's data: hyperparameter importances, pruning savings, the Pareto frontier and chart coordinates."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import optuna
from matplotlib.ticker import LogLocator, MaxNLocator

from pipeline.config.schema import ConfigValue
from pipeline.config.search_space import Dimension
from pipeline.evaluation.metrics import format_score, get_metric_sign
from pipeline.store.record_types import RunKey, TrialRecord

optuna.logging.set_verbosity(optuna.logging.WARNING)  # otherwise it logs the creation of the study for importances

_CHARTED_STATES = ("complete", "pruned", "diverged")
_MIN_IMPORTANCE_TRIAL_COUNT = 10
_MAX_TICK_COUNT = 7

Point = tuple[float, float]
Tick = tuple[float, str]  # position, label


@dataclass(frozen=True)
class Chart:
    """A scatter plot of trials. Coordinates run from 0 to 1, from the left and from the bottom."""

    title: str
    points: list[tuple[float, float, str, str]]  # x, y, CSS class, tooltip
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    step_line: list[Point]
    frontier_points: list[Point] = field(default_factory=list)


@dataclass(frozen=True)
class _XAxis:
    """A chart's horizontal axis."""

    title: str
    get_position: Callable[[TrialRecord], float | None]  # None for a trial that the chart omits
    ticks: list[Tick]


@dataclass(frozen=True)
class _ScoreAxis:
    """The vertical axis that all charts share: validation scores of `metric`, from `low` to `high`."""

    metric: str
    low: float
    high: float

    @staticmethod
    def from_trials(trials: list[TrialRecord], metric: str) -> _ScoreAxis:
        """Fit the limits to the scores of `trials` without the worst sixth, which would compress all others."""
        sign = get_metric_sign(metric)
        scores = np.array([score for trial in trials if math.isfinite(score := trial.get_score("val", metric))])
        best_scores = np.sort(sign * scores)[len(scores) // 6 :] * sign
        low, high = float(best_scores.min()), float(best_scores.max())
        padding = (high - low) / 15 or abs(high) / 100 or 1
        return _ScoreAxis(metric, low - padding, high + padding)

    @property
    def ticks(self) -> list[Tick]:
        return [
            ((value - self.low) / (self.high - self.low), format_score(self.metric, value))
            for value in _compute_tick_values(self.low, self.high)
        ]

    def get_position(self, score: float) -> float:
        """Return the y coordinate of `score`, clipped to the axis. NaN is placed at the worse end."""
        finite_score = np.nan_to_num(score, nan=-get_metric_sign(self.metric) * 1e300)
        return float(np.clip((finite_score - self.low) / (self.high - self.low), 0, 1))


def compute_hyperparameter_importances(
    dimensions: dict[str, Dimension], trials: list[TrialRecord], metric: str
) -> dict[str, float]:
    """Return Optuna's PED-ANOVA importance of each key in `dimensions` that varies, or {} for fewer than ten trials.

    It is computed from the ranks of `trials` by `metric`. A pruned trial ranks below all that trained longer.
    """
    trials = [trial for trial in trials if trial.state in _CHARTED_STATES]
    keys = [
        key
        for key in dimensions
        if key != "seed"
        and len({trial.params.get(key) for trial in trials}) > 1
        and all(key in trial.params for trial in trials)
    ]
    if len(trials) < _MIN_IMPORTANCE_TRIAL_COUNT or not keys:
        return {}

    def get_sort_key(trial: TrialRecord) -> tuple[float, float]:
        progress = {"complete": math.inf, "pruned": trial.epochs}.get(trial.state, -1)
        return progress, np.nan_to_num(get_metric_sign(metric) * trial.get_score("val", metric))

    study = optuna.create_study(direction="maximize")
    distributions = {key: dimensions[key].to_distribution() for key in keys}
    for rank, trial in enumerate(sorted(trials, key=get_sort_key)):
        params = {key: trial.params[key] for key in keys}
        study.add_trial(optuna.create_trial(value=rank, params=params, distributions=distributions))
    with warnings.catch_warnings(action="ignore"):
        # Compare the best trials with the whole search space and not with all trials: the sampler concentrates those
        # near the best ones, which would hide the important hyperparameters.
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25, evaluate_on_local=False)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)


def estimate_pruning_savings(trials: list[TrialRecord]) -> tuple[int, float]:
    """Return the epochs that the pruned `trials` skipped, and their seconds at each trial's shortest epoch time."""
    pruned_trials = [trial for trial in trials if trial.state == "pruned"]
    skipped_epochs = [trial.config.train.stop_epoch - trial.epochs for trial in pruned_trials]
    epoch_seconds = [float(np.diff(trial.epoch_end_times).min()) for trial in pruned_trials]
    return sum(skipped_epochs), sum(
        count * seconds for count, seconds in zip(skipped_epochs, epoch_seconds, strict=True)
    )


def format_hyperparameter(value: ConfigValue) -> str:
    """Return `value` as text, with three significant digits for a float. NaN, a missing value, becomes ""."""
    return f"{value:.3g}".replace("nan", "") if isinstance(value, float) else str(value)


def find_pareto_frontier(ranked_trials: list[TrialRecord]) -> list[TrialRecord]:
    """Return the trials that have fewer parameters than every better one, smallest first.

    `ranked_trials` must be sorted best first, so the result ends with the best trial.
    """
    frontier: list[TrialRecord] = []
    for trial in ranked_trials:
        if not frontier or trial.parameter_count < frontier[-1].parameter_count:
            frontier.append(trial)
    return frontier[::-1]


def build_charts(
    dimensions: dict[str, Dimension], trials: list[TrialRecord], frontier_scores: dict[RunKey, float], metric: str
) -> list[Chart]:
    """Return charts of the validation `metric` against the trial number, the parameter count and each hyperparameter.

    `frontier_scores` holds the scores of the trials on the Pareto frontier, from the smallest to the best.
    """
    best_key = list(frontier_scores)[-1]
    # Later points are drawn on top.
    charted_trials = sorted(
        (trial for trial in trials if trial.state in _CHARTED_STATES),
        key=lambda trial: (trial.key == best_key, trial.state == "complete"),
    )
    score_axis = _ScoreAxis.from_trials(charted_trials, metric)
    y_ticks = score_axis.ticks

    def build_chart(x_axis: _XAxis, corners: list[Point]) -> Chart:
        points: list[tuple[float, float, str, str]] = []
        for trial in charted_trials:
            if (x := x_axis.get_position(trial)) is not None:
                score = trial.get_score("val", metric)
                tooltip = f"#{trial.number}: {trial.state if math.isnan(score) else format_score(metric, score)}"
                css_class = "winner" if trial.key == best_key else trial.state
                points.append((x, score_axis.get_position(score), css_class, tooltip))
        return Chart(x_axis.title, points, x_axis.ticks, y_ticks, _build_step_line(corners))

    last_number = max(1, *(trial.number for trial in trials))
    number_ticks = [
        (value / last_number, f"{value:.0f}") for value in _compute_tick_values(0, last_number, is_integer=True)
    ]
    history_corners = [
        (trial.number / last_number, score_axis.get_position(trial.get_score("val", metric)))
        for trial in _find_improving_trials(trials, metric)
    ]
    history_chart = build_chart(
        _XAxis("trial", lambda trial: trial.number / last_number, number_ticks), history_corners
    )

    size_axis = _build_size_axis(charted_trials)
    size_positions = {trial.key: size_axis.get_position(trial) or 0 for trial in charted_trials}
    frontier_points = [(size_positions[key], score_axis.get_position(score)) for key, score in frontier_scores.items()]
    size_chart = replace(build_chart(size_axis, frontier_points), frontier_points=frontier_points)

    keys = [key for key in dimensions if any(key in trial.params for trial in charted_trials)]
    return [
        history_chart,
        size_chart,
        *(build_chart(_build_hyperparameter_axis(key, dimensions[key]), []) for key in keys),
    ]


def _find_improving_trials(trials: list[TrialRecord], metric: str) -> list[TrialRecord]:
    """Return the complete `trials` whose validation `metric` is better than that of all earlier ones."""
    best_score, improving_trials = -math.inf, []
    for trial in trials:
        signed_score = get_metric_sign(metric) * trial.get_score("val", metric)
        if trial.state == "complete" and signed_score > best_score:
            best_score = signed_score
            improving_trials.append(trial)
    return improving_trials


def _build_step_line(corners: list[Point]) -> list[Point]:
    """Return the vertices of a step function that holds each corner's y until the next corner or the right edge."""
    end_positions = [x for x, _ in corners[1:]] + [1.0]
    return [point for (x, y), end in zip(corners, end_positions, strict=False) for point in ((x, y), (end, y))]


def _build_size_axis(trials: list[TrialRecord]) -> _XAxis:
    """Return a logarithmic axis for the parameter counts of the complete `trials`."""
    counts = [trial.parameter_count for trial in trials if trial.state == "complete"]
    low, high = math.log10(min(counts)) - 0.05, math.log10(max(counts)) + 0.05

    def to_position(parameter_count: float) -> float:
        return (math.log10(parameter_count) - low) / (high - low)

    values = [
        value for value in LogLocator(subs=(1, 2, 5)).tick_values(10**low, 10**high) if 0 <= to_position(value) <= 1
    ]
    values = values if len(values) > 1 else sorted({min(counts), max(counts)})
    return _XAxis(
        "parameters",
        lambda trial: to_position(trial.parameter_count) if trial.state == "complete" else None,
        [(to_position(value), f"{value:,.0f}") for value in values],
    )


def _build_hyperparameter_axis(key: str, dimension: Dimension) -> _XAxis:
    """Return the axis for the hyperparameter `key`. Categorical values are jittered, so that points overlap less."""
    choices = dimension.choices
    to_scale = math.log10 if dimension.log else float

    def to_position(value: ConfigValue) -> float:
        if choices:
            return (choices.index(value) + 0.5) / len(choices)
        low, high = to_scale(dimension.low), to_scale(dimension.high)
        return (to_scale(float(value or 0)) - low) / (high - low) if high > low else 0.5

    def get_trial_position(trial: TrialRecord) -> float | None:
        jitter = (trial.number * 0.618 % 1 - 0.5) * 0.5 / len(choices) if choices else 0
        return to_position(trial.params[key]) + jitter if key in trial.params else None

    is_integer = dimension.log or isinstance(dimension.step, int)  # a logarithmic axis has integer exponents
    values: list[ConfigValue] = list(
        choices or _compute_tick_values(to_scale(dimension.low), to_scale(dimension.high), is_integer)
    )
    values = [10.0 ** float(value or 0) for value in values] if dimension.log else values
    values = values if len(values) > 1 else dimension.get_boundary_values()
    stride = math.ceil(len(values) / _MAX_TICK_COUNT)
    ticks = [(to_position(value), format_hyperparameter(value)[:12]) for value in values[::stride]]
    return _XAxis(key, get_trial_position, ticks)


def _compute_tick_values(low: float, high: float, is_integer: bool = False) -> list[float]:
    """Return a few round numbers from `low` to `high`, only integers if `is_integer`."""
    if high <= low:
        return [low]
    values = MaxNLocator(6, steps=[1, 2, 5, 10], integer=is_integer, min_n_ticks=1).tick_values(low, high)
    tolerance = 1e-9 * (high - low)
    return [
        float(value)
        for value in values
        if low - tolerance <= value <= high + tolerance and not (is_integer and value % 1)
    ]
