"""A sweep's specification, stored as plan.json: its search space, data, objective and name."""

import functools
import math
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from pipeline.config.schema import (
    MAX_TRIALS,
    TRAINING_VERSION,
    DataConfig,
    PositiveInt,
    RootConfig,
    RunConfig,
    ScheduleTruncations,
    SweepConfig,
    TableDataConfig,
)
from pipeline.config.search_space import SearchPoint, SearchSpace, is_exhaustive_sweep
from pipeline.config.tree import describe_differences
from pipeline.data.dataset import DataInfo
from pipeline.errors import CorruptFileError, InputError
from pipeline.evaluation.metrics import METRICS, list_default_metrics
from pipeline.search.sweep_identity import build_data_identity, build_search_identity, build_variant_identity
from pipeline.serving.stored_keys import STORED_MODEL_CONFIG
from pipeline.store.migrations import migrate_sweep_spec_json
from pipeline.store.paths import build_child_key, compute_sweep_id
from pipeline.store.record_types import FinalistRecord, RunKey, RunState, TrialRecord, get_experiment_name
from pipeline.store.store import Store
from pipeline.system.files import hash_json, read_bytes_with_retry, write_text_atomically
from pipeline.training.auto_config import count_parameters, require_model_memory, resolve_auto_values

SWEEP_SPEC_FILENAME = "plan.json"


class TrialSummary(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """The attributes of a finished `TrialRecord` that a rerun of its sweep repeats or compares with."""

    window: PositiveInt | None
    params: SearchPoint
    state: RunState
    epochs: int
    weights_sha256: str | None
    truncations: ScheduleTruncations = Field(default=[], alias="shortened")


class SweepSpec(BaseModel, frozen=True):
    """Everything that a worker needs to build the trials of a sweep."""

    model_config = STORED_MODEL_CONFIG

    name: str
    base_config: RunConfig
    space: SearchSpace
    sweep_config: SweepConfig  # its metric is never `auto`
    data_info: DataInfo
    arguments: list[str]  # the command line, from which the report's suggested commands are built
    training_version: int = 1
    metric_sha256: str | None = None  # of a custom metric's source; store formats 1 and 2 did not record it
    has_custom_muon: bool = False  # in store formats 1 and 2, a custom model with optimizer=muon trained with Adam
    original_trials: list[TrialSummary] = []  # the trials of the sweep that this one reruns
    rerun_of: RunKey | None = None  # that sweep, if it is in this store

    @staticmethod
    def from_config(
        config: RootConfig,
        space: SearchSpace,
        data_info: DataInfo,
        arguments: list[str],
        metric_sha256: str | None = None,
    ) -> SweepSpec:
        """Return the spec with its metric resolved and, without `sweep.name`, a name derived from its identity.

        Raise InputError if a model exceeds the memory, the metric does not apply, or a grid has no allowed point.
        """
        boundary_configs = [
            resolve_auto_values(boundary, data_info) for boundary in space.build_boundary_configs(config)
        ]
        for boundary in boundary_configs:
            if count_parameters(boundary, data_info) <= (config.sweep.max_parameters or math.inf):
                require_model_memory(boundary, data_info)
        losses = {(boundary.model.head, boundary.model.loss) for boundary in boundary_configs}
        metric = _resolve_metric(config.sweep.metric, data_info, has_single_loss=len(losses) == 1)
        sweep_config = config.sweep.model_copy(update={"metric": metric})
        spec = SweepSpec(
            name="",
            base_config=config.to_run_config(),
            space=space,
            sweep_config=sweep_config,
            data_info=data_info,
            arguments=arguments,
            training_version=TRAINING_VERSION,
            metric_sha256=metric_sha256,
            has_custom_muon=any(
                boundary.model.architecture_name == "custom" and boundary.optimizer.name == "muon"
                for boundary in boundary_configs
            ),
        )
        if sweep_config.sampler == "grid":
            if not spec.grid_points:
                raise InputError(spec.parameter_limit_message)
            sweep_config = sweep_config.model_copy(update={"trials": min(sweep_config.trials, len(spec.grid_points))})
        name = sweep_config.name or f"{get_experiment_name(config.data)}-{hash_json(spec.identity)[:8]}"
        return spec.model_copy(update={"name": name, "sweep_config": sweep_config})

    @staticmethod
    def from_store(store: Store, parent_id: str) -> SweepSpec:
        """Return the spec of the sweep `parent_id`. Raise CorruptFileError if it is missing or invalid."""
        if not (spec := SweepSpec.find_in_store(store, parent_id)):
            remedy = "Run the sweep's command again, which rebuilds it."
            raise CorruptFileError(_get_spec_path(store, parent_id), remedy)
        return spec

    @staticmethod
    def find_in_store(store: Store, parent_id: str) -> SweepSpec | None:
        """Return the spec of the sweep `parent_id`, or None if it is missing or invalid."""
        return SweepSpec.from_file(_get_spec_path(store, parent_id))

    @staticmethod
    def from_file(path: Path) -> SweepSpec | None:
        """Return the spec at `path`, in any format, or None if it is missing or invalid."""
        try:
            return SweepSpec.model_validate_json(migrate_sweep_spec_json(read_bytes_with_retry(path)))
        except FileNotFoundError, ValidationError:
            return None

    def write_to_store(self, store: Store) -> None:
        write_text_atomically(_get_spec_path(store, self.parent_id), self.model_dump_json(indent=1), durable=True)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """The values that affect the sweep's results, and no others, by dotted key."""
        identity = build_data_identity(self.base_config.data)
        identity["data.reading"] = hash_json(self.data_info.get_fingerprint_values())[:16]
        identity["training_version"] = self.training_version
        for variant in self.space.variants:
            identity |= build_variant_identity(variant, self.space, self.base_config, self.data_info.fold_count)
        if self.has_custom_muon:
            identity["optimizer.muon_on_custom_model"] = True
        if self.metric_sha256:
            identity["sweep.metric_sha256"] = self.metric_sha256
        return identity | build_search_identity(self.sweep_config, self.space)

    def has_same_data(self, data_config: DataConfig) -> bool:
        """Return whether `data_config` has this sweep's file contents and data options."""
        return build_data_identity(self.base_config.data) == build_data_identity(data_config)

    def adopt_stored_name(self, store: Store) -> SweepSpec:
        """Return this spec under the generated name of a sweep in `store` with the same identity, if there is one.

        An earlier release may have hashed the identity differently. An explicit `sweep.name` is never replaced.
        """
        if self.sweep_config.name:
            return self
        generated_name_pattern = re.compile(re.escape(self.name[:-8]) + "[0-9a-f]{8}")
        for parent_id in [self.parent_id, *store.records.list_parent_ids()]:
            stored_spec = SweepSpec.find_in_store(store, parent_id)
            if (
                stored_spec
                and generated_name_pattern.fullmatch(stored_spec.name)
                and self.has_same_data(stored_spec.base_config.data)
                and stored_spec.identity == self.identity
            ):
                return self.model_copy(update={"name": stored_spec.name})
        return self

    def require_same_identity(self, store: Store) -> None:
        """Raise InputError if `store` has a sweep of this name with a different identity."""
        if (stored_spec := SweepSpec.find_in_store(store, self.parent_id)) and stored_spec.identity != self.identity:
            differences = "".join(f"\n  {line}" for line in describe_differences(stored_spec.identity, self.identity))
            raise InputError(
                f"The sweep {self.name} was started with a different config:{differences}\n"
                "Restore these values, or choose another sweep.name."
            )

    @property
    def parent_id(self) -> str:
        return compute_sweep_id(self.name)

    @property
    def metric(self) -> str:
        return self.sweep_config.metric

    @property
    def planned_trial_count(self) -> int | None:
        """`sweep.trials`, or None if only `sweep.timeout` limits the number of trials."""
        trial_count = self.sweep_config.trials
        return None if self.sweep_config.timeout and trial_count == MAX_TRIALS else trial_count

    @property
    def budget_description(self) -> str:
        """The budget as text, such as "40 trials or 600 s"."""
        count, timeout = self.planned_trial_count, self.sweep_config.timeout
        limits = [f"{count} trial{'s' * (count != 1)}" if count else "", f"{timeout:g} s" if timeout else ""]
        return " or ".join(filter(None, limits))

    @property
    def is_experiment(self) -> bool:
        """Whether this is a grid or has replicates, whose trials must stay comparable and so are never truncated."""
        return is_exhaustive_sweep(self.sweep_config, self.space)

    def build_arguments(self, overrides: dict[str, str]) -> list[str]:
        """Return the sweep's command line with `overrides`, and without `sweep.name`, which has one identity."""
        replaced_keys = (*overrides, "sweep.name")
        arguments = [word for word in self.arguments if word.lstrip("+").partition("=")[0] not in replaced_keys]
        arguments += [f"{key}={value}" for key, value in overrides.items()]
        return sorted(arguments, key=lambda word: word.startswith("--"))

    @property
    def first_repeat_index(self) -> int:
        """The first repeat that `confirm` uses. On small data, format 1 selected the winner on repeats 1 to 3."""
        return 4 if self.data_info.has_small_validation_set else 1

    @property
    def has_time_split(self) -> bool:
        return isinstance(self.base_config.data, TableDataConfig) and self.base_config.data.time is not None

    @property
    def ensemble_size(self) -> int:
        """`sweep.ensemble` with `auto` resolved. 1 means no ensemble."""
        if self.sweep_config.ensemble == "auto":
            # Among replicates, ensemble selection would overfit to the seeds with the best validation scores.
            return 8 if self.data_info.fold_count > 1 and self.replicate_count == 1 else 1
        return int(self.sweep_config.ensemble)

    @property
    def replicate_count(self) -> int:
        """The number of seeds that each configuration is trained with."""
        return int(dimension.cardinality) if (dimension := self.space.dimensions.get("seed")) else 1

    @functools.cached_property
    def grid_points(self) -> list[SearchPoint]:
        """The points of a grid search that are within `sweep.max_parameters`, by trial number."""
        return [point for point in self.space.enumerate_grid() if self.is_within_parameter_limit(point)]

    def is_within_parameter_limit(self, point: SearchPoint) -> bool:
        """Return whether the model at `point` has at most `sweep.max_parameters` parameters, if that is set."""
        if not (max_parameters := self.sweep_config.max_parameters):
            return True
        config = resolve_auto_values(self.space.build_config(self.base_config, point), self.data_info)
        return count_parameters(config, self.data_info) <= max_parameters

    @property
    def parameter_limit_message(self) -> str:
        """The error message for a space without any point within `sweep.max_parameters`."""
        fold_note = f", which counts all {self.data_info.fold_count} folds" if self.data_info.fold_count > 1 else ""
        return f"No network in the space is within sweep.max_parameters={self.sweep_config.max_parameters}{fold_note}."

    def get_starting_point(self, number: int) -> SearchPoint:
        """Return the values in the search space that `sweep.start` fixes for trial `number`. It applies only to TPE."""
        starting_points = self.sweep_config.start if self.sweep_config.sampler == "tpe" else []
        index, dimensions = number // self.replicate_count, self.space.dimensions
        point = starting_points[index] if index < len(starting_points) else {}
        return {key: value for key, value in point.items() if key in dimensions and dimensions[key].has_value(value)}

    def get_original_trial(self, number: int) -> TrialSummary | None:
        """Return trial `number` of the sweep that this one reruns, or None if there is none."""
        return self.original_trials[number] if number < len(self.original_trials) else None

    def apply_objective(self, config: RunConfig) -> RunConfig:
        """Return `config` with `train.metric` set if the objective is not a default or changes the decision rule."""
        target = self.data_info.target
        is_default_metric = self.metric in ("loss", *list_default_metrics(target))
        changes_decision = self.metric == "accuracy" and target.uses_balanced_decision
        if is_default_metric and not changes_decision:
            return config
        return config.replace_keys(train={"metric": self.metric})

    def get_finalist_key(self, trial: TrialRecord, repeat_index: int) -> RunKey:
        """Return the key of the run in which `confirm` retrains `trial` for `repeat_index`."""
        suffix = "-seed" if self.has_time_split else ""  # format 2 has repeats on earlier periods under the plain key
        return build_child_key(self.parent_id, FinalistRecord, f"{trial.number:05}-{repeat_index:03}{suffix}")

    def get_trial_key(self, number: int) -> RunKey:
        return build_child_key(self.parent_id, TrialRecord, f"{number:05}")

    def build_trial_record(self, number: int, point: SearchPoint, window: int | None) -> TrialRecord:
        """Return the queued, unsaved record of trial `number`, with the resolved config at `point`."""
        config = self.apply_objective(self.space.build_config(self.base_config, point))
        config = resolve_auto_values(config, self.data_info)
        return TrialRecord(
            key=self.get_trial_key(number),
            name=f"#{number} {format_point(point)}",
            experiment=get_experiment_name(config.data),
            config=config,
            number=number,
            params=point,
            window=window,
        )


def format_point(point: SearchPoint) -> str:
    """Return `point` abbreviated for a run's name, such as "relu width=64 lr=0.003"."""
    abbreviations = {"learning_rate": "lr", "stop_epoch": "epochs"}
    values_by_name = {
        key.rpartition(".")[2]: f"{value:.2g}" if isinstance(value, float) else value for key, value in point.items()
    }
    return " ".join(
        str(value) if name in ("activation", "optimizer") else f"{abbreviations.get(name, name)}={value}"
        for name, value in values_by_name.items()
    )


def _get_spec_path(store: Store, parent_id: str) -> Path:
    return store.paths.get_run_directory(RunKey(parent_id)) / SWEEP_SPEC_FILENAME


def _resolve_metric(requested: str, data_info: DataInfo, *, has_single_loss: bool) -> str:
    """Return the objective for `sweep.metric=requested`. Raise InputError if it cannot rank the trials."""
    target = data_info.target
    choices = list_default_metrics(target)
    if has_single_loss:  # values of different loss functions are not comparable
        choices.append("loss")
    if requested == "auto":
        # Accuracy is coarse and ignores the probabilities. Under class weights, a few rows dominate the loss.
        can_use_loss = bool(target.classes) and not target.uses_class_weights and has_single_loss
        prefers_loss = data_info.has_fold_axis or (data_info.has_small_validation_set and choices[0] == "accuracy")
        return "loss" if can_use_loss and prefers_loss else choices[0]
    choices += [metric.name for metric in METRICS.values() if metric.is_opt_in and metric.is_applicable(target)]
    if "." not in requested and requested not in choices:  # a dotted name is a custom function
        raise InputError(f"sweep.metric={requested} cannot rank these trials. The choices are: {', '.join(choices)}.")
    return requested
