"""The identity of a sweep: the flattened config values that affect its results. Its hash names the sweep."""

from typing import Any

from pipeline.config.conditional_keys import is_key_active
from pipeline.config.schema import DataConfig, RunConfig, SweepConfig
from pipeline.config.search_space import GroupVariant, SearchSpace
from pipeline.config.tree import flatten_tree
from pipeline.system.files import hash_json

# With one fold, `auto` resolves to these values, which earlier releases stored.
_SINGLE_FOLD_AUTO_VALUES = {"train.calibrate": False, "model.label_smoothing": 0.0}


def build_data_identity(data_config: DataConfig) -> dict[str, Any]:
    """Return the `data.` keys of a sweep's identity.

    The effects of `reader` and of `auto` are covered by the key `data.reading`, and `allow_leak` has none.
    """
    values = {
        key: value
        for key, value in data_config.get_identity_fields().items()
        if key not in ("reader", "allow_leak", "transform")
    }
    values["val_fraction"] = data_config.holdout_fraction
    if data_config.folds == "auto":
        del values["folds"]
    return flatten_tree({"data": values | {"group_identical": bool(data_config.group_identical)}})


def build_variant_identity(
    variant: GroupVariant, space: SearchSpace, base_config: RunConfig, fold_count: int
) -> dict[str, Any]:
    """Return the values of `variant` that are not swept, can be active, and differ from the schema's defaults.

    Each key is prefixed with the variant's config group choices, as in `adam:`.
    """
    config = space.build_config(base_config, {**variant.groups})
    swept_keys = space.get_applicable_keys({**variant.groups})
    fixed_keys = flatten_tree(config.model_dump(exclude_defaults=True)).keys() - swept_keys
    template = flatten_tree(variant.template)
    possible_values = {key: [value] for key, value in template.items()}
    possible_values |= {key: dimension.get_boundary_values() for key, dimension in space.dimensions.items()}
    active_keys = {key for key in fixed_keys if is_key_active(key, possible_values)}
    if fold_count == 1:
        template |= {key: value for key, value in _SINGLE_FOLD_AUTO_VALUES.items() if template.get(key) == "auto"}
        if not template.get("train.calibrate"):
            active_keys.discard("train.calibrate")
    prefix = "".join(f"{choice}:" for choice in variant.groups.values())
    return {prefix + key: value for key, value in template.items() if key in active_keys}


def build_search_identity(sweep_config: SweepConfig, space: SearchSpace) -> dict[str, Any]:
    """Return the `sweep.` keys of a sweep's identity. The budget is not among them, so a sweep can be extended."""
    values: dict[str, Any] = {}
    if sweep_config.start and sweep_config.sampler == "tpe":
        values["start"] = hash_json(sweep_config.start)[:16]
    values |= {key: getattr(sweep_config, key) for key in ("sampler", "pruner", "metric")}
    values |= sweep_config.model_dump(include={"window", "max_parameters"}, exclude_defaults=True)
    values |= {f"space.{key}": dimension.to_canonical_string() for key, dimension in space.dimensions.items()}
    return {f"sweep.{key}": value for key, value in values.items()}
