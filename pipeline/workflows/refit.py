"""The `refit` command: training a run's hyperparameters on all rows, including the test rows."""

from dataclasses import replace

from pipeline.config.compose import ConfigRequest
from pipeline.orchestration.results import RunResult
from pipeline.orchestration.run_lookup import find_run
from pipeline.orchestration.session import Session, open_session
from pipeline.orchestration.single_rerun import rerun_single_run
from pipeline.store.record_types import RunRecord


def refit_run(run: str, request: ConfigRequest, trust_code: bool, quiet: bool) -> RunResult:
    """Rerun `run` without a test split.

    With cross-validation every row already trains some fold. A single split also gives up its validation rows.
    """
    with open_session(request.compose_store_config(strict=False), quiet) as session:
        fold_count = _find_fold_count(session, find_run(session, run), request)
    split_values = {
        "data.test_fraction": 0.0,
        **({"data.val_fraction": 0.0} if fold_count == 1 else {"data.folds": fold_count}),
    }
    overrides = replace(request.overrides, values=split_values | request.overrides.values)
    return rerun_single_run(run, replace(request, overrides=overrides), trust_code, quiet)


def _find_fold_count(session: Session, record: RunRecord, request: ConfigRequest) -> int:
    """Return what `data.folds` resolved to for `record`, from its prepared data, which is rebuilt if missing."""
    from pipeline.data.dataset import Dataset
    from pipeline.run import load_data
    from pipeline.search.fitted_preprocessing import load_run_preprocessing
    from pipeline.stages.prepare import get_prepared_directory

    store, data_config = session.store, record.config.data
    if data_info := Dataset.try_load_info(get_prepared_directory(data_config, store)):
        return data_info.fold_count
    paths = {key: request.overrides.literals.get(f"data.{key}") for key in ("path", "test_path")}
    data_config = data_config.model_copy(update={key: path for key, path in paths.items() if path})
    store.initialize_for_training()
    with store.locks.hold_usage_lock():
        prepared = load_data(data_config, store, load_run_preprocessing(store, record), session.display.log_message)
        return prepared.dataset.info.fold_count
