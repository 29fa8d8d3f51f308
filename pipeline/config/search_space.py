"""A sweep's hyperparameter search space: its dimensions, the config at each point, and its composition."""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from pipeline.config.compose import ConfigRequest
from pipeline.config.conditional_keys import CONTROLLING_KEYS, is_key_active
from pipeline.config.hydra_private import Transformer
from pipeline.config.overrides import parse_override_value
from pipeline.config.schema import INLINE_TIMEOUT_MESSAGE, MAX_TRIALS, ConfigValue, RootConfig, RunConfig, SweepConfig
from pipeline.config.tree import (
    ConfigTree,
    describe_unknown_key,
    flatten_tree,
    resolve_interpolations,
    set_dotted_key,
    validate_config,
)
from pipeline.errors import InputError

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

SearchPoint = dict[str, ConfigValue]  # a trial's hyperparameters, by dotted key or config group

SWEEPABLE_GROUPS = ("model", "optimizer", "augment")
_SWEEPABLE_SECTIONS = ("seed", *SWEEPABLE_GROUPS, "train")
_INTERDEPENDENT_KEYS = ("model.head", "model.loss", "model.label_smoothing")  # valid only in some combinations


class Dimension(BaseModel, frozen=True):
    """The domain of one hyperparameter: either `choices`, or the numbers from `low` to `high` inclusive."""

    text: str  # the sweep expression as the user wrote it
    choices: list[ConfigValue] | None = None
    low: int | float = 0
    high: int | float = 0
    step: int | float | None = None  # None for a continuous range
    log: bool = False  # whether the range is sampled on a log scale

    @property
    def cardinality(self) -> float:
        """The number of distinct values, which is infinite for a continuous range."""
        if self.choices:
            return len(self.choices)
        return round((self.high - self.low) / self.step) + 1 if self.step else math.inf

    def get_value_at(self, index: int) -> ConfigValue:
        """Return the value at the zero-based `index` of a categorical or discrete dimension."""
        return self.choices[index] if self.choices else round(self.low + index * (self.step or 0), 12)

    def to_canonical_string(self) -> str:
        """Return a description that is the same for all equivalent sweep expressions, such as "5 to 30 by 1"."""
        if self.choices:
            return f"choice({', '.join(map(str, self.choices))})"
        step_text, scale_text = f" by {self.step}" if self.step else "", ", log" if self.log else ""
        return f"{self.low} to {self.high}{step_text}{scale_text}"

    def has_value(self, value: ConfigValue) -> bool:
        """Return whether `value` is one of the choices, or lies within the range and on one of its steps."""
        if self.choices:
            return value in self.choices
        if not (isinstance(value, int | float) and self.low <= value <= self.high):
            return False
        return not self.step or value == self.get_value_at(round((float(value) - self.low) / self.step))

    def get_boundary_values(self) -> list[ConfigValue]:
        """Return all choices, or both ends of the range."""
        return self.choices or [self.low, self.high]

    def to_distribution(self) -> BaseDistribution:
        """Return the equivalent Optuna distribution."""
        from optuna import distributions  # imported late, so that a config error does not wait for it

        low, high, step = self.low, self.high, self.step
        if self.choices:
            return distributions.CategoricalDistribution(self.choices)
        if isinstance(low, int) and isinstance(high, int) and isinstance(step, int):
            return distributions.IntDistribution(low, high, self.log, step)
        return distributions.FloatDistribution(low, high, self.log, step)


class GroupVariant(BaseModel, frozen=True):
    """The config template for one combination of choices of the swept config groups."""

    groups: dict[str, str]  # such as {"optimizer": "sgd"}; empty if no group is swept
    template: ConfigTree  # the sweepable sections, with interpolations unresolved
    pinned: list[str] = []  # dimensions not swept in this variant, since the user's file for one of `groups` sets them


class SearchSpace(BaseModel, frozen=True):
    """A sweep's dimensions by dotted key or group name, and a variant for each combination of the swept groups."""

    dimensions: dict[str, Dimension]
    variants: list[GroupVariant]

    def get_variant(self, point: SearchPoint) -> GroupVariant:
        """Return the variant that the group choices in `point` select."""
        return next(variant for variant in self.variants if variant.groups.items() <= point.items())

    def get_applicable_keys(self, point: SearchPoint) -> list[str]:
        """Return the dimensions that the variant of `point` has and does not pin. Adam, for one, has no momentum."""
        variant = self.get_variant(point)
        unpinned_keys = flatten_tree(variant.template).keys() - variant.pinned
        return [key for key in self.dimensions if key in unpinned_keys]

    def build_point(self, get_value: Callable[[str], ConfigValue]) -> SearchPoint:
        """Return a point with `get_value(key)` for each swept group and each dimension that is active there.

        Controlling keys are requested first: `model.width`, for example, is never requested at depth 0.
        """
        point: SearchPoint = {group: get_value(group) for group in self.variants[0].groups}
        possible_values = {key: [value] for key, value in flatten_tree(self.get_variant(point).template).items()}
        keys = self.get_applicable_keys(point)
        for key in dict.fromkeys([*(key for key in CONTROLLING_KEYS if key in keys), *keys]):
            if is_key_active(key, possible_values):
                point[key] = get_value(key)
                possible_values[key] = [point[key]]
        return {key: point[key] for key in (*self.variants[0].groups, *keys) if key in point}

    def build_config(self, base_config: RunConfig, point: SearchPoint) -> RunConfig:
        """Return the validated config at `point`, with the `data` and `runtime` sections of `base_config`."""
        tree = copy.deepcopy(self.get_variant(point).template)
        for key in point.keys() & self.get_applicable_keys(point):
            set_dotted_key(tree, key, point[key])
        fixed_sections = base_config.model_dump(include={"data", "runtime"})
        # Interpolations may refer to `data`, but a `${` within it is literal text and must not be resolved.
        data_section = {key: value for key, value in fixed_sections["data"].items() if "${" not in repr(value)}
        return validate_config(RunConfig, resolve_interpolations(tree | {"data": data_section}) | fixed_sections)

    def build_boundary_configs(self, base_config: RunConfig) -> list[RunConfig]:
        """Return, for each variant, a config at every boundary value and every combination of interdependent keys."""
        joint_keys: list[str] = [key for key in _INTERDEPENDENT_KEYS if key in self.dimensions]
        combinations = itertools.product(*(self.dimensions[key].get_boundary_values() for key in joint_keys))
        points = [dict(zip(joint_keys, values, strict=True)) for values in combinations]
        other_keys = [key for key in self.dimensions if key not in (*SWEEPABLE_GROUPS, *joint_keys)]
        points += [
            points[0] | {key: value} for key in other_keys for value in self.dimensions[key].get_boundary_values()
        ]
        return [
            self.build_config(base_config, {**variant.groups, **point}) for variant in self.variants for point in points
        ]

    def enumerate_grid(self) -> list[SearchPoint]:
        """Return every distinct point of a grid search. All dimensions must be categorical or discrete."""
        unique_points: dict[str, SearchPoint] = {}
        for variant in self.variants:
            keys = self.get_applicable_keys({**variant.groups})
            dimensions = [self.dimensions[key] for key in keys]
            axes = [map(dimension.get_value_at, range(int(dimension.cardinality))) for dimension in dimensions]
            for values in itertools.product(*axes):
                point = self.build_point({**variant.groups, **dict(zip(keys, values, strict=True))}.__getitem__)
                unique_points[repr(point)] = point
        return list(unique_points.values())


def is_exhaustive_sweep(sweep_config: SweepConfig, space: SearchSpace) -> bool:
    """Return whether the sweep is a grid search or averages over seeds, so that its trials must all run to the end."""
    return sweep_config.sampler == "grid" or "seed" in space.dimensions


def compose_sweep(request: ConfigRequest) -> tuple[RootConfig, SearchSpace]:
    """Return the base config and the search space of the sweep that `request` describes.

    Raises InputError if the config is invalid, or would be at any choice or either end of any range.
    """
    swept_overrides, base_tree = request.overrides.sweeps, request.compose_groups()
    expressions, pinned_keys = _read_space_expressions(request, base_tree), _find_pinned_keys(request)
    expressions = {key: text for key, text in expressions.items() if key not in pinned_keys} | swept_overrides
    dimensions = {key: parse_dimension(key, text) for key, text in sorted(expressions.items())}
    if "model._target_" in dimensions:  # each function has its own arguments and source hash
        raise InputError("model._target_ cannot be swept. Give each function a file in model/, and sweep model=A,B.")

    config, variants = _compose_variants(request, base_tree, dimensions)
    sweepable_keys = {*SWEEPABLE_GROUPS, *(key for variant in variants for key in flatten_tree(variant.template))}
    for key in dimensions.keys() - sweepable_keys:
        # The built-in spaces name keys of the dense network, which a custom model need not have.
        if key in swept_overrides or not key.startswith("model.") or "_target_" not in variants[0].template["model"]:
            tree = config.model_dump()
            if key in flatten_tree(tree) or key in tree:
                raise InputError(f"{key} cannot be swept: trials are comparable only on the same data and runtime.")
            raise InputError(describe_unknown_key(key, tree))
        del dimensions[key]

    space = SearchSpace(dimensions=dimensions, variants=variants)
    _validate_sweep(config, space)
    sweep_config = _apply_dependent_defaults(config.sweep, space, request.get_user_keys())
    return config.model_copy(update={"sweep": sweep_config}), space


def _compose_variants(
    request: ConfigRequest, base_tree: ConfigTree, dimensions: dict[str, Dimension]
) -> tuple[RootConfig, list[GroupVariant]]:
    """Return the first variant's config, and a variant for each combination of the groups among `dimensions`.

    `base_tree` is `request.compose_groups()`. Raises InputError if the variants' `data` sections differ.
    """
    overrides, groups = request.overrides, [key for key in dimensions if key in SWEEPABLE_GROUPS]
    combinations = [
        dict(zip(groups, map(str, choices), strict=True))
        for choices in itertools.product(*(dimensions[group].get_boundary_values() for group in groups))
    ]
    trees = [request.compose_groups(**group_choices) if group_choices else base_tree for group_choices in combinations]
    all_keys = {key for tree in trees for key in flatten_tree(tree)}
    variants, configs = [], []
    for group_choices, tree in zip(combinations, trees, strict=True):
        # An override of a key that only some variants have applies only to those.
        foreign_keys = all_keys - flatten_tree(tree).keys()
        values = {key: value for key, value in overrides.values.items() if key not in foreign_keys}
        variant_request = replace(request, overrides=replace(overrides, values=values))
        template = variant_request.apply_overrides(tree)
        configs.append(variant_request.resolve_template(template))
        default_dimension_keys = dimensions.keys() - overrides.sweeps.keys() - group_choices.keys()
        pinned_keys = sorted(_find_pinned_keys(request, **group_choices) & default_dimension_keys)
        sections = {name: template[name] for name in _SWEEPABLE_SECTIONS}
        variants.append(GroupVariant(groups=group_choices, template=sections, pinned=pinned_keys))
    if any(config.data != configs[0].data for config in configs):
        raise InputError("These choices of model need the data in different forms. Give each a sweep of its own.")
    return configs[0], variants


def _find_pinned_keys(request: ConfigRequest, **group_choices: str) -> set[str]:
    """Return the keys that are not swept because the user has set them, under `group_choices`.

    A value in the user's group file is swept only if the user has also set a `sweep.space` range for it.
    """
    user_keys = request.get_user_keys(**group_choices)
    return {key for key in user_keys if f"sweep.space.{key}" not in user_keys} | request.overrides.values.keys()


def _apply_dependent_defaults(sweep_config: SweepConfig, space: SearchSpace, user_keys: set[str]) -> SweepConfig:
    """Return `sweep_config` with `space`, and with the implied `trials` and `pruner` unless they are in `user_keys`."""
    updates: dict[str, object] = {"space": {key: dimension.text for key, dimension in space.dimensions.items()}}
    has_user_timeout = sweep_config.timeout and "sweep.timeout" in user_keys
    if (sweep_config.sampler == "grid" or has_user_timeout) and "sweep.trials" not in user_keys:
        updates["trials"] = MAX_TRIALS  # the grid's size or the timeout limits the number instead
    if is_exhaustive_sweep(sweep_config, space) and "sweep.pruner" not in user_keys:
        updates["pruner"] = "none"
    return sweep_config.model_copy(update=updates)


def _read_space_expressions(request: ConfigRequest, tree: ConfigTree) -> dict[str, str]:
    """Return the sweep expressions under `sweep.space` in `tree` by key, after the overrides. null removes one."""
    tree = copy.deepcopy(tree)
    for key, value in request.overrides.values.items():
        if key.startswith("sweep.space"):
            set_dotted_key(tree, key, value)
    if not isinstance(space := tree["sweep"]["space"], dict):
        raise InputError("sweep.space must map keys to ranges, as in conf/sweep/default.yaml.")
    return {key: str(expression) for key, expression in flatten_tree(space).items() if expression is not None}


def parse_dimension(key: str, text: str) -> Dimension:
    """Return the dimension of `key` for the Hydra sweep expression `text`. Raises InputError if it is invalid."""
    override = parse_override_value(key, text)
    sweep: Any = override.value()
    is_log = "log" in getattr(sweep, "tags", ())
    if not override.is_sweep_override():
        choices = [sweep]
    elif override.is_interval_sweep() or override.is_range_sweep():
        low, high, step = (sweep.start, sweep.end, None) if override.is_interval_sweep() else _convert_range(key, sweep)
        if low > high:
            raise InputError(f"{key}={text} is empty: its start must lie below its end.")
        if type(low) is int and type(high) is int:
            step = step or 1
        if is_log and (low <= 0 or step not in (None, 1)):
            raise InputError(f"{key}={text}: a log scale needs a range above zero, without a step.")
        return Dimension(text=text, low=low, high=high, step=step, log=is_log)
    elif key in SWEEPABLE_GROUPS and not hasattr(sweep, "list"):
        raise InputError(f"{key}={text}: name the choices, as in optimizer=adam,sgd.")
    else:
        choices = list(override.sweep_iterator(Transformer.encode))
    for value in choices:
        if not isinstance(value, ConfigValue):
            raise InputError(f"{key}: a choice must be a number, a string, true, false or null, not {value}.")
    return Dimension(text=text, choices=list(dict.fromkeys(choices)))


def _convert_range(key: str, range_sweep: Any) -> tuple[Any, Any, Any]:
    """Return the inclusive low, the inclusive high and the positive step of Hydra's half-open `range_sweep`."""
    start, stop, step = range_sweep.start, range_sweep.stop, range_sweep.step
    value_count = math.ceil(round((stop - start) / step, 9)) if step else 0
    if value_count < 1:
        raise InputError(f"{key}: range({start},{stop},{step}) is empty.")
    last_value = round(start + (value_count - 1) * step, 12)
    return min(start, last_value), max(start, last_value), abs(step)


def _validate_sweep(config: RootConfig, space: SearchSpace) -> None:
    """Raise InputError if `config` cannot be swept over `space`, or is invalid at one of the space's boundaries."""
    if not space.dimensions:
        raise InputError("Every key is pinned, so there is nothing to sweep. Use `densesweep train`.")
    if config.data.val_fraction == 0:
        raise InputError("A sweep selects its winner on validation data, and data.val_fraction=0 leaves none.")
    if config.data.test_fraction == 0:
        raise InputError("A sweep scores its winner on test rows. To train that on all rows afterwards, use `refit`.")
    if config.launcher.name == "inline" and config.sweep.trial_timeout:
        raise InputError(INLINE_TIMEOUT_MESSAGE)
    space.build_boundary_configs(config)
    if config.sweep.sampler == "grid":
        for key, dimension in space.dimensions.items():
            if math.isinf(dimension.cardinality):
                raise InputError(f"A grid cannot cover the continuous range of {key}. Pin it, or use choice(...).")
        if (point_count := math.prod(dimension.cardinality for dimension in space.dimensions.values())) > MAX_TRIALS:
            raise InputError(
                f"The grid has {point_count:,} points, and the limit is {MAX_TRIALS:,}. Use sweep.sampler=random."
            )
    elif (seed_dimension := space.dimensions.get("seed")) and seed_dimension.cardinality > config.sweep.trials:
        raise InputError(
            f"Each configuration is trained with every seed, and seed={seed_dimension.text} names more of them than "
            f"sweep.trials={config.sweep.trials}. Name a few, as in seed=0,1,2."
        )
    if config.sweep.max_parameters and any("_target_" in variant.template["model"] for variant in space.variants):
        raise InputError("sweep.max_parameters cannot size a custom model. Limit its arguments instead.")
