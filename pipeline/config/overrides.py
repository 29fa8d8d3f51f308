"""Parsing overrides from the command line or a --config file: Hydra's grammar, but paths and names are literal."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from hydra.errors import HydraException

from pipeline.config.hydra_private import Override, OverridesParser
from pipeline.config.tree import flatten_tree
from pipeline.errors import InputError, redact_credentials

CONFIG_GROUPS = ("data", "model", "optimizer", "augment", "sweep", "launcher", "experiment")
_LITERAL_STRING_KEYS = (
    "data.path", "data.test_path", "data.sha256", "data.test_sha256", "data.group", "data.weight", "data.time",
    "data.sheet", "data.separator", "data.encoding", "store.dir", "store.tracking_uri", "sweep.name",
    "sweep.start_from", "launcher.partition", "launcher.account", "launcher.memory",
)  # fmt: skip
_LITERAL_LIST_KEYS = ("data.target", "data.drop", "launcher.setup")
# In a file or in Python, these select their section's group, so that both `data` and `data.path` can be set.
_GROUP_NAME_KEYS = ("data.name", "model.name", "optimizer.name", "launcher.name")
_SECTION_KEYS = (
    *CONFIG_GROUPS, "train", "runtime", "store", "sweep.space", "data.types", "data.formats", "launcher.options",
)  # fmt: skip


@dataclass(frozen=True)
class Overrides:
    """Parsed overrides by dotted key, separated by how they are applied."""

    groups: dict[str, str] = field(default_factory=dict)  # config group choices, as in optimizer=sgd
    values: dict[str, Any] = field(default_factory=dict)  # single values, which may contain `${...}`
    literals: dict[str, Any] = field(default_factory=dict)  # paths and names, which are never interpolated
    sweeps: dict[str, str] = field(default_factory=dict)  # unparsed sweep expressions, as in model.width=32,64


def parse_overrides(arguments: list[str], config_path: Path | None = None) -> Overrides:
    """Parse the key=value `arguments`, which take precedence over the YAML file at `config_path`.

    Raises InputError for malformed input. Whether a key exists is checked later, during composition.
    """
    assignments = []
    for argument in arguments:
        key, separator, text = argument.lstrip("+").partition("=")
        if not separator or not key:
            raise InputError(f"Expected key=value, found {redact_credentials(argument)!r}.")
        if re.search(r"^\*\*\*$|://\*\*\*@|\?\*\*\*$", text):
            raise InputError(f"{key} was redacted as *** when this command was printed. Replace *** with its value.")
        assignments.append((key, text))
    overrides, argument_keys = Overrides(), {key.removeprefix("sweep.space.") for key, _ in assignments}
    for key, value in _read_config_file(config_path).items() if config_path else ():
        if key.removeprefix("sweep.space.") not in argument_keys:
            _add_file_override(overrides, key, value)
    for key, text in assignments:
        _add_override(overrides, key, text)
    return overrides


def parse_override_value(key: str, text: str) -> Override:
    """Parse the value or sweep expression `text` with Hydra's grammar. On failure, an InputError names `key`."""
    try:
        return OverridesParser.create().parse_overrides([f"key={text}"])[0]
    except HydraException as error:
        has_credentials = redact_credentials(text) != text  # Hydra's message would quote them
        cause = "it is not a valid value for this key" if has_credentials else str(error).splitlines()[0]
        raise InputError(f"Cannot read {key}={redact_credentials(text)}: {cause}") from None


def to_override_arguments(values_by_key: dict[str, Any]) -> list[str]:
    """Return key=value arguments for Python values by dotted key. A list is swept, unless its key takes a list."""
    arguments = []
    for key, value in values_by_key.items():
        if isinstance(value, str) or not isinstance(value, Iterable):
            text = _format_value(value)
        elif key in _LITERAL_LIST_KEYS:
            csv.writer(buffer := io.StringIO(), lineterminator="").writerow(value)
            text = f"[{buffer.getvalue()}]"
        else:
            text = ",".join(map(_format_value, value))
            text = f"[{text}]" if key == "sweep.start" else text
        arguments.append(f"{_normalize_group_key(key)}={text}")
    return arguments


def _format_value(value: Any) -> str:
    """Return a scalar or a dict in Hydra's grammar. A nested dict is flattened to dotted keys."""
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_format_value(item)}' for key, item in flatten_tree(value).items())}}}"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _normalize_group_key(key: str) -> str:
    """Return the group that `key` selects, such as data for data.name, or else `key` itself."""
    return key.removesuffix(".name") if key in _GROUP_NAME_KEYS else key


def _add_override(overrides: Overrides, key: str, text: str) -> None:
    """Parse `text` and store it under `key` in the matching field of `overrides`, replacing any earlier value."""
    for mapping in (overrides.groups, overrides.values, overrides.sweeps):
        mapping.pop(key, None)
    if key in _LITERAL_STRING_KEYS or key.startswith(("data.types.", "data.formats.")):
        overrides.literals[key] = None if text == "null" else _strip_quotes(text)
    elif key.startswith("launcher.options."):
        overrides.literals[key] = True if text == "true" else _strip_quotes(text)
    elif key in _LITERAL_LIST_KEYS:
        overrides.literals[key] = _parse_string_list(text)
    elif key.startswith("sweep.space."):
        overrides.values[key] = None if text == "null" else _strip_quotes(text)
    elif (override := parse_override_value(key, text)).is_sweep_override():
        overrides.sweeps[key] = text
    elif key in CONFIG_GROUPS:
        if not isinstance(override.value(), str | list | None):
            raise InputError(f"{key}={text}: {key} is a group, and takes the name of a file in conf/{key}/.")
        overrides.groups[key] = text
    else:
        overrides.values[key] = override.value()


def _add_file_override(overrides: Overrides, key: str, value: str | list[Any]) -> None:
    """Add a `value` from `_read_config_file` to `overrides`. A list is swept, unless `key` takes a list."""
    if isinstance(value, str):
        if value.count("(") > value.count(")") and key not in _LITERAL_STRING_KEYS + _LITERAL_LIST_KEYS:
            raise InputError(f"--config: {key} is truncated at {value}. Within {{ }}, put a range in quotes.")
        _add_override(overrides, key, "null" if value in ("", "~") else value)
    elif key in _LITERAL_LIST_KEYS:
        overrides.literals[key] = value
    elif key == "sweep.start":
        points = [flatten_tree(item) if isinstance(item, dict) else {"": item} for item in value]
        overrides.values[key] = [
            {name: parse_override_value(key, text).value() for name, text in point.items()} for point in points
        ]
    else:
        _add_override(overrides, key, ",".join(map(str, value)))


def _read_config_file(path: Path) -> dict[str, Any]:
    """Return the unparsed strings and lists in the YAML file at `path`, by dotted key.

    Raises InputError if the file is unreadable, is not a mapping, repeats a key or is a logged config.
    """
    try:
        with path.open("rb") as stream:
            root_node = yaml.compose(stream, yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(redact_credentials(f"--config: cannot read {path}: {error}")) from None
    if root_node and not isinstance(root_node, yaml.MappingNode):
        raise InputError(f"--config: {path} must hold keys and their values, as in `seed: 1`.")
    values_by_key: dict[str, Any] = {}
    for key, node in _iterate_leaf_nodes(root_node) if root_node else ():
        # Scalars stay strings, to be parsed as on the command line. YAML would read a column named `no` as false.
        value = yaml.BaseLoader("").construct_object(node, deep=True)
        if key == "format":
            raise InputError(f"--config: {path} is a logged config. Pass it to `densesweep rerun`.")
        if (key := _normalize_group_key(key)) in values_by_key:
            raise InputError(f"--config: {path} sets {key} twice, the second time in line {node.start_mark.line + 1}.")
        if value != "" or key not in _SECTION_KEYS:  # a section may be empty, as when its lines are commented out
            values_by_key[key] = value
    return values_by_key


def _iterate_leaf_nodes(mapping_node: yaml.Node, prefix: str = "") -> Iterator[tuple[str, yaml.Node]]:
    """Yield the dotted key and node of each leaf of `mapping_node`, including duplicates, which loading would hide."""
    for key_node, value_node in mapping_node.value:
        if isinstance(value_node, yaml.MappingNode):
            yield from _iterate_leaf_nodes(value_node, f"{prefix}{key_node.value}.")
        else:
            yield f"{prefix}{key_node.value}", value_node


def _strip_quotes(text: str) -> str:
    """Return `text` without one pair of matching quotes around it."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _parse_string_list(text: str) -> list[str]:
    """Return the items of `text`, which is a CSV row in square brackets, a single item, or null for none."""
    if not (text.startswith("[") and text.endswith("]")):
        return [] if text == "null" else [_strip_quotes(text)]
    return [_strip_quotes(item.strip()) for item in next(csv.reader([text[1:-1]], skipinitialspace=True), [])]
