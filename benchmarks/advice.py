"""Measure whether advice helps: apply each suggestion of a sweep's report or a run's findings, and compare test losses.

usage: python -m benchmarks.advice RESULTS.csv [SEED ...]

The advice rules were tuned on seeds 0 to 2, so the default seeds are 3 to 5. Results are appended to RESULTS.csv, and
cases that it already contains are skipped.
"""

import contextlib
import itertools
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets

import pipeline
from pipeline.errors import DensesweepError
from pipeline.evaluation.metric_keys import format_score_key
from pipeline.report.advice import generate_advice
from pipeline.search.ranking import Ranking
from pipeline.store.paths import compute_sweep_id
from pipeline.store.store import Store

TEST_LOSS_KEY = format_score_key("test", "loss")
SWEEP_VARIANTS = {
    "default": [],
    "small": ["model.width=4,8,16", "train.stop_epoch=range(2,7)"],
    "slow": ["optimizer.learning_rate=tag(log,interval(1e-5,5e-4))"],
    "fast": ["optimizer=sgd", "optimizer.learning_rate=tag(log,interval(0.2,100))"],
}
RUN_VARIANTS = {
    "fast": ["optimizer=adam", "optimizer.learning_rate=0.3"],
    "saturated": ["optimizer=adam", "optimizer.learning_rate=0.3", "model.activation=tanh"],
    "default": [],
    "long": ["train.stop_epoch=60", "model.width=256", "optimizer.learning_rate=0.01", "train.keep=last"],
}
# These two patterns parse the findings of pipeline/evaluation/diagnosis.py.
OVERRIDE_PATTERN = re.compile(r"[a-z]+\.\w+=[\w.+-]*\w")
SUBJECT_END_PATTERN = re.compile(r"[:,]| after| at ")  # the text before it is the same for every run


def write_datasets(directory):
    """Write data files to `directory`, and return overrides by dataset name. Arrays use one fold, and tables two."""
    x, y = datasets.make_friedman1(3000, noise=1, random_state=0)
    np.savez(directory / "friedman.npz", x=x, y=y)
    x, y = datasets.make_classification(2000, 20, n_informative=8, n_classes=3, flip_y=0.05, random_state=0)
    pd.DataFrame(x).add_prefix("x").assign(target=y).to_csv(directory / "clusters.csv", index=False)
    datasets.load_breast_cancer(as_frame=True).frame.to_csv(directory / "cancer.csv", index=False)
    table_overrides = ["data=table", "data.target=target", "data.folds=2", "data.test_fraction=0.4"]
    return {
        "digits": ["data.folds=1"],
        "friedman": ["data=npz", f"data.path={directory}/friedman.npz", "data.folds=1", "data.test_fraction=0.5"],
        "clusters": [*table_overrides, f"data.path={directory}/clusters.csv"],
        "cancer": [*table_overrides, f"data.path={directory}/cancer.csv"],
    }


def measure_sweep_advice(overrides, store_directory):
    """Sweep with `overrides`, and yield the kind of each suggestion and the test loss ratio after applying it."""
    baseline = pipeline.sweep(*overrides, quiet=True)
    ranking = Ranking.from_store(Store(store_directory), compute_sweep_id(baseline.sweep))
    dimensions = ranking.spec.space.dimensions
    for advice in generate_advice(dimensions, ranking.trials, ranking.best_trial, ranking.find_tied_trials()):
        result = pipeline.sweep(*overrides, *(f"{key}={value}" for key, value in advice.overrides.items()), quiet=True)
        yield f"sweep: {advice.kind}", result.best.metrics[TEST_LOSS_KEY] / baseline.best.metrics[TEST_LOSS_KEY]


def measure_run_advice(overrides, _store_directory):
    """Train with `overrides`, and yield the kind of each suggestion and the test loss ratio after applying it."""
    baseline = pipeline.train(*overrides, quiet=True)
    for finding in baseline.findings:
        subject = " ".join(SUBJECT_END_PATTERN.split(finding)[0].split())
        for suggested_override in OVERRIDE_PATTERN.findall(finding):
            result = pipeline.train(*overrides, suggested_override, quiet=True)
            kind = f"run: {subject}: {suggested_override.partition('=')[0]}"
            yield kind, result.metrics[TEST_LOSS_KEY] / baseline.metrics[TEST_LOSS_KEY]


def print_summary(results):
    """Print statistics of the log test loss ratio for each kind of advice in the data frame `results`."""
    log_ratios = np.log(results["ratio"]).groupby(results["kind"])
    summary = log_ratios.agg(["size", "mean", "sem", lambda values: (values < 0).sum()])
    print(summary.set_axis(["cases", "mean log ratio", "standard error", "improved"], axis=1).round(3))


def main(results_path, *seeds):
    if not (results_path := Path(results_path)).exists():
        results_path.write_text("case,kind,ratio\n")
    finished_cases = set(pd.read_csv(results_path)["case"])
    # The labels are stored in the `case` column, so changing one would rerun its cases.
    scenarios = [
        (f"{label} {variant}", measure_advice, variant_overrides)
        for label, measure_advice, variants in (
            ("after_a_sweep", measure_sweep_advice, SWEEP_VARIANTS),
            ("after_a_run", measure_run_advice, RUN_VARIANTS),
        )
        for variant, variant_overrides in variants.items()
    ]
    with tempfile.TemporaryDirectory() as directory:
        cases = itertools.product(seeds or (3, 4, 5), write_datasets(Path(directory)).items(), scenarios)
        for case_index, (seed, (dataset_name, data_overrides), scenario) in enumerate(cases):
            label, measure_advice, variant_overrides = scenario
            if (case := f"{dataset_name} {label} {seed}") in finished_cases:
                continue
            store_directory = Path(directory, str(case_index))
            overrides = [*data_overrides, *variant_overrides, f"seed={seed}", f"data.split_seed={seed}"]
            overrides += [f"store.dir={store_directory}", "launcher.workers=1"]
            rows = []
            with contextlib.suppress(DensesweepError):  # training failed, so there is no loss to compare
                rows += measure_advice(overrides, store_directory)
            rows = rows or [("none", 1.0)]
            pd.DataFrame([(case, *row) for row in rows]).to_csv(results_path, mode="a", header=False, index=False)
    print_summary(pd.read_csv(results_path))


if __name__ == "__main__":
    main(*sys.argv[1:])
