"""Training with TensorFlow in the test's own process, on synthetic data."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.data.dataset import Dataset
from pipeline.run import execute_run
from pipeline.store.record_types import BaselineRecord, RunKey
from pipeline.store.store import Store
from tests.support import prepare_config_and_dataset


class ExecutedRun(NamedTuple):
    record: BaselineRecord
    directory: Path
    dataset: Dataset


def execute_test_run(store_directory, *overrides):
    """Train and evaluate one run under `overrides`. It is recorded as a baseline, for which nothing is plotted."""
    config, dataset = prepare_config_and_dataset(store_directory, *overrides)
    store = Store(store_directory)
    key = RunKey(f"run-{len(store.records.list_parent_ids())}")
    record = BaselineRecord(key=key, name="test", experiment="", config=config)
    record.state = execute_run(record, dataset, store, 60, None)
    store.records.save(record)
    return ExecutedRun(record, store.paths.get_run_directory(key), dataset)


def write_arrays(directory, x, y):
    """Write `x` and `y` to a file in `directory`, and return the overrides that select it."""
    np.savez(path := directory / "data.npz", x=x, y=y)
    return "data=npz", f"data.path={path}"


def write_synthetic_arrays(directory, compute_targets):
    """Write 400 rows of three normal inputs `x` with the targets `compute_targets(x)`, and return the overrides."""
    x = np.random.default_rng(0).normal(size=(400, 3))
    return write_arrays(directory, x, compute_targets(x))


def write_table(directory, frame):
    """Write `frame`, whose target is y, and return the overrides for a small `model=table` with three folds."""
    frame.to_csv(path := directory / "table.csv", index=False)
    model_overrides = ("model=table", "model.width=32", "model.depth=2", "train.stop_epoch=15")
    return "data=table", f"data.path={path}", "data.target=y", "data.folds=3", *model_overrides
