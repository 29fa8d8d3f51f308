"""The built-in data sets: their download URLs and SHA-256 checksums, and readers for the IDX and CIFAR formats."""

import io
import math
import pickle
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
from xopen import xopen

from pipeline.errors import InputError
from pipeline.system import machine

DOWNLOAD_BASE_URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
FILE_CHECKSUMS = {
    "mnist": {"mnist.npz": "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"},
    "fashion_mnist": {
        "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    },
    "cifar10": {"cifar-10-python.tar.gz": "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"},
}
CLASS_NAMES = {
    "fashion_mnist": [
        "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
    ],
    "cifar10": ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
}  # fmt: skip
BUNDLED_DATASETS = ("digits", "circles")
KERAS_ARRAY_NAMES = ("x_train", "y_train", "x_test", "y_test")
_IDX_FILE_PREFIXES = ("train-images", "train-labels", "t10k-images", "t10k-labels")
_CIFAR_BATCH_NAMES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")

NamedArrays = dict[str, np.ndarray]


def load_bundled_dataset(name: str) -> NamedArrays:
    """Return the arrays `KERAS_ARRAY_NAMES` of `name`, one of `BUNDLED_DATASETS`, which need no download."""
    if name == "digits":
        # Alpaydin and Kaynak's Optical Recognition of Handwritten Digits (UCI, CC BY 4.0): the 1,797 images that
        # scikit-learn ships, as its train_test_split divides them with test_size=359, random_state=0 and stratify.
        with np.load(Path(__file__).with_name("digits.npz")) as file:
            return {array_name: file[array_name] for array_name in KERAS_ARRAY_NAMES}
    generator, y = np.random.RandomState(0), np.arange(2000) % 2  # class 1 is the inner circle
    angles = generator.uniform(0, 2 * np.pi, len(y))
    points = np.where(y, 0.5, 1)[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    x = (points + generator.normal(0, 0.08, points.shape)).round(4)  # rounded, for identical bytes on every machine
    return dict(zip(KERAS_ARRAY_NAMES, (x[:1600], y[:1600], x[1600:], y[1600:]), strict=True))


def find_dataset_files(name: str, directory: Path) -> list[Path]:
    """Return the files of the built-in data set `name` in `directory`: its one archive, or else its separate files.

    Raise InputError if a file is missing.
    """
    paths = sorted(path for path in directory.iterdir() if path.is_file())
    if archives := [path for path in paths if path.name in FILE_CHECKSUMS[name] and len(FILE_CHECKSUMS[name]) == 1]:
        return archives
    prefixes = _CIFAR_BATCH_NAMES if name == "cifar10" else _IDX_FILE_PREFIXES
    matches = [next((path for path in paths if path.name.startswith(prefix)), None) for prefix in prefixes]
    if None in matches:
        missing_prefix = prefixes[matches.index(None)]
        raise InputError(f"data.path={directory} has no file named {missing_prefix}*, which {name} needs.")
    return [path for path in matches if path]


def read_idx(paths: list[Path]) -> NamedArrays:
    """Read four uint8 IDX files, compressed or not. `paths` is in the order of `KERAS_ARRAY_NAMES`."""
    arrays = {}
    for name, path in zip(KERAS_ARRAY_NAMES, paths, strict=True):
        with xopen(path, "rb", threads=0) as file:
            magic = file.read(4)
            if magic[:3] != b"\0\0\x08":
                raise InputError(f"{path} is not an IDX file of bytes.")
            shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
            machine.require_memory(2 * math.prod(shape), f"Loading {path}", "")
            arrays[name] = np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)
    return arrays


def read_cifar(paths: list[Path]) -> NamedArrays:
    """Read CIFAR-10, in its Python or binary version, from `paths`: the tar archive or its six batch files."""
    if len(paths) > 1:
        machine.require_memory(4 * sum(path.stat().st_size for path in paths), f"Loading {paths[0].parent}", "")
        content_by_name = {path.stem: path.read_bytes() for path in paths}
    else:
        with tarfile.open(paths[0]) as archive:
            content_by_name, byte_count = {}, 0
            for entry in archive:
                byte_count += entry.size
                machine.require_memory(4 * byte_count, f"Loading {paths[0]}", "")
                if file := archive.extractfile(entry):
                    content_by_name[Path(entry.name).stem] = file.read()
    if missing_names := [name for name in _CIFAR_BATCH_NAMES if name not in content_by_name]:
        raise InputError(f"{paths[0]} has no {missing_names[0]}, so it is not CIFAR-10.")
    x, y = zip(*(_parse_cifar_batch(content_by_name[name]) for name in _CIFAR_BATCH_NAMES), strict=True)
    return dict(zip(KERAS_ARRAY_NAMES, (np.concatenate(x[:5]), np.concatenate(y[:5]), x[5], y[5]), strict=True))


def _parse_cifar_batch(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels, of shape (images, 32, 32, 3), and the labels in the batch file's `content`."""
    if content[0] < 10:  # the binary version starts with a label, and a pickle with 0x80
        records = np.frombuffer(content, np.uint8).reshape(-1, 3073)
        pixels, labels = records[:, 1:], records[:, 0]
    else:
        batch = _ArrayUnpickler(io.BytesIO(content), encoding="bytes").load()
        pixels, labels = batch[b"data"], np.array(batch[b"labels"])
    return pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels


class _ArrayUnpickler(pickle.Unpickler):
    """Allow only the globals that rebuild a NumPy array: CIFAR-10 is published as pickles, which can run any code."""

    def find_class(self, module: str, name: str) -> Any:
        allowed_globals = {"_reconstruct": np.empty(0).__reduce__()[0], "ndarray": np.ndarray, "dtype": np.dtype}
        if module.partition(".")[0] != "numpy" or name not in allowed_globals:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and a CIFAR-10 batch holds only arrays")
        return allowed_globals[name]
