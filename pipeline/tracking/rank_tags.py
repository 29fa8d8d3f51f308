"""Marking a sweep's ranking on its MLflow runs: each run's rank, and a prefix on the winner's name."""

import math
import time
from collections.abc import Iterator

from mlflow import MlflowClient
from mlflow.entities import Metric, Run, RunTag

from pipeline.search.ranking import Ranking
from pipeline.store.record_types import RunKey
from pipeline.tracking import saved_views
from pipeline.tracking.run_data import RUN_NAME_TAG
from pipeline.tracking.tracking_target import TrackingTarget

WINNER_PREFIX = "★ winner: "


def update_rank_tags(
    client: MlflowClient, tracking_target: TrackingTarget, ranking: Ranking, experiment_id: str
) -> None:
    """Bring a sweep's MLflow runs in line with `ranking`, sending only changes.

    Set or delete the tags of the top five and of the Trials view, log each run's final rank and best-epoch score as
    metrics, and add or remove `WINNER_PREFIX` in run names.
    """
    get_run_id, objective = tracking_target.get_run_id, ranking.spec.metric
    sweep_run_id = get_run_id(RunKey(ranking.spec.parent_id))
    top_ranks = {get_run_id(trial.key): str(rank) for rank, trial in enumerate(ranking.top_trials, 1)}
    final_ranks = {get_run_id(key): rank for rank, key in enumerate(_list_ranked_keys(ranking), 1)}
    best_epoch_metric = saved_views.get_best_epoch_metric(ranking)
    scored_trials = (trial for trial in ranking.trials if math.isfinite(trial.get_score("val", objective)))
    scores = {get_run_id(trial.key): trial.get_score("val", objective) for trial in scored_trials}

    for run in _search_sweep_runs(client, experiment_id, sweep_run_id):
        run_id, current_tags = run.info.run_id, run.data.tags
        is_winner = final_ranks.get(run_id) == 1
        expected_tags = {  # None: the tag must be absent
            saved_views.TOP_RANK_TAG: top_ranks.get(run_id),
            saved_views.TRIALS_VIEW_TAG: sweep_run_id if is_winner or "trial.number" in current_tags else None,
            RUN_NAME_TAG: WINNER_PREFIX * is_winner + current_tags[RUN_NAME_TAG].removeprefix(WINNER_PREFIX),
        }
        for key, value in expected_tags.items():
            if value is None and key in current_tags:
                client.delete_tag(run_id, key)
        changed_tags = [
            RunTag(key, value) for key, value in expected_tags.items() if value not in (None, current_tags.get(key))
        ]
        expected_metrics = {saved_views.RANK_METRIC: final_ranks.get(run_id), best_epoch_metric: scores.get(run_id)}
        timestamp_ms = int(time.time() * 1000)  # of a metric's values at one step, MLflow shows the latest
        changed_metrics = [
            Metric(name, value, timestamp_ms, 0)
            for name, value in expected_metrics.items()
            if name and value not in (None, run.data.metrics.get(name))
        ]
        if changed_tags or changed_metrics:
            client.log_batch(run_id, changed_metrics, tags=changed_tags, synchronous=True)


def _list_ranked_keys(ranking: Ranking) -> list[RunKey]:
    """Return the keys of the winner and then of the ranked trials, with each configuration's seeds adjacent.

    The list is empty until the sweep has a winner, since every new trial would change the ranks.
    """
    if not ranking.winner_key or not (winner := ranking.best_run):
        return []
    trials = [run for trial in ranking.ranked_trials for run in (trial, *ranking.get_replicates(trial))]
    return list(dict.fromkeys([winner.key, *(trial.key for trial in trials)]))


def _search_sweep_runs(client: MlflowClient, experiment_id: str, sweep_run_id: str) -> Iterator[Run]:
    """Yield the MLflow runs of the trials and then of the ensembles of `sweep_run_id`."""
    for tag_key in ("mlflow.parentRunId", "ensemble_of"):
        page_token = None
        while True:
            page = client.search_runs([experiment_id], f"tags.`{tag_key}` = '{sweep_run_id}'", page_token=page_token)
            yield from page
            if not (page_token := page.token):
                break
