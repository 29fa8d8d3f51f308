"""No configuration is trained twice, and a sweep ends when its search space is exhausted."""

import pytest

from pipeline.search.point_selection import PointSelector
from pipeline.search.sampling import sample_points
from pipeline.search.study import SweepStudy
from pipeline.search.sweep_spec import TrialSummary
from pipeline.store.store import Store
from tests.search.support import build_sweep_spec, simulate_parallel_sweep, simulate_sweep, summarize_trials
from tests.support import run_cli

BASE_OVERRIDES = ("model.activation=relu", "optimizer.learning_rate=0.01", "train.stop_epoch=2", "sweep.trials=40")


def build_small_spec(store_directory, *overrides):
    """Return the spec for `overrides`, and for those `BASE_OVERRIDES` whose keys they do not set."""
    keys = {override.partition("=")[0] for override in overrides}
    base_overrides = [override for override in BASE_OVERRIDES if override.partition("=")[0] not in keys]
    return build_sweep_spec(store_directory, *base_overrides, *overrides)


def get_points(records):
    return [record.params for record in records]


@pytest.mark.parametrize(
    ("overrides", "trial_count"),
    [
        (["model.width=8,16,32", "sweep.sampler=random"], 3),
        (["model.width=8,16,32", "model.dropout=range(0,0.5,0.1)"], 15),
        (["model.width=8,16", "seed=3,4,5"], 6),
        (["model.width=8", "seed=3,4"], 2),
        (["model.width=8,16", "model.depth=0,1", "model.activation=relu,leaky_relu", "model.slope=0.1,0.3"], 7),
        (["model.width=8", "optimizer=adam,sgd", "optimizer.momentum=0.5,0.9"], 3),
        (["model.width=8,16,512", "sweep.max_parameters=2000"], 2),
        (["model.width=8", "train.batch_size=auto,32,2000,4000"], 2),  # auto is 32, and there are 1,294 rows
    ],
)
def test_sweep_ends_after_one_trial_per_configuration_of_a_finite_space(tmp_path, overrides, trial_count):
    records = simulate_sweep(tmp_path, build_small_spec(tmp_path, *overrides), lambda _: 1)
    assert len(records) == len({record.config.model_dump_json() for record in records}) == trial_count


def test_discrete_configuration_is_not_repeated_in_an_infinite_space(tmp_path):
    space = ("model.width=8", "model.depth=0,1", "model.dropout=interval(0,0.5)")
    spec = build_small_spec(tmp_path, *space, "sweep.trials=12")
    points = get_points(simulate_sweep(tmp_path, spec, lambda point: point["model.depth"]))
    assert (len(points), points.count({"model.depth": 0})) == (12, 1)


def test_enumeration_finds_configurations_that_the_sampler_misses(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.search.sampling._MAX_SAMPLE_ATTEMPTS", 1)
    monkeypatch.setattr("pipeline.search.configuration_index._RANDOM_PROBE_COUNT", 1)
    spec = build_small_spec(tmp_path, "model.width=range(1,5)", "model.depth=0,1,2", "sweep.sampler=random")
    points = get_points(simulate_sweep(tmp_path, spec, lambda _: 1))
    expected = [(0, 0), *((depth, width) for depth in (1, 2) for width in range(1, 5))]
    assert sorted((point["model.depth"], point.get("model.width", 0)) for point in points) == expected


def test_starting_points_that_are_equal_within_the_space_are_tried_once(tmp_path):
    spec = build_small_spec(tmp_path, "model.width=8,16,32")
    starting_points = [{"model.width": width, "model.depth": depth} for width, depth in ((32, 1), (32, 2), (8, 1))]
    spec = spec.model_copy(update={"sweep_config": spec.sweep_config.model_copy(update={"start": starting_points})})
    widths = [point["model.width"] for point in get_points(simulate_sweep(tmp_path, spec, lambda _: 1))]
    assert (widths[0], sorted(widths)) == (32, [8, 16, 32])


def test_parallel_workers_with_kills_produce_the_distinct_trials_of_one_worker(tmp_path):
    space = ("model.width=8,16,32,64", "optimizer.learning_rate=0.1,0.01,0.001,0.0001", "train.stop_epoch=8")
    spec = build_small_spec(tmp_path, *space, "sweep.window=4")
    expected = summarize_trials(simulate_parallel_sweep(tmp_path / "serial", spec, worker_count=1, seed=0))
    assert len(expected) == len({point for _, point, *_ in expected}) == 16
    assert summarize_trials(simulate_parallel_sweep(tmp_path / "parallel", spec, worker_count=4, seed=1)) == expected


def test_format_2_duplicates_are_rerun_and_resume_adds_only_untried_configurations(tmp_path, monkeypatch):
    def select_first_candidate(selector, number, window):
        return next(sample_points(selector.spec, number, selector.storage.create_history_view(number, window)[0]))

    spec = build_small_spec(tmp_path, "model.width=8,16,32", "sweep.trials=3")
    with monkeypatch.context() as patch:
        patch.setattr(PointSelector, "select_point", select_first_candidate)
        records = simulate_sweep(tmp_path, spec, lambda _: 1)
    assert [record.config.model.width for record in records] == [16, 32, 32]  # as format 2's release samples them

    original_trials = [TrialSummary.model_validate(record, from_attributes=True) for record in records]
    rerun_spec = spec.model_copy(update={"original_trials": original_trials})
    assert get_points(simulate_sweep(tmp_path / "rerun", rerun_spec, lambda _: 1)) == get_points(records)
    resumed_records = simulate_sweep(tmp_path, build_small_spec(tmp_path, "model.width=8,16,32"), lambda _: 1)
    assert get_points(resumed_records) == [{"model.width": 8}]
    assert SweepStudy(Store(tmp_path), spec).point_selector.is_exhausted()


def test_sweep_command_reports_an_exhausted_space(store, stub_trainer):
    result = run_cli("sweep", *BASE_OVERRIDES, "model.width=8,16", "data.folds=1", "launcher=inline", store=store)
    assert "ended after 2 trial(s): the space is exhausted" in result.stderr
    assert "Search further" not in result.stdout
