"""The five stages of a run, in order. `train`, a sweep's trials, `confirm` and `rerun` all execute them here."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pipeline.config.schema import READER_VERSION, DataConfig
from pipeline.data.dataset import Dataset
from pipeline.errors import redact_credentials
from pipeline.evaluation.diagnosis import diagnose_run
from pipeline.evaluation.metric_keys import THRESHOLD_KEY, flatten_scores
from pipeline.evaluation.result import EVALUATION_FILENAME, OUTPUTS_FILENAME, SAMPLES_FILENAME
from pipeline.models.boosting_baseline import evaluate_boosting_baseline
from pipeline.serving.features import Preprocessing
from pipeline.serving.prediction_intervals import RESIDUALS_FILENAME
from pipeline.serving.predictor import KERAS_MODEL_FILENAME, PREPROCESSING_FILENAME
from pipeline.serving.stored_code import MODEL_MODULES_FILENAME, MODEL_SOURCE_FILENAME
from pipeline.stages.download import MissingDataError, download_data
from pipeline.stages.prepare import get_prepared_directory, open_cached_dataset, prepare_data
from pipeline.stages.train import train_run
from pipeline.store.environment import ENVIRONMENT_FILENAME, describe_environment
from pipeline.store.record_types import BaselineRecord, Record, RunRecord, RunState
from pipeline.store.run_manifest import RunFingerprint, RunManifest
from pipeline.store.store import Store
from pipeline.store.user_code import load_user_code
from pipeline.system.files import hash_file, write_text_atomically
from pipeline.training.ensemble_training import train_ensemble
from pipeline.training.row_sampling import get_fold_row_indices
from pipeline.training.trial_callback import TrialCallback

_SUMMARY_FILENAME = "summary.txt"
_CHECKSUMMED_FILENAMES = (
    KERAS_MODEL_FILENAME,
    MODEL_SOURCE_FILENAME,
    MODEL_MODULES_FILENAME,
    PREPROCESSING_FILENAME,
    EVALUATION_FILENAME,
    SAMPLES_FILENAME,
    OUTPUTS_FILENAME,
    RESIDUALS_FILENAME,
    _SUMMARY_FILENAME,
)


@dataclass(frozen=True)
class PreparedData:
    """The result of the download and prepare stages."""

    data_config: DataConfig  # with the data's hash filled in
    dataset: Dataset
    stage_seconds: dict[str, float]


def load_data(
    data_config: DataConfig,
    store: Store,
    stored_preprocessing: Preprocessing | None = None,
    log_message: Callable[[str], None] = lambda _: None,
) -> PreparedData:
    """Run stages 1 and 2, download and prepare, which a command does once for all its runs.

    `stored_preprocessing` was fitted to the same data by an earlier run, and is reused if the arrays must be rebuilt.
    """
    stage_seconds: dict[str, float] = {}
    if not stored_preprocessing:
        data_config, stored_preprocessing = _resolve_reader_version(data_config, store)
    data_config = store.locate_input(data_config)
    try:
        with _time_stage(stage_seconds, "download"):
            files = download_data(data_config)
    except MissingDataError as error:
        return _load_without_source(data_config, store, error)
    with _time_stage(stage_seconds, "prepare"):
        dataset = prepare_data(files, store, stored_preprocessing, log_message)
    return PreparedData(files.data_config, dataset, stage_seconds)


def execute_run(
    record: RunRecord,
    dataset: Dataset,
    store: Store,
    checkpoint_seconds: float,
    trial_callback: TrialCallback | None,
    send_heartbeat: Callable[[], None] = lambda: None,
) -> RunState:
    """Run stages 3 to 5: train, evaluate and plot. Fill in `record`, write its artifacts, and return its final state.

    A checkpoint is written every `checkpoint_seconds`, and `send_heartbeat` is called every epoch. `trial_callback` is
    None outside a sweep's trials.
    """
    # Imported late, since `stages.plot` imports Matplotlib.
    from pipeline.stages.evaluate import evaluate_model, format_run_summary
    from pipeline.stages.plot import plot_run

    def execute_member(member: RunRecord, member_store: Store) -> RunState:
        return execute_run(member, dataset, member_store, checkpoint_seconds, None, send_heartbeat)

    config, run_directory = record.config, store.paths.get_run_directory(record.key)
    if isinstance(record, BaselineRecord) and record.is_boosting:  # it has scores, but no artifacts
        with _time_stage(record.stage_seconds, "train"):
            record.metrics = evaluate_boosting_baseline(config, dataset, get_fold_row_indices(config, dataset))
        return "complete"

    load_user_code(config)  # before training, during which its files may be edited
    with _time_stage(record.stage_seconds, "train"):
        if config.ensemble:
            state, model, metrics = train_ensemble(record, dataset, store, execute_member)
        else:
            state, model, metrics = train_run(
                record, dataset, store, checkpoint_seconds, trial_callback, send_heartbeat
            )
    if not model:
        return state

    is_complete = state == "complete"
    with _time_stage(record.stage_seconds, "evaluate"):
        evaluation = evaluate_model(model, config, dataset, run_directory, is_complete=is_complete)
        record.metrics = flatten_scores(evaluation.scores) | metrics
        if evaluation.decision_threshold is not None:
            record.metrics[THRESHOLD_KEY] = evaluation.decision_threshold
        record.findings = diagnose_run(record.logged_config, record.curves, evaluation, is_complete=is_complete)
        summary = format_run_summary(model, config, dataset.info, evaluation, record.findings)
        write_text_atomically(run_directory / _SUMMARY_FILENAME, summary)

    with _time_stage(record.stage_seconds, "plot"):
        if record.kind == "run" or (is_complete and record.kind in ("trial", "finalist", "ensemble")):
            plot_run(record, run_directory, all_plots=record.kind == "run")
    return state


def persist_run(record: Record, store: Store) -> None:
    """Write the environment and the manifest that a rerun needs, and then `record`.

    The record is written last, so a finished record implies that all other files are complete.
    """
    run_directory = store.paths.get_run_directory(record.key)
    environment = describe_environment(record.config.runtime.device)
    environment_json = json.dumps(environment | {"data_sha256": record.config.data.sha256}, indent=1)
    write_text_atomically(run_directory / ENVIRONMENT_FILENAME, environment_json)
    fingerprint = None
    if isinstance(record, RunRecord) and record.is_finished:
        paths = [run_directory / filename for filename in _CHECKSUMMED_FILENAMES]
        record.checksums = {path.name: hash_file(path) for path in paths if path.exists()}
        fingerprint = RunFingerprint.from_record(record, environment)
    RunManifest(record.config, fingerprint).write_to_directory(run_directory)
    store.records.save(record)


def _resolve_reader_version(data_config: DataConfig, store: Store) -> tuple[DataConfig, Preprocessing | None]:
    """Return `data_config` and the preprocessing that `store` has for its older `reader`, or else upgrade `reader`."""
    is_outdated = data_config.reader != READER_VERSION
    if is_outdated and (info := Dataset.try_load_info(get_prepared_directory(data_config, store))):
        return data_config, info
    return data_config.model_copy(update={"reader": READER_VERSION}), None


def _load_without_source(data_config: DataConfig, store: Store, error: MissingDataError) -> PreparedData:
    """Return the prepared arrays for `data_config.sha256`, as in a copied store. Raise `error` if there are none."""
    if not (data_config.sha256 and get_prepared_directory(data_config, store).exists()):
        raise error
    data_config = data_config.model_copy(update={"path": data_config.path and redact_credentials(data_config.path)})
    return PreparedData(data_config, open_cached_dataset(data_config, store, str(error)), {"download": 0, "prepare": 0})


@contextmanager
def _time_stage(stage_seconds: dict[str, float], stage: str) -> Iterator[None]:
    """Store the block's duration in `stage_seconds[stage]`, unless it raises."""
    start_time = time.perf_counter()
    yield
    stage_seconds[stage] = time.perf_counter() - start_time
