"""Resolving a command's RUN argument to a record."""

import re

from pipeline.errors import CorruptFileError, DensesweepError, InputError, redact_credentials, suggest_name
from pipeline.orchestration.repair import repair_corrupt_runs
from pipeline.orchestration.session import Session
from pipeline.store.paths import RECORD_FILENAME, compute_sweep_id
from pipeline.store.record_types import Record, RunKey, RunRecord, SweepRecord, parse_record
from pipeline.store.store import Store
from pipeline.system.files import write_atomically

_CREDENTIALS_HINT = "\nCheck MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN."
_RUN_ID_LENGTH = 32


def list_sweeps(store: Store) -> list[SweepRecord]:
    """Return the sweeps in `store`, sorted by when each was last started or resumed, the latest last."""
    return sorted(store.records.load_sweeps(), key=lambda record: record.resume_time)


def find_record(session: Session, name: str) -> Record:
    """Return the record for `name`: a run id or its prefix, a record's key, a sweep's name, or `best`.

    `best` is the latest sweep. A full run id that the store lacks is downloaded from an external MLflow.
    Raises InputError if no run or more than one matches.
    """
    store = session.store
    if name == "best":
        if not (sweeps := list_sweeps(store)):
            raise InputError(f"There is no sweep in {store.root} yet, so there is no `best`.")
        return sweeps[-1]
    if record := store.records.load(RunKey(compute_sweep_id(name))):
        return record
    if re.fullmatch(r"[\w-]+/[\w-]+", name, re.ASCII) and (record := store.records.load(RunKey.from_string(name))):
        return record
    if re.fullmatch("[0-9a-f]{3,32}", name):
        keys = [key for run_id, key in session.tracking_target.get_keys_by_run_id().items() if run_id.startswith(name)]
        if len(keys) > 1:
            raise InputError(f"{len(keys)} run ids start with {name}. Give a longer prefix.")
        if record := store.records.load(keys[0]) if keys else _download_run(session, name):
            return record
    hint = suggest_name(name, [sweep.name for sweep in list_sweeps(store)])
    list_command = session.tracking_target.format_command("list")
    raise InputError(
        f"There is no run or sweep {redact_credentials(name)} in {store.root}.{hint} `{list_command}` shows them."
    )


def find_run(session: Session, name: str) -> RunRecord:
    """Return the run for `name`, as in `find_record`. A sweep resolves to its winner, or its best trial so far."""
    record = find_record(session, name)
    if isinstance(record, RunRecord):
        return record
    if isinstance(record, SweepRecord) and record.is_finished and record.winner:
        if not (winner := session.store.records.load(record.winner, RunRecord)):
            raise CorruptFileError(
                session.store.paths.get_run_directory(record.winner),
                "Run the sweep's command again, which rebuilds it.",
            )
        return winner

    from pipeline.search.ranking import Ranking

    if not (best_trial := Ranking.from_store(session.store, record.parent_id).best_trial):
        raise DensesweepError(f"The sweep {record.name} has no complete trial, so it has no winner.")
    return best_trial


def find_complete_run(session: Session, name: str) -> RunRecord:
    """Return the run for `name`, as in `find_run`, with its corrupt files rebuilt.

    Raises InputError unless its state is complete, since only such a run has a model.
    """
    record = find_run(session, name)
    if record.state != "complete":
        message = f"The run {name} is {record.state}, so it has no model."
        if record.state == "pruned":
            rerun_command = session.tracking_target.format_command("rerun", name, "train.halt_epoch=null")
            message += f" To train it to completion: {rerun_command}"
        raise InputError(message)
    repair_corrupt_runs(session, [record])
    return record


def find_sweep(session: Session, name: str) -> SweepRecord:
    """Return the sweep for `name`, as in `find_record`. A trial resolves to its sweep, and a single run raises."""
    record = session.store.records.load(RunKey(find_record(session, name).parent_id))
    if not isinstance(record, SweepRecord):
        raise InputError(f"{name} is not a sweep of this store, nor a trial of one.")
    return record


def _download_run(session: Session, run_id: str) -> Record | None:
    """Copy the artifacts of `run_id`, which include its record, from an external MLflow into the store, once.

    Return that record, or None if there is no external MLflow or no such run in it.
    """
    records, tracking_target, key = session.store.records, session.tracking_target, RunKey(f"fetched-{run_id}")
    if (cached := records.load(key)) or not tracking_target.external_uri or len(run_id) < _RUN_ID_LENGTH:
        return cached

    from mlflow.exceptions import MlflowException

    client = session.tracker.get_client()
    try:
        with write_atomically(session.store.paths.get_run_directory(key)) as temporary_directory:
            temporary_directory.mkdir()
            client.download_artifacts(run_id, "", str(temporary_directory))
            record_path = temporary_directory / RECORD_FILENAME
            if not record_path.exists():
                raise InputError(f"The run {run_id} has not finished, or was not made by densesweep.")
            record = parse_record(record_path.read_bytes())
            if record.kind == "sweep":
                raise InputError(f"{run_id} is a sweep from another store. Give the id in its tag sweep.winner.")
            record_path.write_text(record.model_copy(update={"key": key}).model_dump_json(), encoding="utf-8")
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        cause = " ".join(error.message.split())[:300]
        hint = _CREDENTIALS_HINT if error.get_http_status_code() in (401, 403) else ""
        message = f"MLflow at {tracking_target.redacted_uri} did not return the run {run_id}: {cause}{hint}"
        raise DensesweepError(tracking_target.redact_credentials(message)) from None
    return records.load(key)
