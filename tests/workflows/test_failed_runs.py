"""Failed trials, ensembles, baselines and repeats of `confirm`: how each is reported and retried."""

import numpy as np
import pytest

import pipeline
from pipeline.errors import DensesweepError
from pipeline.store.record_types import BaselineRecord, EnsembleRecord, FinalistRecord
from pipeline.store.store import Store
from pipeline.system.files import write_text_atomically
from tests.support import USER_CONF_DIRECTORY, create_mlflow_client, list_child_runs, load_trial_records

GRID_OVERRIDES = (
    "data=npz",
    "data.folds=1",
    "data.val_fraction=0.3",
    "model.width=8",
    "model.activation=relu",
    "optimizer.learning_rate=0.05",
    "train.stop_epoch=8",
    "sweep.sampler=grid",
)
FAULTY_MODEL_OVERRIDES = ("model._target_=user_models.build_faulty", "train.stop_epoch=2", "data.folds=1")


@pytest.fixture
def location(store):
    """Return the overrides that train in this process, in `store`."""
    return f"store.dir={store}", "launcher=inline"


@pytest.fixture
def grid_overrides(tmp_path, location):
    """Return the overrides of a grid search on a small, noisy data set."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 12))
    np.savez(tmp_path / "noisy.npz", x=x, y=x[:, 0] + rng.normal(size=300) > 0)
    return *GRID_OVERRIDES, f"data.path={tmp_path}/noisy.npz", *location


def record_two_crashes(monkeypatch, store, should_crash):
    """Log two worker crashes for each run that matches `should_crash` when it is queued, as the supervisor would."""
    repository_type = type(store.records)
    save_record = repository_type.save

    def save_with_crashes(repository, record):
        if record.state == "queued" and should_crash(record):
            write_text_atomically(store.paths.get_crash_log_path(record.key), "SIGKILL\nSIGKILL\n")
        save_record(repository, record)

    monkeypatch.setattr(repository_type, "save", save_with_crashes)


@pytest.mark.slow
def test_failed_ensemble_of_different_fractions_raises_and_is_retried(grid_overrides, location, store, monkeypatch):
    overrides = ("train.fraction=1,0.9,0.8", "sweep.ensemble=3", *grid_overrides)
    with monkeypatch.context() as scoped_patch:
        record_two_crashes(scoped_patch, Store(store), lambda record: isinstance(record, EnsembleRecord))
        with pytest.raises(DensesweepError, match=r"ensemble of #.* failed.*same command.*killed its worker twice"):
            pipeline.sweep(*overrides, quiet=True)
    finished_trials, (sweep,) = load_trial_records(store), Store(store).records.load_sweeps()
    assert [trial.state for trial in finished_trials] == ["complete"] * 3
    assert (sweep.state, sweep.winner) == ("failed", None)

    result = pipeline.sweep(*overrides, quiet=True)
    assert load_trial_records(store) == finished_trials
    assert len(result.ensemble) > 1
    run = create_mlflow_client(store).get_run(result.best.run_id)
    assert run.info.status == "FINISHED"
    assert run.data.metrics["model/parameters"] == len(result.ensemble) * (13 * 8 + 9)
    assert pipeline.rerun("best", *location, quiet=True).identical


def test_failed_baseline_or_repeat_is_reported_and_retried(grid_overrides, location, store, monkeypatch, stub_trainer):
    def should_crash(record):
        if isinstance(record, FinalistRecord):
            return record.trial_key != Store(store).records.load_sweeps()[0].winner
        return isinstance(record, BaselineRecord)

    overrides = ("train.fraction=0.5,1", *grid_overrides)
    with monkeypatch.context() as scoped_patch:
        record_two_crashes(scoped_patch, Store(store), should_crash)
        result = pipeline.sweep(*overrides, quiet=True)
        with pytest.raises(DensesweepError, match=r"2 of 4 runs failed.*killed its worker twice"):
            pipeline.confirm("best", *location, repeats=2, quiet=True)
    message = "not compared with the linear baseline, which failed. The run killed its worker twice"
    assert message in " ".join(result.best.findings)
    assert message in result.report.read_text()
    confirmation = pipeline.load_sweep("best", f"store.dir={store}").confirmation
    assert not confirmation.lead_is_real
    assert f"Trial {result.top[1]} failed in 2 repeat(s)" in confirmation.verdict

    assert "Linear baseline" in pipeline.sweep(*overrides, quiet=True).report.read_text()
    confirmation = pipeline.confirm("best", *location, repeats=2, quiet=True).confirmation
    assert np.isfinite([finalist.scores for finalist in confirmation.finalists]).all()


@pytest.mark.slow
def test_trials_that_raise_diverge_or_crash_their_worker_do_not_stop_the_sweep(store, tmp_path, monkeypatch):
    crash_count_path = tmp_path / "crashes"
    monkeypatch.setenv("CRASH_LOG_PATH", str(crash_count_path))
    grid = ("model.fault=none,raise,kill,softmax", "optimizer.learning_rate=0.01,1e9", "sweep.sampler=grid")
    overrides = (*FAULTY_MODEL_OVERRIDES, *grid, "launcher.workers=2", f"store.dir={store}")
    result = pipeline.sweep(*overrides, config_dir=USER_CONF_DIRECTORY, quiet=True)
    assert result.counts == {"complete": 1, "pruned": 0, "diverged": 1, "failed": 6}
    errors = {trial.params["model.fault"]: trial.error for trial in load_trial_records(store)}
    assert "user_models.py" in errors["raise"]
    assert "killed its worker twice" in errors["kill"]
    assert "must return logits" in errors["softmax"]
    assert crash_count_path.read_text() == "xxxx"
    states = [run.data.tags["trial.state"] for run in list_child_runs(create_mlflow_client(store), result.run_id)]
    assert states == list(result.trials["state"])


@pytest.mark.slow
def test_sweep_stops_early_with_the_last_error_when_every_trial_fails(store, location):
    overrides = (*FAULTY_MODEL_OVERRIDES, "model.fault=raise", *location)
    with pytest.raises(DensesweepError, match="this model is broken"):
        pipeline.sweep(*overrides, config_dir=USER_CONF_DIRECTORY, quiet=True)
    assert len(load_trial_records(store)) < 10
    (sweep_run,) = create_mlflow_client(store).search_runs(["1"], "tags.`densesweep.kind` = 'sweep'")
    assert sweep_run.info.status == "FAILED"
