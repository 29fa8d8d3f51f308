"""The layout of a store: every path in it, and the keys that name its records."""

import re
from dataclasses import dataclass
from pathlib import Path

from pipeline.config.custom_code import CODE_DIRECTORY
from pipeline.store.record_types import RunKey, RunRecord
from pipeline.system.files import hash_json

RECORD_FILENAME = "record.json"
MLFLOW_MODEL_DIRECTORY = "model"  # within a run's directory
TOMBSTONE_PREFIX = ".deleted-"  # precedes a parent id in the name of a directory that awaits removal
SWEEP_ID_PREFIX = "sweep-"
# Only directories with these names are listed for removal, since store.dir may also hold a user's own data/ or inputs/.
_PREPARED_NAME_PATTERN = re.compile(r"\w+-[0-9a-f]{16}")
_INPUT_NAME_PATTERN = re.compile(r"[0-9a-f]{16}")


def compute_sweep_id(sweep_name: str) -> str:
    """Return the sweep's directory name. It is a hash, since `sweep_name` may contain any character."""
    return f"{SWEEP_ID_PREFIX}{hash_json(sweep_name)[:12]}"


def build_child_key(parent_id: str, record_type: type[RunRecord], suffix: str) -> RunKey:
    """Return the key KIND-`suffix` under `parent_id`, so that children can be listed by kind without being read."""
    return RunKey(parent_id, f"{record_type.model_fields['kind'].default}-{suffix}")


def build_baseline_key(parent_id: str, *, is_boosting: bool = False) -> RunKey:
    """Return the key of the sweep's linear baseline or, if `is_boosting`, of its gradient boosting baseline."""
    return RunKey(parent_id, "baseline-boosting" if is_boosting else "baseline")


@dataclass(frozen=True)
class StorePaths:
    """The paths below the store directory `root`. A parent id names a sweep or a single run."""

    root: Path

    @property
    def marker_path(self) -> Path:
        """The JSON file with the store's id and format version."""
        return self.root / "store.json"

    @property
    def records_directory(self) -> Path:
        return self.root / "records"

    @property
    def database_path(self) -> Path:
        """The SQLite database of the store's local MLflow."""
        return self.root / "mlflow.db"

    @property
    def artifacts_directory(self) -> Path:
        """The artifact root of the store's local MLflow."""
        return self.root / "artifacts"

    @property
    def code_directory(self) -> Path:
        """The directory of modules that are generated from functions defined in a notebook."""
        return self.root / CODE_DIRECTORY

    @property
    def quarantine_directory(self) -> Path:
        """The directory to which corrupt files are moved. Nothing reads or deletes them."""
        return self.root / "damaged"

    def get_prepared_path(self, name: str) -> Path:
        """Return the directory of the prepared data set `name`."""
        return self.root / "data" / name

    def list_prepared_directories(self) -> list[Path]:
        return [path for path in sorted(self.root.glob("data/*/")) if _PREPARED_NAME_PATTERN.fullmatch(path.name)]

    def get_input_path(self, sha256: str, filename: str) -> Path:
        """Return the path of the copy of in-memory data whose content hash is `sha256`."""
        return self.root / "inputs" / sha256[:16] / filename

    def list_input_directories(self) -> list[Path]:
        return [path for path in self.root.glob("inputs/*/") if _INPUT_NAME_PATTERN.fullmatch(path.name)]

    def get_published_directory(self, target_name: str) -> Path:
        """Return the directory of the sync states for the MLflow tracking target `target_name`."""
        return self.root / "published" / target_name

    def list_published_directories(self) -> list[Path]:
        """Return the sync state directory of every tracking target that the store has been logged to."""
        return list(self.root.glob("published/*/"))

    def get_run_directory(self, key: RunKey | str) -> Path:
        """Return the directory of a run's record and artifacts or, if `key` is a parent id, of all its runs."""
        return self.records_directory / str(key)

    def get_tombstone_path(self, parent_id: str) -> Path:
        """Return where a deleted parent's records are kept until the rest of its state has been removed."""
        return self.get_run_directory(TOMBSTONE_PREFIX + parent_id)

    def get_work_path(self, name: str) -> Path:
        """Return the path `name` under work/, which holds unpublished state: journals, logs, locks and checkpoints."""
        return self.root / "work" / name

    def get_checkpoint_path(self, key: RunKey) -> Path:
        return self.get_work_path(f"{key}.npz")

    def get_crash_log_path(self, key: RunKey) -> Path:
        """Return the file with one line for each worker that died while training the run `key`."""
        return self.get_work_path(f"{key}.crashes")

    def get_journal_path(self, parent_id: str) -> Path:
        """Return the journal file of the sweep's Optuna study."""
        return self.get_work_path(parent_id) / "journal.log"

    def get_countdown_path(self, parent_id: str, budget_id: str) -> Path:
        """Return the remaining-time file of `budget_id`. Workers may still be updating that of the previous budget."""
        return self.get_work_path(parent_id) / f"{budget_id}.countdown"

    def get_log_directory(self, parent_id: str) -> Path:
        """Return the directory of the logs of the parent's cluster jobs."""
        return self.get_work_path(parent_id) / "logs"
