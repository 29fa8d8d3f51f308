"""Reading .npz files and the built-in data sets for training."""

import pickle
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from pipeline.config.schema import DataConfig
from pipeline.data.raw_dataset import RawDataset
from pipeline.data.readers import builtin_datasets
from pipeline.data.readers.builtin_datasets import KERAS_ARRAY_NAMES, NamedArrays
from pipeline.errors import InputError, format_truncated_list
from pipeline.system import machine

type NamePair = tuple[str, str]  # the names of an input array and of its label array

_VALIDATION_NAME_PAIRS = [
    (template.format("x", split), template.format("y", split))
    for split in ("val", "valid", "validation", "dev")
    for template in ("{0}_{1}", "{1}_{0}", "{0}{1}")
]


@contextmanager
def translate_array_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions that a corrupt array file raises within the block to an InputError that names `path`."""
    try:
        yield
    except (
        OSError,
        ValueError,
        EOFError,
        MemoryError,  # a corrupt header can declare any size
        zipfile.BadZipFile,
        tarfile.TarError,
        zlib.error,
        pickle.PickleError,
    ) as error:
        raise InputError(f"Cannot read {path}: {error}") from None


def read_array_dataset(data: DataConfig, paths: list[Path]) -> RawDataset:
    """Read `data.name` from `paths`: an .npz file, CIFAR-10's files, four IDX files, or none for a bundled set."""
    if data.name in builtin_datasets.BUNDLED_DATASETS:
        return _build_raw_dataset(builtin_datasets.load_bundled_dataset(data.name), data, data.name)
    with translate_array_errors(paths[0]):
        if data.name == "npz" or paths[0].suffix.lower() == ".npz":
            arrays = load_npz(paths[0])
        elif data.name == "cifar10":
            arrays = builtin_datasets.read_cifar(paths)
        elif len(paths) == 4:
            arrays = builtin_datasets.read_idx(paths)
        else:
            raise InputError(f"data.path={paths[0]} is neither an .npz file nor the directory of the four IDX files.")
    return _build_raw_dataset(arrays, data, str(paths[0]))


def load_npz(path: Path) -> NamedArrays:
    """Return all arrays in `path`. Raise InputError if they and their concatenation would not fit in memory."""
    with zipfile.ZipFile(path) as archive:
        byte_count = sum(entry.file_size for entry in archive.infolist())
    machine.require_memory(2 * byte_count, f"Decompressing and concatenating the arrays of {path}", "Use fewer rows.")
    with np.load(path, allow_pickle=False) as file:
        return {name: file[name] for name in file.files}


def _build_raw_dataset(arrays: NamedArrays, data: DataConfig, source_name: str) -> RawDataset:
    """Validate `arrays`, and concatenate their training, validation and test rows. Errors start with `source_name`."""
    training_pairs, test_pairs = _pair_arrays(list(arrays), data.reader, source_name)
    _validate_pairs(arrays, training_pairs + test_pairs, source_name)

    notes = []
    for x_name, y_name in training_pairs[1:]:
        if test_pairs and _is_row_subset(arrays[x_name], arrays[test_pairs[0][0]]):
            training_pairs.remove((x_name, y_name))
            notes.append(f"Every row of {x_name} is a test row too, so it does not join the training rows.")
        else:
            notes.append(f"The {len(arrays[x_name]):,} row(s) of {x_name} and {y_name} join the training rows.")
    x_names, y_names = zip(*training_pairs, *test_pairs, strict=True)
    if unused_names := [name for name in arrays if name not in x_names + y_names]:
        notes.append(f"Did not use the array(s) {format_truncated_list(unused_names, 20)}.")

    x = np.concatenate([arrays[name] for name in x_names])
    y = np.concatenate([arrays[name].reshape(len(arrays[name]), -1) for name in y_names])
    target_names = ["y"] if y.shape[1] == 1 else [f"y{index}" for index in range(y.shape[1])]
    return RawDataset(
        x=x[:, None] if x.ndim == 1 else x,
        y=pd.DataFrame(np.strings.decode(y) if y.dtype.kind == "S" else y, columns=target_names),
        test_mask=np.arange(len(x)) >= len(x) - len(arrays[x_names[-1]]) if test_pairs else None,
        label_names=dict(enumerate(builtin_datasets.CLASS_NAMES.get(data.name, []))),
        max_class_count=20 if y.dtype.kind == "f" else 1000,
        array_lengths={name: len(arrays[name]) for name in x_names},
        notes=notes,
    )


def _validate_pairs(arrays: NamedArrays, pairs: list[NamePair], source_name: str) -> None:
    """Raise InputError unless each of `pairs` has one label per row, finite values and the first pair's row shape."""
    first_x, first_y = (arrays[name] for name in pairs[0])
    for x_name, y_name in pairs:
        x, y = arrays[x_name], arrays[y_name]
        if not x.ndim or y.ndim not in (1, 2) or len(x) != len(y) or not x.size:
            raise InputError(
                f"{source_name}: {x_name} has shape {x.shape} and {y_name} {y.shape}; expected one label per row."
            )
        if x.shape[1:] != first_x.shape[1:] or y[0].size != first_y[0].size:
            raise InputError(
                f"{source_name}: {x_name} and {y_name}, {x.shape} and {y.shape}, "
                "differ in shape from the training rows."
            )
        require_finite_numbers(x, f"{source_name}: {x_name}")
        if y.dtype.kind not in "US":
            require_finite_numbers(y, f"{source_name}: {y_name}")


def _pair_arrays(names: list[str], reader: int, source_name: str) -> tuple[list[NamePair], list[NamePair]]:
    """Return the training pairs among `names`, validation arrays last, and a list of at most one test pair.

    Names match case-insensitively. Validation arrays are used only if `reader` (data.reader) is 3 or more.
    """
    name_by_lowercase = {name.lower(): name for name in names}

    def find_pairs(*candidates: Sequence[str]) -> list[NamePair]:
        return [(name_by_lowercase[x], name_by_lowercase[y]) for x, y in candidates if {x, y} <= {*name_by_lowercase}]

    training_pairs, test_pairs = find_pairs(KERAS_ARRAY_NAMES[:2]), find_pairs(KERAS_ARRAY_NAMES[2:])
    has_test_array = name_by_lowercase.keys() & set(KERAS_ARRAY_NAMES[2:])
    if not (training_pairs or has_test_array):
        training_pairs = find_pairs(("x", "y"))
    if not training_pairs or (has_test_array and not test_pairs):
        raise InputError(
            f"{source_name} holds {', '.join(names) or 'nothing'}. Expected x and y, or {', '.join(KERAS_ARRAY_NAMES)}."
        )
    return training_pairs + (find_pairs(*_VALIDATION_NAME_PAIRS) if reader >= 3 else []), test_pairs


def _is_row_subset(rows: np.ndarray, other_rows: np.ndarray) -> bool:
    """Return whether each of `rows` also occurs in `other_rows`, compared by a hash of its bytes."""
    row_hashes = {hash(row.tobytes()) for row in other_rows}
    return all(hash(row.tobytes()) in row_hashes for row in rows)


def require_finite_numbers(array: np.ndarray, array_name: str) -> None:
    """Raise an InputError that starts with `array_name` unless `array` is numeric and finite as float32."""
    if array.dtype.kind not in "buif":
        raise InputError(f"{array_name} holds {array.dtype}, not numbers.")
    # min() and max() propagate NaN and allocate no copy. Networks compute in float32.
    limit = np.finfo(np.float32).max
    if array.dtype.kind == "f" and array.size and not -limit <= array.min() <= array.max() <= limit:
        index = np.argwhere(~(np.abs(array) <= limit))[0]
        raise InputError(
            f"{array_name} holds {array[tuple(index)]} at index {index.tolist()}; expected a finite number."
        )
