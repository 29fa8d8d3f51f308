"""Checking MLflow's model registry before a run is deleted. The check must work on a full disk."""

import sqlite3
from collections.abc import Callable

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import DBAPIError

from pipeline.errors import DensesweepError
from pipeline.store.paths import MLFLOW_MODEL_DIRECTORY
from pipeline.tracking.database import connect_client
from pipeline.tracking.tracking_target import TrackingTarget

_WRITE_ERROR_NAMES = ("SQLITE_FULL", "SQLITE_CANTOPEN", "SQLITE_IOERR")  # no free block, no free inode, no quota


def require_unregistered(tracking_target: TrackingTarget, parent_id: str, log_message: Callable[[str], None]) -> None:
    """Raise DensesweepError if a registered model version uses a run of `parent_id`, or MLflow cannot be queried."""
    store = tracking_target.store
    sync_states = (
        tracking_target.read_sync_state(key)
        for key in store.records.list_keys(parent_id)
        if (store.paths.get_run_directory(key) / MLFLOW_MODEL_DIRECTORY).exists()
    )
    run_ids = [sync_state.run_id for sync_state in sync_states if sync_state and sync_state.run_id]
    if not run_ids or not (tracking_target.external_uri or tracking_target.database_path.exists()):
        return
    try:
        client = _connect_for_reading(tracking_target, log_message)
        versions = [version for run_id in run_ids for version in client.search_model_versions(f"run_id = '{run_id}'")]
    except (MlflowException, DBAPIError) as error:
        cause = tracking_target.summarize_error(error)
        raise DensesweepError(f"MLflow at {tracking_target.redacted_uri} cannot be used: {cause}") from None
    if versions:
        raise DensesweepError(
            f"It is in use as version {versions[0].version} of the registered model {versions[0].name}. "
            "Delete that in MLflow first."
        )


def _connect_for_reading(tracking_target: TrackingTarget, log_message: Callable[[str], None]) -> MlflowClient:
    """Return a client as `connect_client` does, even if the disk is too full to update a moved store's URIs."""
    try:
        with tracking_target.lock_writer():
            return connect_client(tracking_target, log_message)
    except sqlite3.OperationalError as error:
        if not error.sqlite_errorname.startswith(_WRITE_ERROR_NAMES):
            raise
        return MlflowClient(tracking_target.uri, tracking_target.uri)  # the next `connect_client` updates the URIs
