"""Config trees (nested dicts addressed by dotted keys), and their validation against the schema."""

import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from pipeline.config.schema import RootConfig, RunConfig, TableDataConfig
from pipeline.errors import InputError, redact_credentials, suggest_name

ConfigTree = dict[str, Any]

# After these prefixes, the rest of a key is a single user-defined name, which may contain dots.
MAPPING_PREFIXES = ("data.types.", "data.formats.", "sweep.space.", "launcher.options.")
# Discriminated unions. In an error's location, pydantic inserts the union's tag after the section's name.
_UNION_SECTIONS = ("data", "model", "optimizer", "launcher")


def flatten_tree(tree: ConfigTree, prefix: str = "") -> ConfigTree:
    """Return the leaves of `tree` by dotted key, each key preceded by `prefix`. An empty dict is a leaf."""
    leaves: ConfigTree = {}
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            leaves |= flatten_tree(value, f"{prefix}{name}.")
        else:
            leaves[f"{prefix}{name}"] = value
    return leaves


def describe_differences(before: ConfigTree, after: ConfigTree) -> list[str]:
    """Return a line "KEY was OLD and is NEW" for each key in which the flattened trees `before` and `after` differ."""
    changed_keys = sorted(key for key in before.keys() | after.keys() if before.get(key) != after.get(key))
    return [f"{key} was {before.get(key)} and is {after.get(key)}" for key in changed_keys]


def set_dotted_key(tree: ConfigTree, key: str, value: Any) -> None:
    """Set the dotted `key` of `tree` to `value`, in place. Raises InputError if a parent section does not exist."""
    if prefix := next(filter(key.startswith, MAPPING_PREFIXES), None):
        parent_names, leaf_name = prefix.split(".")[:-1], key.removeprefix(prefix)
    else:
        *parent_names, leaf_name = key.split(".")
    node = tree
    for parent_name in parent_names:
        if not isinstance(node.get(parent_name), dict):
            raise InputError(describe_unknown_key(key, tree))
        node = node[parent_name]
    node[leaf_name] = value


def describe_unknown_key(key: str, tree: ConfigTree) -> str:
    """Return the error message for the unknown dotted `key`, with the most likely intended key of `tree`."""
    if key.startswith("data.") and key.removeprefix("data.") in TableDataConfig.model_fields:
        return f"Unknown key {key}. It is a key of tables: add data=table, or in a file `name: table` under data."
    if key == "config":
        return "Unknown key config. A file is passed as --config FILE, and through make as ARGS='--config FILE'."
    known_keys = [name for name in [*flatten_tree(tree), *tree, "experiment"] if name != key]
    section, _, leaf_name = key.partition(".")
    leaf_matches = [name for name in known_keys if name.rpartition(".")[2] == key.rpartition(".")[2]]
    abbreviation_matches = [
        name for name in known_keys if leaf_name and name.startswith(section + ".") and _get_initials(name) == leaf_name
    ]
    if matches := leaf_matches or abbreviation_matches:
        return f"Unknown key {key}. Did you mean {matches[0]}?"
    # The keys of a section share a prefix, so fuzzy matching on whole keys would find every one of them similar.
    has_section = leaf_name and isinstance(tree.get(section), dict)
    sibling_names = [name for name in tree[section] if name != leaf_name] if has_section else []
    if sibling_names and not suggest_name(leaf_name, sibling_names):
        return f"Unknown key {key}. The keys of {section} are {', '.join(sibling_names)}."
    return f"Unknown key {key}.{suggest_name(key, known_keys)}"


def _get_initials(key: str) -> str:
    """Return the initials of the last component of `key`: lr for optimizer.learning_rate."""
    return "".join(word[:1] for word in key.rpartition(".")[2].split("_"))


def resolve_interpolations(tree: ConfigTree) -> ConfigTree:
    """Return `tree` with each `${...}` resolved, or `tree` itself if it has none. Raises InputError on failure."""
    if "${" not in repr(tree):  # the usual case, on which OmegaConf would spend milliseconds per trial
        return tree
    try:
        return OmegaConf.to_container(OmegaConf.create(tree), resolve=True)  # type: ignore[return-value]
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def validate_config[Schema: RunConfig](schema: type[Schema], tree: ConfigTree) -> Schema:
    """Return the resolved `tree` as an instance of `schema`. Raises InputError with a line for each invalid key."""
    try:
        config = schema.model_validate(tree)
    except ValidationError as error:
        raise InputError(_format_validation_error(error, tree)) from None
    if config.data.val_fraction == 0 and (config.train.patience or config.train.keep == "best"):
        key = "train.patience" if config.train.patience else "train.keep=best"
        raise InputError(f"{key} selects an epoch on validation data, and data.val_fraction=0 leaves none.")
    return config


def _format_validation_error(error: ValidationError, tree: ConfigTree) -> str:
    """Return one line per key of `tree` that pydantic's `error` rejects, with its value and what was expected."""
    details_by_key: dict[str, list[Any]] = {}  # a key whose type is a union has one entry per member
    for detail in error.errors():
        location = [str(part) for part in detail["loc"]]
        if location[0] in _UNION_SECTIONS:
            del location[1:2]
        depth = 1 if location[0] == "seed" else 3 if (".".join(location[:2]) + ".") in MAPPING_PREFIXES else 2
        details_by_key.setdefault(".".join(location[:depth]), []).append(detail)
    lines = []
    for key, details in details_by_key.items():
        error_type, actual = details[0]["type"], details[0]["input"]
        if error_type == "extra_forbidden":
            lines.append(describe_unknown_key(key, tree))
        elif error_type == "missing":
            lines.append(f"{key} is missing. A config file of your own can start from a built-in one with `defaults:`.")
        else:
            expected = " or ".join(detail["msg"].removeprefix("Input should be ") for detail in details)
            suggestion = suggest_name(str(actual), re.findall(r"'(\w+)'", expected))
            unit_hint = f" It is {description}." if (description := _get_field_description(key)) else ""
            lines.append(redact_credentials(f"{key}={actual} is invalid: expected {expected}.{unit_hint}{suggestion}"))
    return "\n".join(lines)


def _get_field_description(key: str) -> str | None:
    """Return the schema's description of the dotted `key`. Only keys whose unit is easily mistaken have one."""
    section, _, leaf_name = key.partition(".")
    fields = getattr(RootConfig.model_fields[section].annotation, "model_fields", {})
    return fields[leaf_name].description if leaf_name in fields else None
