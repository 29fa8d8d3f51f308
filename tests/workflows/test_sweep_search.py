"""A sweep's identity, sampling, pruning and ranking, on simulated trials."""

import pytest

from pipeline.errors import InputError
from pipeline.search.ranking import Ranking
from pipeline.search.study import SweepStudy
from pipeline.store.record_types import TrialRecord
from pipeline.store.store import Store
from tests.search.support import build_sweep_spec, simulate_sweep


def test_sweep_name_depends_only_on_keys_that_affect_results(tmp_path):
    name = build_sweep_spec(tmp_path).name
    neutral_overrides = [
        "sweep.trials=7",
        "launcher=slurm",
        "runtime.threads=2",
        "store.dir=x",
        "model.width=32,64,128,256,512",
        "sweep.timeout=5",
    ]
    assert build_sweep_spec(tmp_path, *neutral_overrides).name == name
    significant_overrides = [
        "seed=1",
        "model.width=32,64",
        "model.l2=0.1",
        "sweep.pruner=none",
        "sweep.metric=accuracy",
        "data.split_seed=1",
    ]
    other_names = {build_sweep_spec(tmp_path, override).name for override in significant_overrides}
    assert len(other_names - {name}) == len(significant_overrides)


def test_sweep_name_ignores_keys_at_their_stored_default_and_inactive_keys(tmp_path):
    spec = build_sweep_spec(tmp_path)
    assert "data.merge_labels" not in spec.identity
    assert build_sweep_spec(tmp_path, "model.init_std=0.3").name == spec.name
    assert build_sweep_spec(tmp_path, "model.slope=0.3").name != spec.name


def test_named_sweep_rejects_changed_hyperparameters_and_lists_them(tmp_path):
    build_sweep_spec(tmp_path, "sweep.name=mine").write_to_store(Store(tmp_path))
    with pytest.raises(InputError, match=r"model\.l2 was 0\.0 and is 0\.1"):
        build_sweep_spec(tmp_path, "sweep.name=mine", "model.l2=0.1").require_same_identity(Store(tmp_path))


@pytest.mark.parametrize("overrides", [["sweep.metric=rmse"], ["sweep.metric=loss", "model.loss=mse,cross_entropy"]])
def test_metric_that_cannot_rank_the_trials_is_rejected(tmp_path, overrides):
    with pytest.raises(InputError, match=r"sweep\.metric"):
        build_sweep_spec(tmp_path, *overrides)


@pytest.mark.parametrize("pruner", ["asha", "hyperband", "median", "none"])
def test_pruner_stops_poor_trials_and_completes_the_best(tmp_path, pruner):
    spec = build_sweep_spec(tmp_path, f"sweep.pruner={pruner}", "sweep.sampler=random", "train.stop_epoch=20")
    trials = simulate_sweep(tmp_path, spec, lambda point: point["optimizer.learning_rate"])
    trials.sort(key=lambda trial: trial.curves["val/loss"][1])
    assert trials[0].state == "complete"
    assert (sum(trial.state == "pruned" for trial in trials[20:]) >= 8) == (pruner != "none")


def test_pruning_decision_is_the_same_after_an_interruption(tmp_path):
    spec = build_sweep_spec(tmp_path, "train.stop_epoch=20", "sweep.trials=4")
    simulate_sweep(tmp_path, spec, lambda _: 0)
    study, pruning_epochs = SweepStudy(Store(tmp_path), spec), []
    study.set_budget(5)
    for _ in range(2):
        with study.claim_trial() as trial:
            pruning_epochs.append(
                next(epoch for epoch in range(1, 20) if trial.should_prune({"val/loss": [9.0] * (epoch + 1)}))
            )
    assert pruning_epochs == [6, 6]


@pytest.mark.parametrize(("keep", "expected_scores"), [("best", [0.5, 0.2, 0.2]), ("last", [0.5, 0.2, 0.9])])
def test_pruner_receives_the_score_of_the_epoch_that_train_keep_selects(tmp_path, keep, expected_scores):
    study = SweepStudy(Store(tmp_path), build_sweep_spec(tmp_path, f"train.keep={keep}"))
    study.set_budget(1)
    with study.claim_trial() as trial:
        for epoch in (1, 2, 3):
            trial.should_prune({"val/loss": [2.3, 0.5, 0.2, 0.9][: epoch + 1]})
    assert list(study.get_trials()[0].intermediate_values.values()) == expected_scores


def test_sampler_avoids_the_region_where_trials_diverge(tmp_path):
    def should_diverge(point):
        return point["optimizer.learning_rate"] > 3e-3  # half of the range

    spec = build_sweep_spec(tmp_path, "sweep.trials=80")
    trials = simulate_sweep(tmp_path, spec, lambda point: point["model.width"], should_diverge)
    assert sum(trial.state == "diverged" for trial in trials[20:]) < 15


def test_grid_search_runs_each_point_once(tmp_path):
    fixed_overrides = ("optimizer.learning_rate=0.1", "model.activation=relu", "train.stop_epoch=2")
    spec = build_sweep_spec(tmp_path, "sweep.sampler=grid", "optimizer=adam,sgd", *fixed_overrides)
    configs = [trial.config for trial in simulate_sweep(tmp_path, spec, lambda _: 1)]
    points = sorted((config.optimizer.name, config.model.width) for config in configs)
    assert points == [(name, width) for name in ("adam", "sgd") for width in (32, 64, 128, 256, 512)]


def test_claimed_trial_is_not_claimed_by_another_worker(tmp_path):
    study = SweepStudy(Store(tmp_path), build_sweep_spec(tmp_path, "sweep.window=2"))
    study.set_budget(2)
    with study.claim_trial() as first_trial, study.claim_trial() as second_trial:
        assert (first_trial.record.number, second_trial.record.number) == (0, 1)


def test_finished_sweep_ranks_its_stored_winner_first(tmp_path):
    """Format 1 selected the winner over several splits, so it need not have the best score on the first."""
    spec = build_sweep_spec(tmp_path)
    fields = {"name": "", "experiment": "", "config": spec.base_config, "state": "complete"}
    trials = [
        TrialRecord(key=spec.get_trial_key(number), number=number, metrics={"final/val_loss": number}, **fields)
        for number in range(3)
    ]
    ranking = Ranking(Store(tmp_path), spec, trials, {}, trials[2].key)
    assert [trial.number for trial in ranking.top_trials] == [2, 0, 1]
