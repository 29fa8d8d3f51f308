"""The MLflow database or server that a store is synced to, and each run's sync state. Does not import MLflow."""

import os
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote, unquote

from pydantic import BaseModel, ValidationError

from pipeline.config.schema import StoreConfig
from pipeline.errors import InputError, redact_credentials
from pipeline.store.paths import TOMBSTONE_PREFIX
from pipeline.store.record_types import RunKey
from pipeline.store.store import Store
from pipeline.system import escaping
from pipeline.system.escaping import URL_ESCAPING_HINT, is_valid_url
from pipeline.system.files import hash_json, read_bytes_with_retry, remove_path, write_text_atomically
from pipeline.system.locks import LockContext, hold_lock

_PENDING_DIRECTORY = "pending"
_SUPPORTED_SCHEMES = ("http", "https", "sqlite", "postgresql", "mysql", "mssql")
_DATABASE_URI_PATTERN = (
    r"sqlite[+\w]*:///.+|[+\w]+://([^:/@]*(:[^@]*)?@)?([\w.%-]*|\[[\w:]+\])(:\d+)?(/[^@?]*)?(\?[^@]*)?"
)


class SyncState(BaseModel):
    """What MLflow is known to have of one record."""

    run_id: str | None = None  # None: the run may or may not have been created
    experiment_id: str | None = None
    status: str | None = None  # MLflow's run status at the last complete sync
    files: dict[str, tuple[int, int]] = {}  # each artifact's size in bytes and mtime in nanoseconds, at that sync


def _read_sync_state_file(path: Path) -> SyncState | None:
    """Return the sync state at `path`: None if the file is missing, and an empty state if it is corrupt."""
    try:
        return SyncState.model_validate_json(read_bytes_with_retry(path))
    except FileNotFoundError:
        return None
    except ValidationError:
        return SyncState()


def read_sync_states(sync_state_directory: Path) -> list[SyncState]:
    """Return the sync states of all runs of one parent, from its `sync_state_directory`."""
    paths = sync_state_directory.glob("[!.]*.json")
    return [sync_state for path in paths if (sync_state := _read_sync_state_file(path))]


def build_sqlite_uri(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


def resolve_tracking_uri(store_config: StoreConfig) -> str | None:
    """Return `store_config.tracking_uri`, else MLFLOW_TRACKING_URI, else None.

    Raises InputError if the URI is malformed or has an unsupported scheme. The message omits it, for its password.
    """
    uri = store_config.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or None
    if not uri:
        return None
    key, scheme = "store.tracking_uri (or MLFLOW_TRACKING_URI)", uri.partition(":")[0].partition("+")[0]
    if scheme.startswith("databricks"):
        raise InputError(f"{key} names Databricks, which is not supported. Unset it, or name an MLflow server.")
    if scheme not in _SUPPORTED_SCHEMES:
        raise InputError(f"{key} must be a server, as in http://host:5000, or a database, as in sqlite:///file.db.")
    if not (is_valid_url(uri) if scheme.startswith("http") else re.fullmatch(_DATABASE_URI_PATTERN, uri)):
        raise InputError(f"{key} is not a well-formed URI. {URL_ESCAPING_HINT}")
    return uri


@dataclass(frozen=True)
class TrackingTarget:
    """A store, and the MLflow database or server to which its records are synced.

    A parent is a sweep or a single run: a top-level record, together with the runs that belong to it.
    """

    store: Store
    external_uri: str | None  # None for the store's own mlflow.db
    is_uri_explicit: bool = False  # set in the config and not in the environment, so printed commands must repeat it
    mirror_directory: Path | None = None  # receives all of tracking's writes if the store is read-only

    @staticmethod
    def from_config(store_config: StoreConfig, *, create_missing: bool = False) -> TrackingTarget:
        """Open the store of `store_config` and resolve its tracking URI. A SQLite path becomes absolute.

        A missing store is created if `create_missing`, and is otherwise accepted only if a tracking URI is set.
        """
        uri = resolve_tracking_uri(store_config)
        store = Store.open(store_config.dir, create_missing=create_missing, missing_ok=bool(uri))
        local_uri = build_sqlite_uri(store.paths.database_path)
        if uri and uri.startswith("sqlite:///"):
            path, separator, query = uri.removeprefix("sqlite:///").partition("?")
            uri = build_sqlite_uri(Path(unquote(path)).resolve())
            if uri != local_uri:
                uri += separator + query
        return TrackingTarget(store, None if uri == local_uri else uri, bool(store_config.tracking_uri))

    @property
    def uri(self) -> str:
        """The tracking URI, including any credentials."""
        return self.external_uri or build_sqlite_uri(self.database_path)

    @property
    def redacted_uri(self) -> str:
        """The tracking URI without credentials, for messages."""
        return redact_credentials(self.uri).replace("***@", "").removesuffix("?***").rstrip("/")

    @property
    def is_server(self) -> bool:
        """Whether the target is an HTTP server and not a database."""
        return self.uri.startswith("http")

    @property
    def _output_store(self) -> Store:
        """The store that tracking writes to: the mirror, if there is one."""
        return Store(self.mirror_directory) if self.mirror_directory else self.store

    @property
    def is_writable(self) -> bool:
        return self._output_store.is_writable

    @property
    def database_path(self) -> Path:
        return self._output_store.paths.database_path

    @property
    def artifact_directory(self) -> Path:
        return self._output_store.paths.artifacts_directory

    @property
    def sync_directory(self) -> Path:
        """The directory of this target's sync states, pending markers and writer lock."""
        target_name = hash_json(self.redacted_uri)[:12] if self.external_uri else "local"
        return self._output_store.paths.get_published_directory(target_name)

    def create_writable_mirror(self, directory: Path) -> TrackingTarget:
        """Copy the database and sync states into `directory`, and return a target that writes there.

        Each existing run's artifacts are symlinked, not copied.
        """
        mirror = replace(self, mirror_directory=directory.resolve())
        if self.sync_directory.exists():
            shutil.copytree(self.sync_directory, mirror.sync_directory, copy_function=shutil.copyfile)
            for copied_directory in [mirror.sync_directory, *mirror.sync_directory.rglob("*/")]:
                copied_directory.chmod(0o700)
        if not self.external_uri and self.database_path.exists():
            shutil.copyfile(self.database_path, mirror.database_path)
            (mirror.artifact_directory / "experiment").mkdir(parents=True)
            for run_directory in self.artifact_directory.glob("experiment/*"):
                (mirror.artifact_directory / "experiment" / run_directory.name).symlink_to(run_directory)
        return mirror

    def lock_writer(self) -> LockContext:
        """Return a context manager that holds the lock under which one process at a time syncs to this target."""
        return hold_lock(self.sync_directory / "writer.lock")

    def read_sync_state(self, key: RunKey) -> SyncState | None:
        """Return the sync state of the record `key`, or None if no sync of it has started."""
        return _read_sync_state_file(self.sync_directory / f"{key}.json")

    def write_sync_state(self, key: RunKey, sync_state: SyncState) -> None:
        write_text_atomically(self.sync_directory / f"{key}.json", sync_state.model_dump_json())

    def delete_sync_states(self, parent_id: str) -> None:
        """Delete the sync states of `parent_id` for all targets, so that a new parent with this id gets new runs."""
        for directory in self.store.paths.list_published_directories():
            remove_path(directory / _PENDING_DIRECTORY / parent_id)
            remove_path(directory / parent_id)

    def get_run_id(self, key: RunKey) -> str:
        """Return the MLflow run id of the record `key` or, until it has one, `str(key)`. Commands accept either."""
        return (self.read_sync_state(key) or SyncState()).run_id or str(key)

    def get_keys_by_run_id(self) -> dict[str, RunKey]:
        """Return the inverse of `get_run_id`, for every record that has a sync state."""
        keys = (RunKey(path.parent.name, path.stem) for path in self.sync_directory.glob("[!.]*/[!.]*.json"))
        return {self.get_run_id(key): key for key in keys}

    def get_pending_marker_path(self, parent_id: str) -> Path:
        """Return the path of the file that exists while `parent_id` has unsynced or unfinished records."""
        return self.sync_directory / _PENDING_DIRECTORY / parent_id

    def list_pending_parents(self) -> list[str]:
        """Return the sorted ids of the parents that have a pending marker."""
        return sorted(path.name for path in self.sync_directory.glob(f"{_PENDING_DIRECTORY}/[!.]*"))

    def queue_deletion(self, parent_id: str) -> None:
        """Mark the MLflow runs of `parent_id` for deletion by this or a later command. Needs no free disk space."""
        if (self.sync_directory / parent_id).exists():
            with self.lock_writer():
                (self.sync_directory / parent_id).rename(self.sync_directory / (TOMBSTONE_PREFIX + parent_id))

    def list_pending_deletions(self) -> dict[str, Path]:
        """Return the sync state directory of each parent that `queue_deletion` has marked, by parent id."""
        paths = self.sync_directory.glob(f"{TOMBSTONE_PREFIX}*")
        return {path.name.removeprefix(TOMBSTONE_PREFIX): path for path in paths}

    def list_artifact_directories(self, sync_state_directory: Path) -> list[Path]:
        """Return the existing artifact directories, within the store, of the runs in `sync_state_directory`."""
        run_ids = (sync_state.run_id for sync_state in read_sync_states(sync_state_directory))
        directories = (self.artifact_directory / "experiment" / run_id for run_id in run_ids if run_id)
        return [directory for directory in directories if directory.exists()]

    def redact_credentials(self, text: str) -> str:
        """Return `text` with *** for the credentials of any URL, and for this URI's password wherever it occurs."""
        password_match = re.match(r"[^/]*//[^:/]*:(.+)@", self.uri)
        for password in {password_match[1], unquote(password_match[1])} if password_match else ():
            text = text.replace(password, "***")
        return redact_credentials(text)

    def summarize_error(self, error: Exception) -> str:
        """Return the message of a library's `error` as one line of at most 300 characters, without credentials."""
        return " ".join(self.redact_credentials(str(error)).split())[:300]

    def format_command(self, *arguments: object) -> str:
        """Return the shell command `densesweep ARGUMENTS`, with the overrides that select this store and target."""
        overrides = []
        if self.store.root != Path("runs").resolve():
            overrides.append(f"store.dir={self.store.root}")
        if self.is_uri_explicit and self.external_uri:
            # A server's credentials can come from the environment. A database's are printed as ***, to be filled in.
            overrides.append(f"store.tracking_uri={self.redacted_uri if self.is_server else self.uri}")
        option_indices = (index for index, argument in enumerate(arguments) if str(argument).startswith("--"))
        first_option_index = next(option_indices, len(arguments))
        return escaping.format_command(*arguments[:first_option_index], *overrides, *arguments[first_option_index:])
