"""Looking up the fitted preprocessing that a run reuses: column types, scaling, categories and classes.

Refitting it under a newer release's reader rules could give a network other inputs than it was trained or tuned on.
Wherever a look-up returns None, the caller fits the preprocessing again.
"""

from pathlib import Path

from pydantic import ValidationError

from pipeline.config.schema import READER_VERSION, DataConfig
from pipeline.search.sweep_spec import SWEEP_SPEC_FILENAME, SweepSpec
from pipeline.serving.features import Preprocessing
from pipeline.serving.predictor import PREPROCESSING_FILENAME
from pipeline.store.paths import compute_sweep_id
from pipeline.store.record_types import RunRecord
from pipeline.store.store import Store


def load_run_preprocessing(store: Store, record: RunRecord) -> Preprocessing | None:
    """Return the preprocessing that the stored run `record` was trained with, or None if it is missing or corrupt."""
    # A pruned trial saves no model, so the sweep's copy is read. Only a finalist may have fitted another.
    spec = SweepSpec.find_in_store(store, record.parent_id)
    if spec and record.kind != "finalist":
        return spec.data_info
    return _read_preprocessing(store.paths.get_run_directory(record.key))


def find_rerun_preprocessing(
    store: Store, original: RunRecord | None, manifest_path: Path, logged_data: DataConfig, requested_data: DataConfig
) -> Preprocessing | None:
    """Return the preprocessing for a rerun on `requested_data`, or None if that data needs a new fit.

    It is that of the stored run `original`, or else the one beside `manifest_path`, which was fitted on `logged_data`.
    """
    if original and _can_reuse_preprocessing(original.config.data, requested_data):
        return load_run_preprocessing(store, original)
    if _can_reuse_preprocessing(logged_data, requested_data):
        return _read_preprocessing(manifest_path.parent)
    return None


def find_sweep_rerun_preprocessing(manifest_path: Path, logged_data: DataConfig) -> Preprocessing | None:
    """Return the preprocessing in the sweep spec beside `manifest_path`, if it was fitted on `logged_data`."""
    spec = SweepSpec.from_file(manifest_path.with_name(SWEEP_SPEC_FILENAME))
    return spec.data_info if spec and spec.has_same_data(logged_data) else None


def find_resumed_sweep_spec(store: Store, sweep_name: str | None, data: DataConfig) -> SweepSpec | None:
    """Return the stored spec of `sweep_name` if it has the same `data`, or else None.

    The resumed sweep reuses that spec's reader version and its preprocessing, `data_info`.
    """
    spec = SweepSpec.find_in_store(store, compute_sweep_id(sweep_name)) if sweep_name else None
    if not spec:
        return None
    from pipeline.stages.download import download_data  # it imports the readers, which `rerun` does not need yet

    hashed_data = download_data(data.model_copy(update={"reader": spec.base_config.data.reader})).data_config
    return spec if spec.has_same_data(hashed_data) else None


def get_finalist_preprocessing(spec: SweepSpec) -> Preprocessing | None:
    """Return the preprocessing for the repeats of `confirm`, or None if each fits its own on its training rows.

    The sweep's is reused if the repeats keep its split by time, or if a new fit would follow newer reader rules.
    """
    return spec.data_info if spec.has_time_split or spec.base_config.data.reader != READER_VERSION else None


def _can_reuse_preprocessing(original: DataConfig, requested: DataConfig) -> bool:
    """Return whether a run on `requested` data takes the preprocessing that was fitted on `original`.

    A refit fits its own, unless newer reader rules would give the network other inputs than it was tuned on.
    """
    if requested.reader != READER_VERSION and requested.test_fraction == 0:
        original = original.model_copy(update=requested.model_dump(include={"test_fraction", "val_fraction", "folds"}))
    return original.get_identity_fields() == requested.get_identity_fields()


def _read_preprocessing(run_directory: Path) -> Preprocessing | None:
    try:
        return Preprocessing.model_validate_json((run_directory / PREPROCESSING_FILENAME).read_bytes())
    except FileNotFoundError, ValidationError:
        return None
