"""`confirm`: the splits and the metric of a sweep's finalists."""

import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.search.sweep_spec import SweepSpec
from pipeline.store.record_types import FinalistRecord, RunKey
from pipeline.store.store import Store
from tests.support import prepare_config_and_dataset

pytestmark = pytest.mark.usefixtures("stub_trainer")


def test_repeats_keep_a_time_split_and_format_2_repeats_are_reported_as_earlier_periods(store):
    rng, store_override = np.random.default_rng(0), f"store.dir={store}"
    frame = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=200), "x": rng.normal(size=200)})
    frame["y"] = frame["x"] + rng.normal(size=200)
    overrides = ("model=dense", "data.time=day", "sweep.trials=1", "model.width=8", "train.stop_epoch=1")
    pipeline.sweep(*overrides, "launcher=inline", store_override, data=frame, target="y", quiet=True)
    records = Store(store).records
    (parent_id,) = records.list_parent_ids()
    (trial,), spec = records.load_trials(parent_id), SweepSpec.from_store(Store(store), parent_id)
    for index in (4, 5):  # as format 2 stored them
        fields = trial.model_dump(include={"name", "experiment", "state", "metrics", "curves", "epoch_end_times"})
        config, key = trial.config.replace_keys(data={"fold": index}), RunKey(parent_id, f"finalist-00000-{index:03}")
        records.save(FinalistRecord(key=key, config=config, trial_key=trial.key, repeat_index=index, **fields))
    verdict = pipeline.load_sweep("best", store_override).confirmation.verdict
    assert "earlier validation periods, each with fewer" in verdict

    result = pipeline.confirm("best", store_override, "launcher=inline", repeats=2, quiet=True)
    assert "On 2 fresh seeds, all on the sweep's own training and validation rows" in result.confirmation.verdict
    assert "<h2>Finalists retrained on new seeds</h2>" in result.report.read_text()
    repeats = [records.load(spec.get_finalist_key(trial, index)) for index in (4, 5)]
    assert len({run.weights_sha256 for run in (trial, *repeats)}) == 3
    assert result.confirmation.winner.scores == [run.get_score("val", result.metric) for run in repeats]
    for run in (trial, *repeats):  # 200 rows, less 20% for the test and then 10% for validation
        assert "144 training rows" in (Store(store).paths.get_run_directory(run.key) / "summary.txt").read_text()


def test_finalists_keep_balanced_accuracy_on_a_split_just_below_the_imbalance_threshold(store, tmp_path):
    y = np.repeat([0, 1], [180, 60])
    np.savez(tmp_path / "x.npz", x=np.random.default_rng(0).normal(size=(240, 3)) + y[:, None], y=y)
    data_overrides = ("data=npz", f"data.path={tmp_path}/x.npz")
    datasets = [prepare_config_and_dataset(store, *data_overrides, f"data.fold={fold}")[1] for fold in (0, 2)]
    assert [dataset.info.target.is_imbalanced for dataset in datasets] == [True, False]
    overrides = ("sweep.trials=2", "data.folds=1", "model.width=8", "model.activation=relu", "train.stop_epoch=2")
    location = (f"store.dir={store}", "launcher=inline")
    assert pipeline.sweep(*data_overrides, *overrides, *location, quiet=True).metric == "balanced_accuracy"
    result = pipeline.confirm("best", *location, top=1, repeats=10, quiet=True)
    assert all(0 < score <= 1 for score in result.confirmation.winner.scores)
