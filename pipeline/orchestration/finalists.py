"""Repeated validation for `confirm`: retraining a sweep's top trials on new seeds and validation splits."""

from pipeline.errors import DensesweepError
from pipeline.orchestration.job_scheduler import JobScheduler
from pipeline.run import PreparedData
from pipeline.search.fitted_preprocessing import get_finalist_preprocessing
from pipeline.search.ranking import Ranking
from pipeline.search.sweep_spec import SweepSpec
from pipeline.stages.prepare import get_prepared_directory
from pipeline.store.record_types import FinalistRecord, TrialRecord
from pipeline.store.store import Store
from pipeline.system.files import remove_path

_MAX_RETAINED_BYTES = 50e6  # of one repeat's prepared arrays


def train_finalists(scheduler: JobScheduler, spec: SweepSpec, trial_count: int, repeat_count: int) -> None:
    """Train each of the best `trial_count` trials of `spec` `repeat_count` times, skipping repeats that are stored.

    With a split by time, only the seed varies. Raises DensesweepError if no trial is complete or any repeat fails.
    """
    store = scheduler.session.store
    ranking = Ranking.from_store(store, spec.parent_id)
    if not ranking.best_trial:
        raise DensesweepError(f"The sweep {spec.name} has no complete trial to confirm.")
    if ranking.confirmation:  # or new finalists would lack repeats that the winner has
        repeat_count = max(repeat_count, len(ranking.confirmation.winner.scores))

    current_paths = scheduler.config.data.model_dump(include={"path", "test_path"})
    base_data = spec.base_config.data.model_copy(update=current_paths)
    trials, preprocessing = ranking.ranked_trials[:trial_count], get_finalist_preprocessing(spec)
    records: list[FinalistRecord] = []
    prepared_splits: list[PreparedData] = []
    for repeat_index in range(spec.first_repeat_index, spec.first_repeat_index + repeat_count):
        stored_runs = [ranking.finalist_runs.get(spec.get_finalist_key(trial, repeat_index)) for trial in trials]
        if all(run and run.state != "failed" for run in stored_runs):
            continue
        if not spec.has_time_split:
            data_config = base_data.model_copy(update={"fold": base_data.fold + repeat_index})
            prepared_splits.append(scheduler.load_data(data_config, preprocessing, log_overview=False))
        elif not prepared_splits:  # another fold would validate on an earlier period, and train on fewer rows
            prepared_splits.append(scheduler.load_data(base_data, preprocessing, log_overview=False))
        records += [_build_finalist_record(spec, trial, repeat_index, prepared_splits[-1]) for trial in trials]
    if not records:
        return
    records.sort(key=lambda record: record.trial_key)  # so that consecutive runs reuse one compiled graph
    runs = scheduler.train_runs(records, prepared_splits[0], spec.metric, "finalists")
    if failed_runs := [run for run in runs if run.state == "failed"]:
        raise DensesweepError(
            f"{len(failed_runs)} of {len(runs)} runs failed. The others are kept: run the same command to retry. "
            f"The last failure, in {failed_runs[-1].name}: {failed_runs[-1].error}"
        )
    _remove_large_splits(store, prepared_splits)


def _build_finalist_record(
    spec: SweepSpec, trial: TrialRecord, repeat_index: int, prepared: PreparedData
) -> FinalistRecord:
    """Return a queued record that trains `trial` on `prepared`, with a seed derived from `repeat_index`."""
    seed = (trial.config.seed + 1000 * repeat_index) % 2**31
    config = trial.config.model_copy(update={"data": prepared.data_config, "seed": seed})
    if spec.metric == "balanced_accuracy":  # this repeat's split may fall just below the threshold for class imbalance
        config = config.replace_keys(train={"metric": spec.metric})
    return FinalistRecord(
        key=spec.get_finalist_key(trial, repeat_index),
        name=f"repeat {repeat_index} of {trial.name_without_seed}",
        experiment=trial.experiment,
        config=config,
        trial_key=trial.key,
        repeat_index=repeat_index,
    )


def _remove_large_splits(store: Store, prepared_splits: list[PreparedData]) -> None:
    """Remove each large element of `prepared_splits`, a full copy of the data, unless a sweep or run uses it."""
    directories = {
        prepared.dataset.directory for prepared in prepared_splits if prepared.dataset.size_bytes > _MAX_RETAINED_BYTES
    }
    if directories:
        used_directories = {
            get_prepared_directory(record.config.data, store) for record in store.records.load_top_level()
        }
        for directory in directories - used_directories:
            remove_path(directory)
