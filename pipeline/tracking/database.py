"""Connecting to MLflow. Only the store's own database is ever created, relocated or rebuilt."""

import logging
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import mlflow
import sqlalchemy
from alembic.migration import MigrationContext
from mlflow import MlflowClient

from pipeline.errors import InputError
from pipeline.system.files import remove_path, write_atomically, write_text_atomically
from pipeline.system.machine import get_cache_directory
from pipeline.tracking import mlflow_private
from pipeline.tracking.scoped_client import ScopedClient
from pipeline.tracking.tracking_target import TrackingTarget, build_sqlite_uri


def connect_client(tracking_target: TrackingTarget, log_message: Callable[[str], None]) -> MlflowClient:
    """Return an MLflow client for `tracking_target`, whose writer lock the caller must hold.

    The store's own database is created if it is missing, and also if it is corrupt, which is reported to `log_message`.
    Raises InputError if an external database has another schema version.
    """
    for logger_name in ("alembic", "urllib3", "mlflow.store"):  # the errors that they log are also raised
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    if tracking_target.external_uri:
        require_matching_schema(tracking_target)
    else:
        database_path = tracking_target.database_path
        if database_path.exists() and not _is_database_intact(database_path):
            quarantined_path = tracking_target.store.cleanup.quarantine_path(database_path)
            log_message(
                f"{database_path} is corrupt and was moved to {quarantined_path}. It is rebuilt, with new run ids."
            )
        if not database_path.exists():
            _create_database(tracking_target)
        mlflow_private.relocate_artifact_uris(database_path, tracking_target.artifact_directory)
        mlflow_private.close_connections(tracking_target.uri)
    mlflow_private.clear_artifact_repository_cache()
    return ScopedClient(MlflowClient(tracking_target.uri, tracking_target.uri))


def require_matching_schema(tracking_target: TrackingTarget) -> None:
    """Raise InputError if the database of `tracking_target` has no driver or another MLflow version's schema.

    MLflow would migrate an older database on connecting, after which that database's own server could not open it.
    A server or an empty database always passes.
    """
    if tracking_target.is_server:
        return
    try:
        engine = sqlalchemy.create_engine(tracking_target.uri, poolclass=sqlalchemy.NullPool)
    except (ImportError, sqlalchemy.exc.ArgumentError) as error:
        cause = tracking_target.redact_credentials(str(error))
        raise InputError(f"The database at {tracking_target.redacted_uri} needs a driver: {cause}") from None
    with engine.connect() as connection:
        if not sqlalchemy.inspect(connection).get_table_names():
            return
        actual_version = MigrationContext.configure(connection).get_current_revision()
    required_version = mlflow_private.get_schema_version()
    if actual_version != required_version or not mlflow_private.has_all_tables(engine):
        raise InputError(
            f"The database at {tracking_target.redacted_uri} has MLflow's schema version {actual_version or 'none'}, "
            f"and densesweep's MLflow {mlflow.__version__} needs {required_version}. It was left unchanged. Set "
            "store.tracking_uri to the URL of its MLflow server instead, or have its owner migrate it to that version."
        )


def _is_database_intact(database_path: Path) -> bool:
    """Return whether `database_path` is a SQLite file that has MLflow's runs table and passes `quick_check`."""
    try:
        with closing(sqlite3.connect(database_path, timeout=60)) as connection:
            has_runs_table = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'runs'").fetchone()
            return bool(has_runs_table) and connection.execute("PRAGMA quick_check(1)").fetchone() == ("ok",)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise
        return False


def _create_database(tracking_target: TrackingTarget) -> None:
    """Create the store's empty database, and mark every parent that was synced to an earlier one as pending.

    The file is written atomically, since MLflow cannot complete an interrupted creation.
    """
    database_path = tracking_target.database_path
    for pattern in (f".*.{database_path.name}*", f"{database_path.name}-*"):  # temporary files and SQLite's journals
        for stale_path in list(database_path.parent.glob(pattern)):
            remove_path(stale_path)
    for parent_id in tracking_target.store.records.list_parent_ids():
        if (tracking_target.sync_directory / parent_id).exists():
            write_text_atomically(tracking_target.get_pending_marker_path(parent_id), "")
            remove_path(tracking_target.sync_directory / parent_id)
    # MLflow creates a database by running all its migrations, which takes seconds, so an empty one is cached.
    template_path = get_cache_directory() / "mlflow" / f"empty-{mlflow.__version__}.db"
    with write_atomically(database_path, durable=True) as temporary_path:
        with suppress(OSError):
            shutil.copyfile(template_path, temporary_path)
        if not _is_database_intact(temporary_path):
            temporary_path.unlink()
            # `relocate_artifact_uris` replaces this placeholder directory in each copy.
            mlflow_private.create_database(build_sqlite_uri(temporary_path), Path("/artifacts"))
            with suppress(OSError), write_atomically(template_path, durable=True) as temporary_template_path:
                shutil.copyfile(temporary_path, temporary_template_path)
