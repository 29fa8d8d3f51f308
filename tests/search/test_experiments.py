"""Grid search, seeds as replicates, conditional hyperparameters, and the limit on the parameter count."""

import collections
from types import SimpleNamespace

import pytest

from pipeline.errors import InputError
from pipeline.report.chart_data import find_pareto_frontier
from pipeline.search import result_tables
from pipeline.search.ranking import Ranking
from pipeline.search.sampling import require_feasible_point
from pipeline.store.store import Store
from pipeline.training import auto_config
from tests.search.support import build_sweep_spec, simulate_sweep
from tests.support import prepare_config_and_dataset

FIXED_OVERRIDES = ("optimizer.learning_rate=0.01", "train.stop_epoch=3")
GRID_OVERRIDES = ("sweep.sampler=grid", *FIXED_OVERRIDES)


@pytest.mark.parametrize(
    ("overrides", "expected"), [([], (60, "none")), (["sweep.trials=40", "sweep.pruner=asha"], (40, "asha"))]
)
def test_grid_is_exhaustive_and_unpruned_unless_overridden(tmp_path, overrides, expected):
    sweep_config = build_sweep_spec(tmp_path, *GRID_OVERRIDES, "seed=0,1,2", *overrides).sweep_config
    assert (sweep_config.trials, sweep_config.pruner) == expected


def test_configurations_are_ranked_by_mean_over_seeds_not_by_best_seed(tmp_path):
    losses_by_width = {8: [0.5, 0.4, 0.6], 16: [0.9, 0.1, 0.8], 32: [0.2, 0.2, 0.2]}
    spec = build_sweep_spec(tmp_path, *GRID_OVERRIDES, "model.activation=relu", "model.width=8,16,32", "seed=0,1,2")
    records = simulate_sweep(
        tmp_path,
        spec,
        lambda point: losses_by_width[point["model.width"]][point["seed"]] - 1 / 3,
        should_diverge=lambda point: point == {"model.width": 32, "seed": 2},
    )
    ranking = Ranking(Store(tmp_path), spec, records, {})
    assert ranking.best_trial.params == {"model.width": 8, "seed": 0}
    table = result_tables.build_replicate_table(ranking)
    assert table[["model.width", "count"]].to_numpy().tolist() == [[8, 3], [16, 3], [32, 2]]
    assert table.loc[0, ["final/val_loss_mean", "final/val_loss_std"]].tolist() == pytest.approx([0.5, 0.1])
    assert [trial.params["model.width"] for trial in ranking.find_tied_trials()] == [16, 32]


def test_sampled_configuration_is_trained_with_every_seed(tmp_path):
    spec = build_sweep_spec(tmp_path, "seed=3,4", "sweep.trials=30", "train.stop_epoch=2", "sweep.window=3")
    seeds_by_configuration = collections.defaultdict(list)
    for record in simulate_sweep(tmp_path, spec, lambda point: point["optimizer.learning_rate"]):
        seeds_by_configuration[str(record.params | {"seed": None})].append(record.config.seed)
    assert list(seeds_by_configuration.values()) == [[3, 4]] * 15
    with pytest.raises(InputError, match="every seed"):
        build_sweep_spec(tmp_path, "seed=range(0,1000)")


def test_conditional_hyperparameter_is_sampled_only_where_active(tmp_path):
    space = ("model.depth=0,1", "model.width=8,16", "model.activation=relu,leaky_relu", "model.slope=0.1,0.3")
    grid_points = build_sweep_spec(tmp_path, *GRID_OVERRIDES, *space).grid_points
    assert grid_points.count({"model.depth": 0}) == 1
    assert len(grid_points) == 1 + 2 * (1 + 2)
    tpe_spec = build_sweep_spec(tmp_path, *FIXED_OVERRIDES, *space, "sweep.trials=25")
    assert all(record.params in grid_points for record in simulate_sweep(tmp_path, tpe_spec, lambda _: 1))
    interpolated_spec = build_sweep_spec(tmp_path, *GRID_OVERRIDES, *space, "train.batch_size=${model.width}")
    assert len(interpolated_spec.grid_points) == 2 + 2 * (1 + 2)


def test_max_parameters_excludes_larger_networks(tmp_path):
    limit_override = "sweep.max_parameters=4810"  # layers of 64, 64 and 10 units
    spec = build_sweep_spec(tmp_path, limit_override, "train.stop_epoch=2", "sweep.trials=25")
    records = simulate_sweep(tmp_path, spec, lambda point: 1 / point["model.width"])
    assert {record.config.model.width for record in records} == {32, 64}
    assert build_sweep_spec(tmp_path, *GRID_OVERRIDES, limit_override).sweep_config.trials == 2 * 4
    with pytest.raises(InputError, match="No network"):
        build_sweep_spec(tmp_path, *GRID_OVERRIDES, "sweep.max_parameters=100")
    with pytest.raises(InputError, match="No network"):
        require_feasible_point(build_sweep_spec(tmp_path, "sweep.max_parameters=100"))


@pytest.mark.parametrize("overrides", [[], ["model=table", "model.batch_norm=true", "data.folds=2"]])
def test_predicted_parameter_count_equals_that_of_the_keras_model(tmp_path, overrides):
    from pipeline.models.builder import build_model

    rows = [f"{20 + i * 7 % 53},{i * 13 % 97 / 4},{'abc'[i % 3]},{('no', 'yes')[i % 5 < 2]}" for i in range(200)]
    (tmp_path / "t.csv").write_text("\n".join(["age,fee,tier,churned", *rows]))
    data_overrides = ("data=table", f"data.path={tmp_path}/t.csv", "data.target=churned")
    config, dataset = prepare_config_and_dataset(tmp_path, *data_overrides, *overrides)
    assert auto_config.count_parameters(config, dataset.info) == build_model(config, dataset.info).count_params()


def test_pareto_frontier_omits_trials_beaten_by_one_that_is_no_larger():
    ranked_trials = [SimpleNamespace(parameter_count=count) for count in (50, 90, 20, 20, 30, 10)]
    assert [trial.parameter_count for trial in find_pareto_frontier(ranked_trials)] == [10, 20, 50]
