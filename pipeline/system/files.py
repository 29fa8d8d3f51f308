"""Atomic and durable writes, hashes, and checksums that detect corrupt files."""

import errno
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CHECKSUMS_FILE = "checksums.json"


@contextmanager
def write_atomically(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a hidden temporary path for a file or directory, and rename it to `path` unless the block raises.

    That is safe against a kill. If `durable`, the result is also fsynced, and so survives a power failure.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield temporary_path
        if durable:
            fsync_paths(*temporary_path.rglob("*"), temporary_path)
        temporary_path.replace(path)
        if durable:
            fsync_paths(path.parent)
    except BaseException:
        remove_path(temporary_path)
        raise


def fsync_paths(*paths: Path) -> None:
    """Flush `paths` to the disk, in order: a file's contents, or a directory's entries."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some network file systems cannot fsync a directory
                raise
        finally:
            os.close(descriptor)


def write_text_atomically(path: Path, text: str, *, durable: bool = False) -> None:
    """Write `text` to `path` as UTF-8, with the guarantees of `write_atomically`."""
    with write_atomically(path, durable=durable) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def read_bytes_with_retry(path: Path) -> bytes:
    """Return the contents of `path`, retrying on the stale NFS handle that results if another host replaces it."""
    for _ in range(10):
        try:
            return path.read_bytes()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(0.05)
    return path.read_bytes()


def remove_path(path: Path) -> None:
    """Remove the file, symbolic link or directory tree `path`, if it exists."""
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def get_total_bytes(path: Path) -> int:
    """Return the size of the file `path`, or of all files below the directory `path`."""
    return sum(entry.stat().st_size for entry in [path, *path.rglob("*")] if entry.is_file())


def hash_json(value: object) -> str:
    """Return the hexadecimal SHA-256 of `value` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the contents of `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_checksum_mismatches(directory: Path, checksums: dict[str, str]) -> list[Path]:
    """Return the files that are missing or differ from `checksums`, which maps paths within `directory` to SHA-256."""
    checksums_by_path = {directory / name: checksum for name, checksum in checksums.items()}
    return [path for path, checksum in checksums_by_path.items() if not path.is_file() or hash_file(path) != checksum]


def write_checksums(directory: Path) -> None:
    """Write the SHA-256 of every file below `directory` to its checksums.json."""
    checksums = {str(path.relative_to(directory)): hash_file(path) for path in directory.rglob("*") if path.is_file()}
    (directory / CHECKSUMS_FILE).write_text(json.dumps(checksums), encoding="utf-8")


def find_corrupt_file(directory: Path) -> Path | None:
    """Return a file that does not match the checksums.json in `directory`, itself if missing or invalid, or None."""
    try:
        checksums = json.loads((directory / CHECKSUMS_FILE).read_bytes())
        return next(iter(find_checksum_mismatches(directory, checksums)), None)
    except FileNotFoundError, ValueError:
        return directory / CHECKSUMS_FILE
