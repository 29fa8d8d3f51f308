"""Measure the coverage of prediction intervals, or the gain of a warm start from an earlier sweep, on a table suite.

usage: python -m benchmarks.next_month intervals|start_from SUITE [TABLE ...] [key=value ...]

benchmarks/tables.py describes SUITE.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import pipeline
from benchmarks.table_peers import split_table
from pipeline.evaluation.metric_keys import format_score_key

COVERAGE_LEVELS = (0.8, 0.9, 0.95)
TRIAL_COUNT = 24


def measure_interval_coverage(table, target, task, *overrides):
    """Return, by nominal level, the fraction of test rows whose `target` is inside the default run's interval.

    The first of `overrides` must set store.dir. Return None unless `task` is "regression".
    """
    if task != "regression":
        return None
    train_rows, test_rows = split_table(table, target, task)
    run = pipeline.train(*overrides, "data.task=regression", data=train_rows, target=target, quiet=True)
    model = pipeline.load_model(run.run_id, overrides[0])
    predictions_by_level = {level: model.predict(test_rows, interval=level) for level in COVERAGE_LEVELS}
    return {
        level: test_rows[target].between(predictions["lower"], predictions["upper"]).mean()
        for level, predictions in predictions_by_level.items()
    }


def measure_warm_start(table, target, task, *overrides):
    """Return the losses of a cold and a warm start with a third of the trials, relative to a full sweep's.

    `table` is split into two disjoint "months". The warm start uses a sweep on the first, and the three compared
    sweeps run on the second. The seed is the month's index.
    """
    rows = table.sample(min(len(table), 4000), random_state=0)
    task_override = f"data.task={'regression' if task == 'regression' else 'classification'}"
    common_overrides = (*overrides, "sweep.metric=loss", task_override)

    def run_sweep(month_index, trial_count, *extra_overrides):
        sweep_overrides = (*common_overrides, f"seed={month_index}", f"sweep.trials={trial_count}", *extra_overrides)
        return pipeline.sweep(*sweep_overrides, data=rows[month_index::2], target=target, quiet=True)

    earlier_sweep_name = run_sweep(0, TRIAL_COUNT).sweep
    cold_metrics = run_sweep(1, TRIAL_COUNT // 3).best.metrics
    full_metrics = run_sweep(1, TRIAL_COUNT).best.metrics
    warm_metrics = run_sweep(1, TRIAL_COUNT // 3, f"sweep.start_from={earlier_sweep_name}").best.metrics
    loss_keys = {split: format_score_key(split, "loss") for split in ("val", "test")}
    return {
        f"{split}, {start} start": metrics[loss_key] / full_metrics[loss_key]
        for split, loss_key in loss_keys.items()
        for start, metrics in {"cold": cold_metrics, "warm": warm_metrics}.items()
    }


def main():
    measure_table = {"intervals": measure_interval_coverage, "start_from": measure_warm_start}[sys.argv[1]]
    suite_directory = Path(sys.argv[2])
    table_names = [argument for argument in sys.argv[3:] if "=" not in argument]
    overrides = [argument for argument in sys.argv[3:] if "=" in argument]
    suite, results = pd.read_csv(suite_directory / "suite.csv").set_index("name"), []
    for table_name, metadata in suite.loc[table_names or suite.index].iterrows():
        table = pd.read_csv(suite_directory / f"{table_name}.csv.gz")
        with tempfile.TemporaryDirectory() as store_directory:
            store_override = f"store.dir={store_directory}"
            if result := measure_table(table, metadata["target"], metadata["task"], store_override, *overrides):
                results.append(result)
                print(table_name, {key: round(float(value), 3) for key, value in result.items()}, flush=True)
    print("geometric mean", np.exp(np.log(pd.DataFrame(results)).mean()).round(3).to_dict())


if __name__ == "__main__":
    main()
