"""A parallel search is deterministic: timing decides where and when a trial runs, and never its result."""

from contextlib import ExitStack

import pytest

from pipeline.search.study import SweepStudy
from pipeline.search.trial_history import TrialHistoryView
from pipeline.store.store import Store
from tests.search.support import (
    build_sweep_spec,
    compute_synthetic_loss,
    simulate_parallel_sweep,
    simulate_sweep,
    summarize_trials,
)


@pytest.mark.parametrize("pruner", ["asha", "hyperband", "median"])
def test_parallel_workers_with_kills_produce_the_trials_of_one_worker(tmp_path, pruner):
    spec = build_sweep_spec(tmp_path, "sweep.window=5", "sweep.trials=30", f"sweep.pruner={pruner}")
    serial_records = simulate_sweep(tmp_path / "serial", spec, compute_synthetic_loss)
    assert {record.state for record in serial_records} == {"complete", "pruned"}
    parallel_records = simulate_parallel_sweep(tmp_path / "parallel", spec, worker_count=4, seed=0)
    assert summarize_trials(parallel_records) == summarize_trials(serial_records)


@pytest.mark.parametrize(
    ("overrides", "expected_claim_count"), [(["sweep.window=2"], 2), (["sweep.sampler=random", "sweep.pruner=none"], 4)]
)
def test_trial_waits_only_for_the_trials_visible_to_it(tmp_path, overrides, expected_claim_count):
    study = SweepStudy(Store(tmp_path), build_sweep_spec(tmp_path, *overrides))
    study.set_budget(4)
    with ExitStack() as exit_stack:
        assert sum(bool(exit_stack.enter_context(study.claim_trial())) for _ in range(4)) == expected_claim_count


def test_kill_between_pruning_decision_and_rung_write_keeps_the_decision(tmp_path, monkeypatch):
    spec = build_sweep_spec(tmp_path, "train.stop_epoch=20", "sweep.trials=3")
    simulate_sweep(tmp_path, spec, lambda _: 0)
    study = SweepStudy(Store(tmp_path), spec)
    study.set_budget(4)
    for flush_rungs in (lambda _: None, TrialHistoryView.flush_rungs):
        monkeypatch.setattr(TrialHistoryView, "flush_rungs", flush_rungs)
        with study.claim_trial() as trial:
            assert [trial.should_prune({"val/loss": [9.0] * (epoch + 1)}) for epoch in (5, 6)] == [False, True]
    assert study.get_trials()[3].system_attrs == {"completed_rung_0": 9.0}


def test_sweep_patience_stops_serial_and_parallel_searches_at_the_same_trial(tmp_path):
    overrides = ("sweep.window=3", "sweep.patience=6", "sweep.sampler=random", "sweep.pruner=none")
    spec = build_sweep_spec(tmp_path, *overrides, "train.stop_epoch=3", "sweep.trials=100")
    serial_records = simulate_sweep(tmp_path / "serial", spec, compute_synthetic_loss)
    # The last two trials were in the window of the next one.
    visible_losses = [compute_synthetic_loss(record.params) for record in serial_records[:-2]]
    assert visible_losses.index(min(visible_losses)) == len(visible_losses) - 1 - 6
    parallel_records = simulate_parallel_sweep(tmp_path / "parallel", spec, worker_count=3, seed=1)
    assert summarize_trials(parallel_records) == summarize_trials(serial_records)
