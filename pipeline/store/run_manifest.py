"""A run's config.yaml: its resolved config, and the fingerprint of its results that a rerun is compared with."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from pipeline.config.schema import FORMAT_VERSION, RunConfig
from pipeline.config.tree import validate_config
from pipeline.errors import InputError
from pipeline.store.environment import ENVIRONMENT_FILENAME
from pipeline.store.record_types import RunKey, RunRecord
from pipeline.store.store import Store, require_supported_format
from pipeline.system.files import hash_json, write_text_atomically

RUN_MANIFEST_FILENAME = "config.yaml"


class RunFingerprint(BaseModel):
    """The hashes and final metrics of a finished run, and the environment that produced them."""

    key: RunKey
    weights_sha256: str | None
    curves_sha256: str
    metrics: dict[str, float]
    environment: dict[str, Any]

    @staticmethod
    def from_record(record: RunRecord, environment: dict[str, Any]) -> RunFingerprint:
        return RunFingerprint(
            key=record.key,
            weights_sha256=record.weights_sha256,
            curves_sha256=hash_json(record.curves),
            metrics=record.metrics,
            environment=environment,
        )


def compare_fingerprints(original: RunFingerprint, rerun: RunFingerprint) -> list[str]:
    """Return one line for each difference in the weights, the curves and the metrics that both have. NaN equals NaN."""
    differences = []
    if original.weights_sha256 != rerun.weights_sha256:
        old_hash, new_hash = str(original.weights_sha256)[:12], str(rerun.weights_sha256)[:12]
        differences.append(f"the weights' hash was {old_hash} and is {new_hash}")
    if original.curves_sha256 != rerun.curves_sha256:
        differences.append("the curves differ")
    for key, old_value in original.metrics.items():
        new_value = rerun.metrics.get(key, old_value)
        if new_value != old_value and not (math.isnan(old_value) and math.isnan(new_value)):
            differences.append(f"{key} was {old_value:.6g} and is {new_value:.6g} ({new_value - old_value:+.2g})")
    return differences


def write_manifest(path: Path, fields: dict[str, Any], fingerprint: RunFingerprint | None) -> None:
    """Write the format version, `fields` and `fingerprint` to `path` as YAML, atomically."""
    fingerprint_tree = fingerprint and fingerprint.model_dump(mode="python") | {"key": str(fingerprint.key)}
    tree = {"format": FORMAT_VERSION, **fields, "outcome": fingerprint_tree}
    write_text_atomically(path, yaml.dump(tree, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True))


def read_manifest(path: Path) -> dict[str, Any]:
    """Return the YAML of a run's or sweep's manifest. Raise InputError unless `path` is one, in a supported format."""
    try:
        with path.open("rb") as file:
            tree = yaml.load(file, yaml.CSafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read the logged config {path}: {error}") from None
    if not isinstance(tree, dict) or "format" not in tree:
        raise InputError(f"{path} is not a logged config: it has no `format` key.")
    require_supported_format(tree["format"], str(path))
    return tree


@dataclass(frozen=True)
class RunManifest:
    """The contents of config.yaml."""

    config: RunConfig
    fingerprint: RunFingerprint | None  # None until the run has finished

    def write_to_directory(self, directory: Path) -> None:
        write_manifest(directory / RUN_MANIFEST_FILENAME, self.config.model_dump(), self.fingerprint)

    @staticmethod
    def from_file(path: Path) -> RunManifest:
        """Return the manifest at `path`. Raise InputError if it is unreadable or invalid, or has a newer format."""
        tree = read_manifest(path)
        del tree["format"]
        fingerprint_tree = tree.pop("outcome", None)
        try:
            config = validate_config(RunConfig, tree)
            return RunManifest(config, fingerprint_tree and RunFingerprint.model_validate(fingerprint_tree))
        except ValidationError as error:
            raise InputError(f"Cannot read the logged config {path}: {error}") from None

    @staticmethod
    def load_or_rebuild(store: Store, record: RunRecord, log_message: Callable[[str], None]) -> RunManifest:
        """Return the stored manifest of `record`. Rewrite a corrupt one from `record`, and tell `log_message`."""
        directory = store.paths.get_run_directory(record.key)
        with suppress(InputError):
            manifest = RunManifest.from_file(directory / RUN_MANIFEST_FILENAME)
            if manifest.fingerprint or not record.is_finished:
                return manifest
        environment = {}
        with suppress(OSError, ValueError):
            environment = json.loads((directory / ENVIRONMENT_FILENAME).read_bytes())
        fingerprint = RunFingerprint.from_record(record, environment) if record.is_finished else None
        manifest = RunManifest(record.config, fingerprint)
        log_message(f"{directory / RUN_MANIFEST_FILENAME} is corrupt, and is rebuilt from the run's record.")
        manifest.write_to_directory(directory)
        return manifest
