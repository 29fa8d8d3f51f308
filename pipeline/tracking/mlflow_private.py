"""Uses of MLflow's undocumented functions, tables and browser state. tests/tracking/ pins each of them.

Three more have modules of their own: saved_views.py, scoped_client.py and stale_artifacts.py.
"""

import shlex
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

# Without this tag, the UI prompts for the experiment's kind.
EXPERIMENT_KIND_TAGS = {"mlflow.experimentKind": "custom_model_development"}
# Entries of the browser's local storage. Without them, the UI's assistant covers a third of the table on a laptop, and
# a run's page switches to the GenAI view.
UI_LOCAL_STORAGE = {
    "mlflow.assistant.fab.autoOpenedOnFirstLoad_v1": "true",
    "mlflow.workflowType_v1": '"machine_learning"',
}
# The (table, column) pairs in which MLflow stores absolute URIs.
_URI_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def build_server_environment(database_uri: str, artifact_directory: Path) -> dict[str, str]:
    """Return the environment variables that `mlflow server` would pass to its workers.

    Starting a worker directly saves a process and an import of MLflow, and keeps any password in `database_uri` off
    the command line.
    """
    return {
        "_MLFLOW_SERVER_FILE_STORE": database_uri,
        "_MLFLOW_SERVER_REGISTRY_STORE": database_uri,
        "_MLFLOW_SERVER_ARTIFACT_ROOT": artifact_directory.as_uri(),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }


def load_server_app() -> Any:
    """Import and return the ASGI app of MLflow's server, which reads the variables of `build_server_environment`."""
    from mlflow.server.fastapi_app import app

    return app


def create_database(database_uri: str, artifact_directory: Path) -> None:
    """Create MLflow's tables at `database_uri`, with `artifact_directory` as the root of the default experiment."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    SqlAlchemyStore(database_uri, artifact_directory.as_uri()).engine.dispose()


def close_connections(database_uri: str) -> None:
    """Close MLflow's pooled connections to `database_uri`, which would otherwise outlive a replaced database file."""
    for store_kind in ("tracking", "model_registry"):
        module = sys.modules.get(f"mlflow.store.{store_kind}.sqlalchemy_store")
        if engine := module and module.SqlAlchemyStore._engine_map.get(database_uri):
            engine.dispose()


def clear_artifact_repository_cache() -> None:
    """Clear MLflow's process-wide cache of artifact locations.

    It is keyed by run id alone, so the artifacts of a moved or copied store would be written to the original directory.
    """
    from mlflow.tracking._tracking_service import utils

    utils._artifact_repos_cache.clear()


def get_schema_version() -> str:
    """Return the Alembic revision of the database schema that the installed MLflow requires."""
    from mlflow.store.db.utils import _get_latest_schema_revision

    return _get_latest_schema_revision()


def has_all_tables(engine: Any) -> bool:
    """Return whether the SQLAlchemy `engine` has all of MLflow's tables. If not, MLflow migrates it on connecting."""
    from mlflow.store.db.utils import _all_tables_exist

    return _all_tables_exist(engine)


def count_metric_points(run: Any) -> dict[str, int]:
    """Return the number of points of each metric of the MLflow `run`, as its last step + 1, without a history query."""
    return {metric.key: metric.step + 1 for metric in run.data.to_proto().metrics}


def relocate_artifact_uris(database_path: Path, artifact_directory: Path) -> None:
    """Point the URIs in the SQLite file `database_path` to `artifact_directory`, if the store was moved or copied."""
    with closing(sqlite3.connect(database_path, timeout=60)) as connection, connection:
        query = "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
        (default_experiment_uri,) = connection.execute(query).fetchone()
        previous_directory = Path.from_uri(default_experiment_uri).parent
        if previous_directory == artifact_directory:
            return
        directories = previous_directory, artifact_directory
        uri_prefixes = [f"{directory.as_uri()}/" for directory in directories]
        for table, column in _URI_COLUMNS:
            connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", uri_prefixes)
        # Run descriptions show commands that name the store.
        overrides = [shlex.quote(f"store.dir={directory.parent}") for directory in directories]
        connection.execute("UPDATE tags SET value = replace(value, ?, ?) WHERE key = 'mlflow.note.content'", overrides)
