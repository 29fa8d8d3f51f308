"""Building a config request from a Python call's mappings, data frames, arrays and functions.

Each becomes an override or a file in the store. From there on a call is the same as a command, so its run can be
reproduced from its logged config.
"""

import re
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.config.compose import ConfigRequest
from pipeline.config.notebook_source import build_module_source
from pipeline.config.overrides import parse_overrides, to_override_arguments
from pipeline.config.tree import flatten_tree
from pipeline.errors import InputError, suggest_name
from pipeline.store.store import Store
from pipeline.system.files import fsync_paths, hash_file, hash_json, write_text_atomically

if TYPE_CHECKING:
    import pandas as pd

type OverrideArgument = str | Mapping[str, Any]
_FUNCTION_KEY_ALIASES = {"model": "model._target_"}


@contextmanager
def open_request(
    overrides: Sequence[OverrideArgument],
    data: Any = None,
    target: Any = None,
    config: str | Path | None = None,
    config_dir: str | Path | None = None,
) -> Iterator[ConfigRequest]:
    """Yield the request for the arguments of `pipeline.sweep`, with `data` and any functions copied into the store.

    Until a record names those copies, only the usage lock held here keeps `clean` and `delete` from removing them.
    """
    arguments, functions_by_key = _split_overrides(overrides)
    if data is None and target is not None:
        raise InputError("target= needs data=. For a file, give data.path and data.target as overrides.")
    request = ConfigRequest.from_overrides(arguments, config_dir, config)
    if data is None and not functions_by_key:
        yield request
        return
    store = Store.open(request.compose_store_config(strict=False).dir, create_missing=True)
    with store.locks.hold_usage_lock():
        arguments += [f"{key}={_store_function(function, store)}" for key, function in functions_by_key.items()]
        data_overrides: dict[str, Any] = {}
        if data is not None:
            if "data.path" in parse_overrides(arguments).literals:
                raise InputError("Give either data= or the override data.path.")
            user_keys = request.overrides.literals
            data_overrides = {  # a column's explicit format takes precedence over the type inferred from its digits
                key: value
                for key, value in _store_data(data, target, store).items()
                if not (key.startswith("data.types.") and key.replace(".types.", ".formats.", 1) in user_keys)
            }
        request = ConfigRequest.from_overrides(to_override_arguments(data_overrides) + arguments, config_dir, config)
        try:
            yield request
        except InputError as error:
            if data is not None:  # the message would name the stored copy, a file that the caller has never seen
                stored_path = str(request.overrides.literals["data.path"])
                error.args = (str(error).replace(stored_path, "data= (its rows counted from 1)"),)
            raise


def build_request(overrides: Sequence[OverrideArgument], config_dir: str | Path | None = None) -> ConfigRequest:
    """Return the request that `open_request` yields, for a call without data, which needs no lock afterwards."""
    with open_request(overrides, config_dir=config_dir) as request:
        return request


def _split_overrides(overrides: Sequence[OverrideArgument]) -> tuple[list[str], dict[str, Any]]:
    """Return `overrides` as command-line arguments, and separately the values that are functions, by config key."""
    arguments: list[str] = []
    functions_by_key: dict[str, Any] = {}
    for override in overrides:
        if isinstance(override, str):
            arguments.append(override)
        elif isinstance(override, Mapping):
            values = flatten_tree(dict(override))
            functions_by_key |= {
                _FUNCTION_KEY_ALIASES.get(key, key): value for key, value in values.items() if callable(value)
            }
            arguments += to_override_arguments({key: value for key, value in values.items() if not callable(value)})
        else:
            raise InputError(
                f"An override is a string or a mapping, not {type(override).__name__}. Give data as data=."
            )
    return arguments, functions_by_key


def _store_function(function: Any, store: Store) -> str:
    """Return the dotted name by which a worker imports `function`.

    A function that is not importable, as in a notebook or a script, is first copied to a module in `store`.
    """
    qualified_name, module_name = getattr(function, "__qualname__", ""), getattr(function, "__module__", "")
    if module_name != "__main__" and getattr(sys.modules.get(module_name), qualified_name, None) is function:
        return f"{module_name}.{qualified_name}"
    source = build_module_source(function)
    module_name = f"notebook_{hash_json(source)[:10]}"
    write_text_atomically(store.paths.code_directory / f"{module_name}.py", source, durable=True)
    return f"{module_name}.{function.__name__}"


def _store_data(data: Any, target: Any, store: Store) -> dict[str, Any]:
    """Write `data` and `target` to a Parquet or .npz file in `store`, and return the overrides that read it.

    The path is content-addressed, so the same call resumes its sweep.
    """
    import numpy as np
    import pandas as pd

    if target is None:
        raise InputError("data= needs target=: a column's name, or an array with a value for each row.")
    temporary_path = store.paths.get_input_path("", f".{uuid.uuid4().hex}")
    temporary_path.parent.mkdir(exist_ok=True)
    try:
        with temporary_path.open("wb") as file:
            if isinstance(data, pd.DataFrame):
                table, overrides = _build_table(data, target)
                table.to_parquet(file, index=False)
                filename = re.sub(r"\W+", "_", " ".join(overrides["data.target"]))[:40] + ".parquet"
            else:
                x, y = np.asarray(data), np.asarray(target)
                if x.dtype.kind not in "buif":
                    raise InputError(f"data= takes a pandas frame, or an array of numbers; not {type(data).__name__}.")
                np.savez(file, x=x, y=y.astype(str) if y.dtype == object else y)
                filename, overrides = "arrays.npz", {"data": "npz"}
        fsync_paths(temporary_path)
        sha256 = hash_file(temporary_path)
        path = store.paths.get_input_path(sha256, filename)
        path.parent.mkdir(exist_ok=True)
        if not path.exists() or hash_file(path) != sha256:  # another call may be reading an intact copy
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    return overrides | {"data.path": str(path)}


def _build_table(frame: pd.DataFrame, target: Any) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return `frame` with its target columns in types that Parquet stores, and the overrides that describe it.

    `target` is a column's name, a list of names, or the target values of each row.
    """
    import pandas as pd

    from pipeline.data.type_inference import is_digit_code

    frame = frame.rename(columns=str)
    if frame.columns.has_duplicates:
        raise InputError(f"The frame has several columns named {frame.columns[frame.columns.duplicated()][0]}.")
    names = [target] if isinstance(target, str | int) else target
    if isinstance(names, list | tuple) and len(names) != len(frame):
        target_names = [str(name) for name in names]
        for name in target_names:
            if name not in frame:
                raise InputError(f"The frame has no column {name}.{suggest_name(name, frame.columns)}")
    else:
        targets = pd.DataFrame(target).rename(columns=lambda name: name if isinstance(name, str) else f"y{name or ''}")
        if len(targets) != len(frame):
            raise InputError(f"target= has {len(targets):,} values, and the frame has {len(frame):,} rows.")
        if isinstance(target, pd.Series | pd.DataFrame) and not targets.index.equals(frame.index):
            raise InputError("target= has another index than the frame. Align the two, or give target.to_numpy().")
        target_names = list(targets.columns)
        if duplicate_names := set(target_names) & set(frame.columns):
            raise InputError(
                f"target= is named {duplicate_names.pop()}, as a column of the frame is. If that column is the target, "
                "give its name as target=. If not, rename one of the two."
            )
        frame = pd.concat([frame.reset_index(drop=True), targets.reset_index(drop=True)], axis=1)

    table = pd.DataFrame(
        {name: _to_parquet_column(column) for name, column in frame.reset_index(drop=True).items()}, copy=False
    )
    # Type inference would read digits in a file as numbers, but here the dtype says that they are categories.
    categorical_names = [name for name in frame if frame[name].dtype == "category" or is_digit_code(table[name])]
    return table, {
        "data": "table",
        "data.target": target_names,
        **{f"data.types.{name}": "category" for name in categorical_names},
    }


def _to_parquet_column(column: pd.Series) -> pd.Series:
    """Return `column` with numbers, booleans and times unchanged, and objects normalized as the Parquet reader does."""
    import pandas as pd

    from pipeline.serving.object_cells import normalize_column

    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    column = column.infer_objects()
    if (type_name := pd.api.types.infer_dtype(column)) in ("complex", "bytes"):
        raise InputError(
            f"The column {column.name} holds {type_name} values. Convert it to real numbers or text, or drop it."
        )
    if column.dtype == "category" and column.cat.categories.dtype.kind not in "biufM":
        column = column.astype(object).infer_objects()  # Parquet would store categorical timedeltas as integers
    return normalize_column(column.set_axis(column.index + 1)).set_axis(column.index)  # errors count rows from 1
