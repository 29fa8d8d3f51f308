"""Migrations from store format 1. JSON is migrated in memory when it is read, and prepared arrays on disk.

Fields that were added since need no migration, since their defaults describe the earlier behaviour.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pipeline.system.files import CHECKSUMS_FILE, remove_path, write_atomically, write_checksums

# Format 1 had one record type, in which `origin` and `number` depended on the kind. By kind, their current keys.
_RENAMED_RECORD_KEYS = {
    "sweep": {"origin": "winner", "number": "trials_at_end"},
    "run": {"origin": "rerun_of"},
    "finalist": {"origin": "trial", "number": "repeat"},
}


def migrate_record_json(content: bytes) -> bytes:
    """Return the record.json `content` in the current format. Current or malformed content is returned as it is."""
    return _migrate_json(content, "origin", _rename_record_keys)


def _rename_record_keys(record: dict[str, Any]) -> None:
    for old_key, new_key in _RENAMED_RECORD_KEYS.get(record["kind"], {}).items():
        if old_key in record:
            record.setdefault(new_key, record.pop(old_key))
    if record["kind"] == "sweep" and record.get("times"):  # the times at which it was started or resumed
        record.setdefault("resumed", record["times"][-1])


def migrate_sweep_spec_json(content: bytes) -> bytes:
    """Return the plan.json `content` without format 1's `sweep.repeats`. Malformed content is returned as it is."""
    return _migrate_json(content, "repeats", lambda spec: spec["options"].pop("repeats", None))


def _migrate_json(content: bytes, obsolete_key: str, migrate: Callable[[dict[str, Any]], object]) -> bytes:
    """Return the JSON `content` after `migrate` has modified it in place, if it has `obsolete_key` at any depth."""
    if f'"{obsolete_key}":'.encode() not in content:  # a byte search, so that current files are parsed only once
        return content
    try:
        tree = json.loads(content)
        migrate(tree)
    except ValueError, LookupError, TypeError, AttributeError:
        return content  # the caller's validation reports it as corrupt
    return json.dumps(tree).encode()


def migrate_prepared_splits(directory: Path) -> None:
    """Concatenate format 1's per-split arrays in the prepared data `directory`, and write the checksums that it lacks.

    Do nothing if it has checksums, or if a file is missing or truncated, which the caller then reports as corrupt.
    """
    # These import NumPy and pandas, which commands that only read records must not wait for.
    import numpy as np

    from pipeline.data.dataset import DATA_INFO_FILENAME, SPLITS_FILENAME, Dataset

    if (directory / CHECKSUMS_FILE).exists() or not (data_info := Dataset.try_load_info(directory)):
        return
    splits, row_counts = list(data_info.row_counts), list(data_info.row_counts.values())
    try:
        arrays_by_name = {
            name: [np.load(directory / f"{name}_{split}.npy", mmap_mode="r") for split in splits] for name in "xy"
        }
    except OSError, ValueError, EOFError:
        return
    staging_directory = directory.with_name(f".joined.{directory.name}")
    remove_path(staging_directory)
    with write_atomically(staging_directory, durable=True) as temporary_path:
        temporary_path.mkdir()
        for name, arrays in arrays_by_name.items():
            np.save(temporary_path / f"{name}.npy", np.concatenate(arrays))
        row_indices = np.split(np.arange(sum(row_counts), dtype=np.int32), np.cumsum(row_counts)[:-1])
        np.savez(temporary_path / SPLITS_FILENAME, allow_pickle=False, **dict(zip(splits, row_indices, strict=True)))
        (directory / DATA_INFO_FILENAME).copy_into(temporary_path)
        write_checksums(temporary_path)
    # The checksums are moved last, so that after a kill the directory is migrated again.
    for path in sorted(staging_directory.iterdir(), key=lambda path: path.name == CHECKSUMS_FILE):
        path.replace(directory / path.name)
    for path in [staging_directory, *directory.glob("[xy]_*.npy")]:
        remove_path(path)
