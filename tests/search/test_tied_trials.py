"""Ties between trials of a single seed, which are decided by a paired test over the validation rows."""

import numpy as np
import pytest

from pipeline.evaluation.result import SAMPLES_FILENAME
from pipeline.search.ranking import Ranking
from pipeline.store.store import Store
from tests.search.support import build_sweep_spec, simulate_sweep


@pytest.mark.parametrize(("metric", "worse_sign"), [("loss", 1), ("accuracy", -1)])
def test_only_trials_that_are_not_significantly_worse_tie_with_the_best(tmp_path, metric, worse_sign):
    store = Store(tmp_path)
    trials = simulate_sweep(tmp_path, build_sweep_spec(tmp_path, "sweep.trials=3", "train.stop_epoch=1"), lambda _: 1)
    # The standard error of the paired differences is 0.01, so their z-scores are 0.5 and 10.
    noise = np.tile([0.1, -0.1], 50)
    for trial, differences in zip(trials, [0 * noise, noise + 0.005, noise + 0.1], strict=True):
        row_scores = 0.5 + worse_sign * differences
        trial.metrics[f"final/val_{metric}"] = row_scores.mean()
        (run_directory := store.paths.get_run_directory(trial.key)).mkdir(parents=True, exist_ok=True)
        np.savez(run_directory / SAMPLES_FILENAME, **{f"val_{metric}": row_scores})
    ranking = Ranking(store, build_sweep_spec(tmp_path, f"sweep.metric={metric}"), trials, {})
    assert [trial.number for trial in ranking.find_tied_trials()] == [1]
