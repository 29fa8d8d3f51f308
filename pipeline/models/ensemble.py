"""An ensemble's config, its members' configs, and the selection of members from their stored predictions."""

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pipeline.config.schema import EnsembleMemberConfig, RunConfig
from pipeline.config.tree import flatten_tree, set_dotted_key, validate_config
from pipeline.data.dataset import Dataset
from pipeline.evaluation.ensemble_selection import EnsembleSelection, select_ensemble
from pipeline.evaluation.result import OUTPUTS_FILENAME
from pipeline.models.refit import get_refit_overrides
from pipeline.store.record_types import RunRecord

_MEMBER_SECTIONS = ("seed", "model", "optimizer", "augment", "train", "runtime")  # in which members may differ
_BLOCK_COUNT = 5  # for cross-validating the selection where the data has a single validation split


def build_ensemble_config(runs: Sequence[RunRecord], weights: Sequence[float]) -> RunConfig:
    """Return the config of `runs[0]`, with `ensemble` listing each run's weight and the keys in which they differ."""
    configs = [run.config for run in runs]
    members = [
        EnsembleMemberConfig(
            weight=float(weight), settings=overrides, refit=get_refit_overrides(run.config, run.metrics)
        )
        for weight, overrides, run in zip(weights, _find_differing_keys(configs), runs, strict=True)
    ]
    # The ensemble is scored on the training rows that every member has predictions for.
    min_fraction = min(config.train.fraction for config in configs)
    return configs[0].replace_keys(train={"fraction": min_fraction}).model_copy(update={"ensemble": members})


def _find_differing_keys(configs: Sequence[RunConfig]) -> list[dict]:
    """Return, for each of `configs`, its values of the dotted keys that are not equal in all of them."""
    trees = [config.model_dump(include=set(_MEMBER_SECTIONS)) for config in configs]
    differences: list[dict] = [{} for _ in configs]
    for section_name in _MEMBER_SECTIONS:
        whole_sections = [{section_name: tree[section_name]} for tree in trees]
        flat_sections = [flatten_tree(section) for section in whole_sections]
        # A section whose keys vary, as they do between optimizers, is stored whole.
        has_same_keys = all(section.keys() == flat_sections[0].keys() for section in flat_sections)
        sections = flat_sections if has_same_keys else whole_sections
        for overrides, section in zip(differences, sections, strict=True):
            overrides |= {
                key: value for key, value in section.items() if any(other[key] != value for other in sections)
            }
    return differences


def build_member_configs(config: RunConfig) -> list[RunConfig]:
    """Return the config of each member of the ensemble `config`; without validation rows, that of its refit."""
    shared_tree, member_configs = config.model_dump(exclude={"ensemble"}), []
    for member in config.ensemble:
        tree = copy.deepcopy(shared_tree)
        for key, value in member.settings.items():
            set_dotted_key(tree, key, value)
        if config.data.val_fraction == 0:
            tree["train"] |= member.refit
        member_configs.append(validate_config(RunConfig, tree))
    return member_configs


def load_member_predictions(run_directories: Sequence[Path], split: str) -> np.ndarray:
    """Return the predictions on `split` that are stored in `run_directories`, of shape (members, rows, outputs).

    Training rows are limited to those within every member's `train.fraction`.
    """
    member_predictions = []
    for run_directory in run_directories:
        with np.load(run_directory / OUTPUTS_FILENAME) as arrays:
            member_predictions.append(arrays[split])
    row_count = min(map(len, member_predictions))
    return np.stack([predictions[:row_count] for predictions in member_predictions])


def select_ensemble_members(config: RunConfig, dataset: Dataset, run_directories: Sequence[Path]) -> EnsembleSelection:
    """Return the ensemble selection on the validation rows among `run_directories`, under the loss of `config`."""
    target, row_indices = dataset.info.target, dataset.splits["val"]
    y, sample_weights = dataset.load_targets(row_indices), dataset.load_sample_weights()
    row_weights = np.ones(len(row_indices)) if sample_weights is None else sample_weights[row_indices]
    if config.model.loss == "cross_entropy" and target.task != "regression":
        loss = "classes" if target.classes and config.model.head == "softmax" else "labels"
    else:
        loss = "mae" if "mae" in (config.model.loss, config.train.metric) else "mse"
    if target.uses_class_weights and target.classes:
        row_weights = row_weights * (y @ target.compute_class_weights())
    has_folds = dataset.info.fold_count > 1
    block_indices = dataset.load_fold_indices() if has_folds else np.arange(len(row_indices)) % _BLOCK_COUNT
    return select_ensemble(load_member_predictions(run_directories, "val"), y, block_indices, loss, row_weights)
