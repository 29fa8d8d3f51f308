"""`sweep.timeout` under changes of the wall clock, on several hosts, and across a reboot. All clocks are stubs."""

import time

import pytest

from pipeline.search.study import SweepStudy
from pipeline.search.time_budget import estimate_min_trial_seconds
from pipeline.store.store import Store
from tests.search.support import build_sweep_spec, simulate_epochs
from tests.support import load_optuna_study

TIMEOUT_SECONDS, TRAINING_SECONDS = 125, 120  # 2.5 seconds and 2% of the timeout are reserved


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return build_sweep_spec(tmp_path_factory.mktemp("data"), "train.stop_epoch=2", "sweep.window=2")


@pytest.fixture
def open_study(tmp_path, spec):
    return lambda: SweepStudy(Store(tmp_path), spec)


def simulate_trial(study, clock, seconds):
    with study.claim_trial() as trial:
        clock.elapsed_seconds += seconds
        list(simulate_epochs(trial, lambda _: 1))


@pytest.mark.parametrize("shift_seconds", [-86_400, 86_400])
def test_wall_clock_shift_changes_neither_deadline_nor_trial_duration(open_study, clock, monkeypatch, shift_seconds):
    study, wall_time = open_study(), time.time()
    study.set_budget(40, TIMEOUT_SECONDS, time.monotonic())
    monkeypatch.setattr(time, "time", lambda: wall_time + shift_seconds)
    simulate_trial(study, clock, 30)
    assert estimate_min_trial_seconds(study.get_trials(), can_shorten=False) == 30
    assert study.can_start_trial()
    clock.elapsed_seconds = TRAINING_SECONDS - 19  # a truncated trial needs two thirds of 30 seconds
    assert study.is_timed_out()
    assert open_study().is_timed_out()


def test_worker_on_another_host_reads_the_remaining_time_and_corrects_a_stale_value(open_study, clock):
    first_study, second_study = open_study(), open_study()
    first_study.set_budget(40, TIMEOUT_SECONDS)
    clock.elapsed_seconds = 500  # in a cluster's queue
    with first_study.claim_trial() as trial:
        clock.elapsed_seconds, clock.boot_offset = 550, 9e6
        assert second_study.deadline - time.monotonic() == TRAINING_SECONDS  # the first worker is in a long epoch
        clock.elapsed_seconds, clock.boot_offset = 560, 1000
        trial.get_schedule_truncations(0)
        clock.boot_offset = 9e6
        assert second_study.deadline - time.monotonic() == TRAINING_SECONDS - 60


@pytest.mark.parametrize(("trained_seconds", "remaining_seconds"), [(10, TRAINING_SECONDS), (TRAINING_SECONDS, 0)])
def test_resume_after_reboot_renews_only_an_unspent_budget(open_study, clock, trained_seconds, remaining_seconds):
    study = open_study()
    study.set_budget(40, TIMEOUT_SECONDS, time.monotonic())
    simulate_trial(study, clock, trained_seconds)
    assert study.can_start_trial() == bool(remaining_seconds)

    clock.elapsed_seconds, clock.boot_offset = 0, 5
    study = open_study()
    study.set_budget(40, TIMEOUT_SECONDS, time.monotonic(), is_resuming=True)
    assert study.deadline - time.monotonic() == remaining_seconds


def test_format_2_wall_clock_deadline_counts_as_passed_until_the_budget_is_renewed(open_study, clock):
    study = open_study()
    study.set_budget(40)
    simulate_trial(study, clock, 1)
    limits = {"trials": 40, "timeout": TIMEOUT_SECONDS, "first": 0, "deadline": 1.8e9, "failures": 6}
    study.storage.set_study_attribute("limits", limits)
    assert study.is_finished()
    study.set_budget(40, TIMEOUT_SECONDS, time.monotonic())
    assert study.deadline - time.monotonic() == TRAINING_SECONDS


def test_budget_is_stored_under_its_released_journal_keys(open_study, tmp_path):
    open_study().set_budget(40, TIMEOUT_SECONDS)
    limits = load_optuna_study(tmp_path).user_attrs["limits"]
    assert len(limits.pop("id")) == 32
    assert limits == {"trials": 40, "timeout": TIMEOUT_SECONDS, "first": 0, "failures": 6}
