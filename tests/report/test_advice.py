"""The report's advice and chart data, on synthetic trials."""

import math

import numpy as np
import pytest

from pipeline.config.compose import ConfigRequest
from pipeline.config.search_space import Dimension, compose_sweep
from pipeline.report.advice import generate_advice
from pipeline.report.chart_data import (
    _build_hyperparameter_axis,
    compute_hyperparameter_importances,
    estimate_pruning_savings,
)
from pipeline.store.record_types import TrialRecord

CONFIG, SPACE = compose_sweep(ConfigRequest.from_overrides([]))
INTERIOR_PARAMS = {
    "optimizer.learning_rate": 0.003,
    "model.width": 128,
    "model.activation": "relu",
    "train.stop_epoch": 12,
}
FLAT_CURVES = {"train/loss": [2.0] + [0.1] * 12, "val/loss": [2.0] + [0.1] * 12}


def build_trial(number=0, params=None, loss=0.1, **fields):
    """Return a complete trial of 12 epochs. `params` overrides `INTERIOR_PARAMS`, and `fields` the record's fields."""
    params = INTERIOR_PARAMS | (params or {})
    default_fields = {
        "state": "complete",
        "curves": FLAT_CURVES,
        "epoch_end_times": list(range(13)),
        "metrics": {"final/val_loss": loss},
        "parameter_count": 1000,
    }
    config = SPACE.build_config(CONFIG, params)
    return TrialRecord(
        key=f"a/{number}",
        name="",
        experiment="",
        config=config,
        number=number,
        params=params,
        **default_fields | fields,
    )


def get_suggested_overrides(winner, other_trials=(), tied_trials=(), dimensions=SPACE.dimensions):
    """Return the overrides of each suggestion, after checking that a sweep accepts them."""
    suggestions = generate_advice(dimensions, [winner, *other_trials, *tied_trials], winner, list(tied_trials))
    for advice in suggestions:
        compose_sweep(ConfigRequest.from_overrides([f"{key}={value}" for key, value in advice.overrides.items()]))
    return [advice.overrides for advice in suggestions]


@pytest.fixture
def worse_trials():
    return [build_trial(number, loss=0.5) for number in (1, 2, 3)]


@pytest.mark.parametrize("params", [{}, {"model.width": 512}])
def test_no_advice_for_winner_in_interior_or_at_maximum_width(params, worse_trials):
    assert get_suggested_overrides(build_trial(params=params), worse_trials) == []


@pytest.mark.parametrize(
    ("key", "value", "expected_range"),
    [("optimizer.learning_rate", 0.09, "tag(log,interval(0.0001,1))"), ("train.stop_epoch", 30, "range(30,91,15)")],
)
def test_winner_at_upper_bound_widens_range_only_with_enough_evidence(key, value, expected_range, worse_trials):
    winner = build_trial(params={key: value})
    assert get_suggested_overrides(winner, worse_trials) == [{key: expected_range}]
    assert get_suggested_overrides(winner, worse_trials, tied_trials=[build_trial(4)]) == []
    assert get_suggested_overrides(winner, worse_trials[:2]) == []


def test_single_value_range_is_not_widened(worse_trials):
    _, space = compose_sweep(ConfigRequest.from_overrides(["train.stop_epoch=range(12,13)"]))
    assert get_suggested_overrides(build_trial(), worse_trials, dimensions=space.dimensions) == []


def test_divergence_lowers_learning_rate_range():
    diverged_trials = [build_trial(number, {"optimizer.learning_rate": 0.04}, state="diverged") for number in (1, 2)]
    expected = [{"optimizer.learning_rate": "tag(log,interval(1.0e-04,2.0e-02))"}]
    assert get_suggested_overrides(build_trial(), diverged_trials) == expected


def test_improving_winner_gets_more_epochs_unless_space_allows_them():
    winner = build_trial(curves={name: [0.9**epoch for epoch in range(13)] for name in FLAT_CURVES})
    assert get_suggested_overrides(winner, dimensions={}) == [{"train.stop_epoch": "24"}]
    assert get_suggested_overrides(winner) == []


def test_hyperparameter_that_determines_loss_is_most_important():
    rng, trials = np.random.default_rng(0), []
    for number in range(80):
        width, learning_rate = int(rng.choice([32, 64, 128, 256, 512])), float(10 ** rng.uniform(-4, -1))
        params = {"model.width": width, "optimizer.learning_rate": learning_rate}
        trials.append(build_trial(number, params, loss=abs(math.log10(learning_rate) + 2)))
    assert compute_hyperparameter_importances(SPACE.dimensions, trials, "loss")["optimizer.learning_rate"] > 0.8


def test_pruning_savings_use_each_trials_shortest_epoch():
    trials = [build_trial(), build_trial(1, state="pruned", epoch_end_times=[0, 5, 7])]
    assert estimate_pruning_savings(trials) == (10, 20)


@pytest.mark.parametrize(
    ("dimension_fields", "expected_labels"),
    [
        ({"low": 2, "high": 3, "step": 1}, ["2", "3"]),
        ({"low": 1e-4, "high": 0.1, "log": True}, ["0.0001", "0.001", "0.01", "0.1"]),
        ({"low": 7e-4, "high": 3e-3, "log": True}, ["0.0007", "0.003"]),
        ({"low": 0.0, "high": 0.5}, ["0", "0.1", "0.2", "0.3", "0.4", "0.5"]),
    ],
)
def test_axis_ticks_are_valid_hyperparameter_values(dimension_fields, expected_labels):
    axis = _build_hyperparameter_axis("key", Dimension(text="", **dimension_fields))
    assert [label for _, label in axis.ticks] == expected_labels


def test_suggested_range_ends_at_half_the_lowest_diverged_learning_rate():
    diverged_trials = [
        build_trial(number, {"optimizer.learning_rate": learning_rate}, state="diverged")
        for number, learning_rate in enumerate([0.09, 0.02, 0.05], 1)
    ]
    expected = [{"optimizer.learning_rate": "tag(log,interval(1.0e-04,1.0e-02))"}]
    assert get_suggested_overrides(build_trial(), diverged_trials) == expected
