"""Opening a store, and checking its format version."""

import errno
import json
import os
import uuid
from pathlib import Path
from typing import Any

from pipeline.config.schema import FORMAT_VERSION, DataConfig
from pipeline.errors import InputError
from pipeline.store.cleanup import StoreCleanup
from pipeline.store.leases import StoreLocks
from pipeline.store.paths import StorePaths
from pipeline.store.record_types import RunKey
from pipeline.store.records import StoreRecords
from pipeline.system.files import hash_json, read_bytes_with_retry, write_text_atomically
from pipeline.system.locks import hold_lock


def require_supported_format(version: object, subject: str) -> None:
    """Raise InputError, naming `subject`, unless this release reads the format `version`."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{subject} has format {version}, and this densesweep reads formats up to {FORMAT_VERSION}. "
            "Upgrade densesweep."
        )


class Store:
    """The directory `store.dir`. Its `paths`, `records`, `locks` and `cleanup` give access to the contents."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.paths = StorePaths(root)
        self.records = StoreRecords(self.paths)
        self.locks = StoreLocks(self.paths)
        self.cleanup = StoreCleanup(self.paths, self.records)

    @staticmethod
    def open(directory: str | Path, *, create_missing: bool = False, missing_ok: bool = False) -> Store:
        """Return the store in `directory`. Raise InputError if it has a newer format, or is missing.

        `create_missing` initializes it for training, whether or not it exists. `missing_ok` initializes only a missing
        store, so that an existing one can be read-only.
        """
        store = Store(Path(directory).expanduser().resolve())
        is_missing = not (store.paths.marker_path.exists() or store.paths.records_directory.exists())
        if is_missing and not (create_missing or missing_ok):
            raise InputError(f"There is no store in {store.root}. Run a sweep, or name another with store.dir=.")
        if marker := store._read_marker():
            require_supported_format(marker.get("format"), f"The store {store.root}")
        if create_missing or is_missing:
            store.initialize_for_training()
        return store

    @property
    def id(self) -> str:
        """The identifier that distinguishes this store's runs from others on a shared MLflow server."""
        return self._read_marker().get("id") or hash_json(str(self.root))[:32]

    @property
    def is_writable(self) -> bool:
        return os.access(self.root, os.W_OK)

    def require_writable(self) -> None:
        if not self.is_writable:
            raise InputError(f"store.dir={self.root} cannot be written. Copy the store, or name another.")

    def initialize_for_training(self) -> None:
        """Mark the store with the current format, which earlier releases refuse. Raise InputError if read-only."""
        if self._read_marker().get("format") == FORMAT_VERSION:
            self.require_writable()
            return
        try:
            with hold_lock(self.paths.get_work_path("store.lock")):
                marker = {"id": uuid.uuid4().hex} | self._read_marker() | {"format": FORMAT_VERSION}
                write_text_atomically(self.paths.marker_path, json.dumps(marker), durable=True)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
                raise
            raise InputError(f"store.dir={self.root} cannot be written: {error.strerror}.") from None

    def locate_input(self, data_config: DataConfig) -> DataConfig:
        """Return `data_config` with the current path of its copy in inputs/, if any, since the store may have moved."""
        if data_config.sha256 and data_config.path:
            path = self.paths.get_input_path(data_config.sha256, Path(data_config.path).name)
            if path.exists():
                return data_config.model_copy(update={"path": str(path)})
        return data_config

    def get_member_store(self, key: RunKey) -> Store:
        """Return the temporary store in which the rerun of the ensemble `key` trains its members."""
        return Store(self.paths.get_work_path(f"{key}.members"))

    def _read_marker(self) -> dict[str, Any]:
        try:
            return json.loads(read_bytes_with_retry(self.paths.marker_path))
        except FileNotFoundError, NotADirectoryError, ValueError:
            return {}
