"""A sweep's results as data frames: one row per trial, or one per configuration, aggregated over its seeds."""

from collections.abc import Callable

import pandas as pd

from pipeline.config.search_space import SearchPoint
from pipeline.evaluation.metric_keys import FINAL_PREFIX
from pipeline.search.ranking import Ranking
from pipeline.store.record_types import RunKey


def build_trial_table(ranking: Ranking, get_run_id: Callable[[RunKey], str]) -> pd.DataFrame:
    """Return every trial's state, hyperparameters and metrics, indexed by number. Inactive hyperparameters are NaN."""
    trials = ranking.trials
    metadata = pd.DataFrame(
        [(trial.number, get_run_id(trial.key), trial.state, trial.epochs, trial.parameter_count) for trial in trials],
        columns=["number", "run_id", "state", "epochs", "model/parameters"],
    )
    hyperparameters = _build_hyperparameter_table(ranking, [trial.params for trial in trials])
    metrics = pd.DataFrame([trial.metrics for trial in trials])
    return pd.concat([metadata, hyperparameters, metrics], axis=1).set_index("number")


def build_replicate_table(ranking: Ranking) -> pd.DataFrame:
    """Return each configuration's mean scores and sample standard deviations over its complete trials, best first."""
    groups = [ranking.get_replicates(trial) for trial in ranking.ranked_trials]
    points = [trial.params for trial in ranking.ranked_trials]
    table = _build_hyperparameter_table(ranking, points).drop(columns="seed", errors="ignore")
    table["count"] = [len(group) for group in groups]
    metrics = pd.DataFrame([trial.metrics for group in groups for trial in group])
    scores = metrics.filter(regex=f"^{FINAL_PREFIX}(train|val|test)_")
    if scores.empty:
        return table
    statistics = scores.groupby(table.index.repeat(table["count"])).agg(["mean", "std"])
    return table.join(statistics.set_axis(["_".join(pair) for pair in statistics.columns], axis=1))


def _build_hyperparameter_table(ranking: Ranking, points: list[SearchPoint]) -> pd.DataFrame:
    """Return one row for each of `points`. A column with missing cells has dtype object, so integers stay integers."""
    keys = [key for key in ranking.spec.space.dimensions if any(key in point for point in points)]
    table = pd.DataFrame(points, columns=keys, dtype=object)
    return table.assign(**{key: table[key].infer_objects() for key in keys if not table[key].hasnans})
