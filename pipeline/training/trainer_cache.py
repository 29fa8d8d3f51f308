"""A least-recently-used cache of this process's trainers, since tracing one takes longer than a short trial."""

import keras

from pipeline.config.schema import RunConfig
from pipeline.data.dataset import Dataset
from pipeline.models.architecture import get_architecture
from pipeline.models.builder import build_model
from pipeline.system.files import hash_json
from pipeline.training.compiled_trainer import CompiledTrainer

_MAX_TRAINER_COUNT, _MAX_TOTAL_PARAMETERS = 32, 6_000_000

_cached_trainers: dict[str, CompiledTrainer] = {}  # the least recently used first


def get_compiled_trainer(config: RunConfig, dataset: Dataset, *, is_trial_rerun: bool = False) -> CompiledTrainer:
    """Return a trainer of `dataset` at the initial weights of `config`. A later call may reset and return it again.

    See `Architecture.build_network` for `is_trial_rerun`.
    """
    if not get_architecture(config.model).supports_trainer_reuse:
        return CompiledTrainer(config, dataset, _build_initial_model(config, dataset, is_trial_rerun))
    cache_key = _compute_cache_key(config, dataset)
    if trainer := _cached_trainers.pop(cache_key, None):
        if trainer.seed != config.seed:
            trainer.set_initial_weights(_build_initial_model(config, dataset, is_trial_rerun), config.seed)
        trainer.data_directory = dataset.directory
        trainer.reset_state()
    else:
        trainer = CompiledTrainer(config, dataset, _build_initial_model(config, dataset, is_trial_rerun))
    _cached_trainers[cache_key] = trainer
    while (
        len(_cached_trainers) > _MAX_TRAINER_COUNT
        or sum(cached.parameter_count for cached in _cached_trainers.values()) > _MAX_TOTAL_PARAMETERS
    ):
        del _cached_trainers[next(iter(_cached_trainers))]
    return trainer


def _build_initial_model(config: RunConfig, dataset: Dataset, is_trial_rerun: bool) -> keras.Model:
    model = build_model(config, dataset.info, is_trial_rerun=is_trial_rerun)
    get_architecture(config.model).fit_frozen_weights(model, dataset)
    return model


def _compute_cache_key(config: RunConfig, dataset: Dataset) -> str:
    """Return a hash of all that determines a trainer's graphs and initial weights, except for the seed."""
    info = dataset.info
    hyperparameters = config.model_dump(
        include={"model", "optimizer", "augment", "runtime"}, exclude={"optimizer": {"learning_rate"}}
    )
    target = info.target.model_dump(exclude=set() if info.target.uses_class_weights else {"class_counts"})
    key_parts: list[object] = [hyperparameters, info.features.shape, target]
    has_sample_weights = getattr(config.data, "weight", None)
    if info.has_fold_axis or has_sample_weights or get_architecture(config.model).has_fitted_weights():
        # The directory's name hashes the data and its config, but not preprocessing that an earlier run has fitted.
        # That can differ between stores, and under launcher=inline one process serves several.
        key_parts += [info.fold_count, dataset.directory.name, info.features.model_dump_json()]
    return hash_json(key_parts)
