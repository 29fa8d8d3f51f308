"""The time budget `sweep.timeout`. benchmarks/budget.py measures how closely a real command keeps to it."""

import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from pipeline.config.compose import ConfigRequest
from pipeline.config.schema import MAX_TRIALS
from pipeline.config.search_space import compose_sweep
from pipeline.orchestration import sweep_trials
from pipeline.search.study import SweepStudy
from pipeline.search.sweep_spec import TrialSummary
from pipeline.search.time_budget import EpochTimer
from pipeline.store.paths import build_baseline_key
from pipeline.store.store import Store
from pipeline.training.schedules import compute_learning_rates
from tests.search.support import build_sweep_spec
from tests.stub_backend import EPOCH_SECONDS_VARIABLE, StubTrainer
from tests.support import create_mlflow_client, list_child_runs, load_trial_records

STOP_EPOCH = 100


@pytest.fixture(scope="module")
def triangle_config():
    overrides = [f"train.stop_epoch={STOP_EPOCH}", "train.schedule=triangle", "optimizer.learning_rate=1"]
    return ConfigRequest.from_overrides(overrides).compose_config().to_run_config()


def simulate_timed_trial(deadline, get_epoch_seconds):
    """Return the epoch count, the end time and the schedule truncations of a trial that starts at time 0."""
    timer, last_epoch, epoch, truncations = EpochTimer(deadline, {0: 0.0}), STOP_EPOCH, 0, []
    while epoch < last_epoch:
        epoch += 1
        timer.epoch_end_times[epoch] = timer.epoch_end_times[epoch - 1] + get_epoch_seconds(epoch)
        if epoch < last_epoch and (estimate := timer.estimate_last_epoch(last_epoch, STOP_EPOCH)) != last_epoch:
            last_epoch = estimate
            truncations.append([epoch, last_epoch])
    return epoch, timer.epoch_end_times[epoch], truncations


def test_trial_with_enough_time_is_not_truncated():
    assert simulate_timed_trial(150, lambda _: 1) == (100, 100, [])


@given(deadline=st.integers(20, 90), change_epoch=st.integers(2, 15), later_epoch_seconds=st.sampled_from([0.5, 1, 2]))
def test_trial_ends_near_the_deadline_at_learning_rate_zero_although_its_speed_changes(
    triangle_config, deadline, change_epoch, later_epoch_seconds
):
    epoch_count, end_time, truncations = simulate_timed_trial(
        deadline, lambda epoch: 1 if epoch < change_epoch else later_epoch_seconds
    )
    assert end_time <= deadline + later_epoch_seconds
    assert epoch_count == STOP_EPOCH or end_time >= 0.85 * deadline
    epochs = range(1, epoch_count + 1)
    rates = np.concatenate([compute_learning_rates(triangle_config, epoch, 50, truncations) for epoch in epochs])
    peak_index = rates.argmax()
    assert rates[peak_index] > 0.98
    assert (np.diff(rates[:peak_index]) > 0).all()
    assert (np.diff(rates[peak_index:]) < 0).all()
    assert rates[-1] >= 0
    assert rates[-1] < 0.01 or truncations[-1] == [epoch_count, epoch_count]


@pytest.mark.parametrize(
    ("overrides", "expected_trial_count"),
    [
        (["sweep.timeout=60"], MAX_TRIALS),
        (["sweep.timeout=60", "sweep.trials=7"], 7),
        (["sweep=wide"], 40),
        (["sweep.timeout=null"], 40),
    ],
)
def test_explicit_timeout_removes_the_default_trial_limit(overrides, expected_trial_count):
    config, _ = compose_sweep(ConfigRequest.from_overrides(overrides))
    assert config.sweep.trials == expected_trial_count


@pytest.mark.parametrize(("overrides", "expected_truncations"), [((), [[1, 1]]), (("seed=0,1",), [])])
def test_expired_budget_allows_one_trial_whose_truncations_survive_an_interruption(
    tmp_path, clock, overrides, expected_truncations
):
    study = SweepStudy(Store(tmp_path), build_sweep_spec(tmp_path, *overrides))
    study.set_budget(40, timeout=1, start_time=time.monotonic() - 10)
    for _ in range(2):
        with study.claim_trial() as trial:
            trial.get_schedule_truncations(0)
            clock.elapsed_seconds += 1
            assert trial.get_schedule_truncations(1) == expected_truncations
    assert not study.can_start_trial()


@pytest.mark.slow
def test_trial_longer_than_the_budget_wins_truncated_and_the_sweep_reruns(store, stub_trainer, clock, monkeypatch):
    def train_timed_epoch(*arguments, train_epoch=StubTrainer.train_epoch, **options):
        clock.elapsed_seconds += 1 / 16
        return train_epoch(*arguments, **options)

    # Only epochs advance the clock. It starts at the real time, which the session reads for its start time.
    clock.boot_offset = time.clock_gettime(time.CLOCK_MONOTONIC)
    monkeypatch.setattr(StubTrainer, "train_epoch", train_timed_epoch)
    location = (f"store.dir={store}", "launcher=inline")
    overrides = ["train.stop_epoch=1000000", "train.schedule=cosine", "optimizer.learning_rate=0.003", "data.folds=1"]
    result = pipeline.sweep(*overrides, "sweep.timeout=10", "sweep.trials=2", *location, quiet=True)
    trials = load_trial_records(store)
    assert all(trial.epochs == trial.truncations[-1][1] for trial in trials)
    runs = list_child_runs(create_mlflow_client(store), result.run_id)
    run_names = [run.info.run_name.removeprefix("★ winner: ") for run in runs]
    assert run_names == [f"{trial.name}, cut to {trial.epochs}" for trial in trials]
    assert any("to fit sweep.timeout" in finding for finding in result.best.findings)
    assert "sweep.timeout=30" in result.commands["Search further"]
    assert pipeline.rerun(result.config, *location, quiet=True).identical


@pytest.mark.slow
def test_baseline_that_exceeds_its_timeout_is_omitted(store, stub_trainer, monkeypatch):
    """The baseline would sleep for hours, and every budget allows one trial, so the machine's speed does not matter."""

    def build_endless_baseline(spec, build_baseline=sweep_trials._build_linear_baseline):
        record = build_baseline(spec)
        return record.model_copy(update={"config": record.config.replace_keys(train={"stop_epoch": 1_000_000})})

    monkeypatch.setattr(sweep_trials, "_build_linear_baseline", build_endless_baseline)
    monkeypatch.setenv(EPOCH_SECONDS_VARIABLE, "0.05")
    result = pipeline.sweep("data.folds=1", "sweep.trials=1", "sweep.timeout=15", f"store.dir={store}", quiet=True)
    (parent_id,) = Store(store).records.list_parent_ids()
    assert "its fraction of sweep.timeout" in Store(store).records.load(build_baseline_key(parent_id)).error
    assert (result.counts["complete"], result.counts["failed"]) == (1, 0)
    assert "Linear baseline" not in result.report.read_text()


def test_trial_summary_stores_its_truncations_under_the_key_shortened():
    stored = {"window": 1, "params": {}, "state": "complete", "epochs": 5, "weights_sha256": "", "shortened": [[2, 5]]}
    summary = TrialSummary.model_validate(stored)
    assert (summary.truncations, summary.model_dump()) == ([[2, 5]], stored)
