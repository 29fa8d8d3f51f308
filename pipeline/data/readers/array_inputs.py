"""Chunked reading of arrays and image files for prediction."""

import math
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from pipeline.config.schema import READER_VERSION
from pipeline.data.readers import arrays, images
from pipeline.data.readers.image_files import list_images
from pipeline.errors import InputError
from pipeline.serving.features import ArrayFeatures, chunk_row_indices, is_image, slice_rows
from pipeline.system import machine


def read_array_chunks(
    path: Path, features: ArrayFeatures, array_name: str | None, log_message: Callable[[str], None] = lambda _: None
) -> Iterator[np.ndarray]:
    """Yield the rows of the .npy or .npz file `path` in chunks, then pass the count of outliers to `log_message`.

    `array_name` selects an array of an .npz file. If None, it is the file's only array, or else `x` or `x_test`.
    """
    outlier_count = 0
    for chunk in _read_file_chunks(path, features, array_name):
        yield chunk  # first, so that the caller rejects a wrong shape or dtype
        if features.bounds:
            outlier_count += int(np.count_nonzero(features.bounds.find_outliers(chunk.reshape(-1, *features.shape))))
    if outlier_count:
        log_message(f"{outlier_count:,} value(s) lie far outside the training range, and count as its nearest bound.")


def _read_file_chunks(path: Path, features: ArrayFeatures, array_name: str | None) -> Iterator[np.ndarray]:
    """Yield chunks of rows with the reader for the suffix of `path`. Raise InputError for any other suffix."""
    if path.suffix.lower() == ".npy":
        with arrays.translate_array_errors(path):
            x = np.load(path, mmap_mode="r", allow_pickle=False)
        x = np.atleast_1d(x)
        for row_indices in chunk_row_indices(np.arange(len(x)), max(1, x[:1].size)):
            yield x[row_indices[0] : row_indices[-1] + 1] if len(row_indices) else x
    elif path.suffix.lower() == ".npz":
        yield from _read_npz_chunks(path, array_name)
    else:
        image_formats = ", an image or a directory of images" if is_image(features.shape) else ""
        raise InputError(f"{path}: this model takes an .npy or .npz file{image_formats}.")


def _read_npz_chunks(path: Path, array_name: str | None) -> Iterator[np.ndarray]:
    """Yield chunks of one array, decompressed as they are read, since an archive cannot be memory-mapped."""
    with arrays.translate_array_errors(path), zipfile.ZipFile(path) as archive:
        names = [entry.removesuffix(".npy") for entry in archive.namelist()]
        default_names = [name for expected in ("x", "x_test") for name in names if name.lower() == expected]
        array_name = array_name or (names[0] if len(names) == 1 else next(iter(default_names), None))
        if array_name not in names:
            raise InputError(f"{path} holds {', '.join(names)}. Choose one with --array.")
        with archive.open(f"{array_name}.npy") as file:
            is_version_1 = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
            shape, is_fortran_order, dtype = read_header(file)
            if is_fortran_order or dtype.hasobject or not math.prod(shape or [0]):
                machine.require_memory(
                    math.prod(shape) * dtype.itemsize,
                    f"Decompressing {array_name} of {path}",
                    "Save it in C order, or as .npy.",
                )
                yield np.lib.format.read_array(archive.open(f"{array_name}.npy"), allow_pickle=False)
                return
            row_size = math.prod(shape[1:])
            for row_indices in chunk_row_indices(np.arange(shape[0]), row_size):
                content = file.read(len(row_indices) * row_size * dtype.itemsize)
                yield np.frombuffer(content, dtype).reshape(len(row_indices), *shape[1:])


def read_image_chunks(
    path: Path, features: ArrayFeatures, log_message: Callable[[str], None] = lambda _: None
) -> Iterator[tuple[list[str], np.ndarray]]:
    """Yield chunks of relative file names and pixels, of shape (images, *features.shape), from an image or directory.

    `log_message` gets the counts of a directory's skipped entries. Raise InputError if the model takes no images.
    """
    if (
        not is_image(features.shape)
        or features.shape[2:] == [4]
        or (features.dtype != "uint8" and features.bit_depth == 8)
    ):
        raise InputError(f"This model takes {features.dtype} arrays of shape {tuple(features.shape)}, not images.")
    root, names = path.parent, [path.name]
    if path.is_dir():
        listing = list_images(path, READER_VERSION)
        root, names = path, listing.image_paths
        for note in listing.describe_skipped():
            log_message(note)
    for row_slice in slice_rows(len(names), math.prod(features.shape)):
        paths = [root / name for name in names[row_slice]]
        pixels, _ = images.load_images(paths, features.shape, features.bit_depth, features.background_level)
        yield names[row_slice], pixels
