"""Stage 1: locate the data set's files, download them to the cache if necessary, and verify their checksums."""

import hashlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pipeline.config.schema import DataConfig, TableDataConfig
from pipeline.data.readers import builtin_datasets, images
from pipeline.data.readers.image_files import list_images
from pipeline.errors import DensesweepError, InputError, redact_credentials, suggest_name
from pipeline.system.escaping import URL_ESCAPING_HINT, is_valid_url
from pipeline.system.files import hash_file, hash_json
from pipeline.system.locks import hold_lock
from pipeline.system.machine import get_cache_directory


class MissingDataError(InputError):
    """The data files do not exist or cannot be downloaded. A store's prepared copy may still be usable."""


@dataclass(frozen=True)
class DataFiles:
    """The local files of a data set, and the config that identifies their content."""

    data_config: DataConfig  # with absolute paths and the content's hash
    paths: list[Path]  # for images, their root directory; empty for a bundled data set
    file_stats: list[tuple[int, ...]] = field(default_factory=list)  # taken before the files were hashed

    def require_unchanged(self) -> None:
        """Raise InputError if a file changed after hashing. Call after reading, so that no stale hash is logged."""
        paths: Sequence[Path | str] = self.paths
        if self.data_config.name == "images":
            directory = self.paths[0]
            paths = [f"{directory}/{name}" for name in list_images(directory, self.data_config.reader).image_paths]
        if _stat_files(paths) != self.file_stats:
            raise InputError(f"{self.data_config.path} changed while it was being read. Try again once it is complete.")


def _stat_files(paths: Sequence[Path | str]) -> list[tuple[int, ...]]:
    """Return the inode, size, modification time and change time of each of `paths`."""
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(os.stat, paths)]


def download_data(data_config: DataConfig, offline: bool = False) -> DataFiles:
    """Return the hashed local files for `data_config`. A file that is not cached is downloaded, unless `offline`.

    Raises MissingDataError if a file is unavailable, and InputError if its hash differs from the configured one.
    """
    name, location = data_config.name, data_config.path
    if name in builtin_datasets.BUNDLED_DATASETS:
        if location:
            raise InputError(
                f"data={name} is bundled and takes no data.path. "
                "For your own file, add data=npz, data=table or data=images."
            )
        content = b"".join(array.tobytes() for array in builtin_datasets.load_bundled_dataset(name).values())
        return DataFiles(_pin_checksum(data_config, hashlib.sha256(content).hexdigest()), [])

    if not location:
        if name not in builtin_datasets.FILE_CHECKSUMS:
            raise InputError(f"data={name} needs data.path.")
        base_url = os.environ.get("DENSESWEEP_MIRROR", builtin_datasets.DOWNLOAD_BASE_URL).rstrip("/")
        paths = [
            _fetch_file(f"{base_url}/{filename}", sha256, name, offline)
            for filename, sha256 in builtin_datasets.FILE_CHECKSUMS[name].items()
        ]
    elif location.startswith(("http://", "https://")):
        if not data_config.sha256:
            raise InputError("A URL in data.path needs data.sha256, the file's SHA-256, so that runs are reproducible.")
        if not is_valid_url(location):
            raise InputError(f"data.path is not a valid URL. {URL_ESCAPING_HINT}")
        paths = [_fetch_file(location, data_config.sha256, name, offline)]
        data_config = data_config.model_copy(update={"path": redact_credentials(location)})
    else:
        path = _resolve_existing_path("data.path", location)
        data_config = data_config.model_copy(update={"path": str(path)})
        if name == "images":
            image_paths = list_images(path, data_config.reader).image_paths
            file_stats = _stat_files([f"{path}/{image_path}" for image_path in image_paths])
            return DataFiles(_pin_checksum(data_config, images.hash_image_files(path, image_paths)), [path], file_stats)
        if path.is_dir() and name not in builtin_datasets.FILE_CHECKSUMS:
            raise InputError(
                f"data.path={path} is a directory, and data={name} reads a file. Did you mean data=images?"
            )
        paths = builtin_datasets.find_dataset_files(name, path) if path.is_dir() else [path]

    file_stats, hashes = _stat_files(paths), [hash_file(path) for path in paths]
    data_config = _pin_checksum(data_config, hashes[0] if len(hashes) == 1 else hash_json(hashes))
    if isinstance(data_config, TableDataConfig) and data_config.test_path:
        test_path = _resolve_existing_path("data.test_path", data_config.test_path)
        paths.append(test_path)
        file_stats += _stat_files([test_path])
        data_config = data_config.model_copy(update={"test_path": str(test_path)})
        data_config = _pin_checksum(data_config, hash_file(test_path), key_prefix="test_")
    elif isinstance(data_config, TableDataConfig):
        data_config = data_config.model_copy(update={"test_sha256": None})
    return DataFiles(data_config, paths, file_stats)


def _resolve_existing_path(key: str, location: str) -> Path:
    """Return `location`, the value of the config `key`, as an absolute path. Raises MissingDataError if absent."""
    path = Path(os.path.abspath(Path(location).expanduser()))  # noqa: PTH100 - resolve() would follow a symlink
    if not path.exists():
        if (redacted := redact_credentials(location)) != location:
            raise MissingDataError(f"{key}={redacted} is neither a file nor an http:// or https:// URL.")
        sibling_names = [sibling.name for sibling in path.parent.iterdir()] if path.parent.is_dir() else []
        raise MissingDataError(
            f"{key}={path} does not exist.{suggest_name(path.name, sibling_names)} If it has moved, set {key}."
        )
    return path


def _pin_checksum(data_config: DataConfig, actual_sha256: str, key_prefix: str = "") -> DataConfig:
    """Return `data_config` with `actual_sha256` as its `sha256`, or as its `test_sha256` if `key_prefix` is "test_".

    Raises InputError if that key already has another value.
    """
    path_key, hash_key = f"{key_prefix}path", f"{key_prefix}sha256"
    path, expected_sha256 = getattr(data_config, path_key), getattr(data_config, hash_key)
    if expected_sha256 not in (None, actual_sha256):
        raise InputError(
            f"The data has changed: {path or data_config.name} has the hash {actual_sha256}, and data.{hash_key} is "
            f"{expected_sha256}. Set data.{path_key} to the original, or accept this data with data.{hash_key}=null."
        )
    return data_config.model_copy(update={hash_key: actual_sha256})


def _fetch_file(url: str, sha256: str, dataset_name: str, offline: bool) -> Path:
    """Return the cached copy of `url` with the hash `sha256`, downloading it first if necessary and not `offline`.

    Raises MissingDataError if it is unavailable, and DensesweepError if the download has another hash.
    """
    import pooch
    import requests

    pooch.get_logger().setLevel("ERROR")
    filename = Path(unquote(urlsplit(url).path)).name or "data"
    directory = get_cache_directory() / sha256[:16]
    if offline and not ((directory / filename).exists() and hash_file(directory / filename) == sha256):
        raise MissingDataError(f"{filename} is not in the cache.")
    # Pooch downloads to a temporary file, and verifies the hash before it renames that, and again on each use.
    cache = pooch.create(directory, "", registry={filename: sha256}, urls={filename: url}, retry_if_failed=2)
    with hold_lock(directory / ".lock"):
        try:
            downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=30)
            return Path(cache.fetch(filename, downloader=downloader))
        except requests.RequestException as error:
            cause = type(error).__name__ if error.response is None else f"status {error.response.status_code}"
            message = redact_credentials(f"Cannot download {url} ({cause}). ")
            raise MissingDataError(message + _format_local_copy_hint(dataset_name)) from None
        except ValueError:
            message = redact_credentials(
                f"The download of {url} does not have the SHA-256 {sha256}, and was discarded. "
            )
            raise DensesweepError(message + _format_local_copy_hint(dataset_name)) from None


def _format_local_copy_hint(dataset_name: str) -> str:
    """Return a sentence on how to use a local copy of the data set `dataset_name` instead of a download."""
    if dataset_name not in builtin_datasets.FILE_CHECKSUMS:
        return "Use a local copy with data.path=FILE."
    return (
        "Use a local copy with data.path=PATH: "
        f"a directory with {', '.join(builtin_datasets.FILE_CHECKSUMS[dataset_name])}, "
        f"or an .npz file with {', '.join(builtin_datasets.KERAS_ARRAY_NAMES)}."
    )
