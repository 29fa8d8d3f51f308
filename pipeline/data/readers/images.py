"""Reading a directory of images with one subdirectory per class, and decoding images of 8 or 16 bits per channel."""

import collections
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from pipeline.config.schema import ImageDataConfig
from pipeline.data.raw_dataset import RawDataset
from pipeline.data.readers import transparency
from pipeline.data.readers.image_files import list_images
from pipeline.data.readers.image_layout import LabelledImage, label_images
from pipeline.errors import InputError
from pipeline.serving.cells import normalize_column_name
from pipeline.serving.features import ArrayFeatures, Preprocessing
from pipeline.system import machine

_MAX_AUTO_IMAGE_SIZE = 64  # pixels on the longer side; the first dense layer grows with the square of this
_IS_16_BIT_RGB_KEY = "is_16_bit_rgb"  # in `Image.info`, set by `_open_image`


def hash_image_files(root: Path, names: list[str]) -> str:
    """Return the SHA-256 hex digest of the relative paths `names` below `root`, and of their content."""
    digest = hashlib.sha256()
    for name in names:
        with open(f"{root}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 - a Path per file doubles the time
            digest.update(os.fsencode(name) + b"\0" + hashlib.sha256(file.read()).digest())
    return digest.hexdigest()


def read_image_dataset(data: ImageDataConfig, root: Path, stored: Preprocessing | None = None) -> RawDataset:
    """Read the labelled images below `root`, resized to one size, and without a channel axis if all are grey.

    `stored`, an earlier run's preprocessing, fixes the bit depth and the background. If None, both are inferred.
    """
    listing = list_images(root, data.reader)
    images, notes = label_images(root, listing.image_paths, data.reader)
    notes += listing.describe_skipped()
    paths, test_mask = [root / image.path for image in images], np.array([image.is_test for image in images])
    training_paths = [path for path, is_test in zip(paths, test_mask, strict=True) if not is_test]
    width, height = _choose_image_size(training_paths, data.image_size)
    machine.require_memory(
        6 * len(paths) * width * height * 3,
        f"Reading {len(paths):,} images of {width} x {height}",
        "Lower data.image_size.",
    )
    if stored and isinstance(stored.features, ArrayFeatures):
        background = stored.features.background_level
        x, bit_depth = load_images(paths, [height, width, 3], stored.features.bit_depth, background)
    else:
        x, bit_depth, background = _load_on_best_background(paths, [height, width, 3])
        if background not in (None, transparency.WHITE_LEVEL):
            notes.append(
                f"Transparent pixels are read as grey level {background}, since shapes would be invisible on white."
            )
    if all((pixels[..., :1] == pixels).all() for pixels in x):
        x = x[..., 0].copy()
    return RawDataset(
        x=x,
        y=pd.DataFrame({"class": _assign_labels(images)}),
        test_mask=test_mask if test_mask.any() else None,
        bit_depth=bit_depth,
        background_level=background,
        notes=notes,
    )


def _assign_labels(images: list[LabelledImage]) -> list[str]:
    """Return the label of each of `images`. train/Cat and val/cat are one class; the siblings a/ and A/ are two."""
    directories = sorted({(image.is_test, image.split_directory, image.class_name) for image in images})
    sibling_counts = collections.Counter((split, normalize_column_name(name)) for _, split, name in directories)
    case_sensitive_keys = {key for (_, key), count in sibling_counts.items() if count > 1}
    first_name_by_key = {normalize_column_name(name): name.strip() for *_, name in reversed(directories)}
    label_by_name = {}
    for *_, name in directories:
        key = normalize_column_name(name)
        label_by_name[name] = name.strip() if key in case_sensitive_keys else first_name_by_key[key]
    return [label_by_name[image.class_name] for image in images]


def _load_on_best_background(paths: Sequence[Path], shape: list[int]) -> tuple[np.ndarray, int, int | None]:
    """Return the result of `load_images` and the background level, chosen so that transparent images stay visible.

    The background level is None if all images are opaque.
    """
    low_contrast_flags = []

    def measure_contrast(_: Path, image: Image.Image, alpha: Image.Image) -> None:
        low_contrast_flags.append(transparency.find_low_contrast_backgrounds(image, alpha))

    x, bit_depth = _decode_images(paths, shape, None, transparency.WHITE_LEVEL, measure_contrast)
    background = transparency.choose_background(low_contrast_flags) if low_contrast_flags else None
    if background not in (None, transparency.WHITE_LEVEL):
        del x  # so that the data is never in memory twice
        x, bit_depth = load_images(paths, shape, None, background)
    return x, bit_depth, background


def load_images(
    paths: Sequence[Path], shape: list[int], bit_depth: int | None, background: int | None = None
) -> tuple[np.ndarray, int]:
    """Return the images at `paths`, resized to `shape` ([height, width] or [height, width, 3]), and their bit depth.

    If `bit_depth` is None, it is inferred. Transparent pixels are composited on the grey level `background`, and an
    image that is invisible on it raises InputError. If `background` is None, 8-bit images use white, unchecked.
    """

    def require_visible(path: Path, image: Image.Image, alpha: Image.Image) -> None:
        if background is not None and transparency.is_invisible(image, alpha, background):
            raise InputError(
                f"{path} becomes blank on grey level {background}, the background for this model's transparent "
                "images. Draw it in the colours of the training images, or save it without transparency."
            )

    return _decode_images(paths, shape, bit_depth, background, require_visible)


def _decode_images(
    paths: Sequence[Path],
    shape: list[int],
    bit_depth: int | None,
    background: int | None,
    on_transparent: Callable[[Path, Image.Image, Image.Image], None],
) -> tuple[np.ndarray, int]:
    """Implement `load_images`, and call `on_transparent(path, image, alpha)` for each image with transparent pixels."""
    x = np.empty((len(paths), *shape), np.uint8 if bit_depth in (None, 8) else np.uint16)
    size, is_rgb = (shape[1], shape[0]), shape[2:] == [3]
    is_8_bit = np.ones(len(paths), bool)
    for index, path in enumerate(paths):
        image = _open_image(path)
        if alpha := transparency.extract_alpha(image):
            on_transparent(path, image, alpha)
        if bit_depth != 8 and (channels := _read_16_bit_channels(path, image)) is not None:
            if alpha and background is not None:
                channels = transparency.composite_levels(channels, alpha, background)
            x, is_8_bit[index] = x.astype(np.uint16, copy=False), False
            resized = [np.asarray(Image.fromarray(channel).resize(size, reducing_gap=3)) for channel in channels]
            pixels = np.stack(resized, axis=-1).round().clip(0, channels.max())
            x[index] = pixels if is_rgb else pixels.mean(-1).reshape(shape)
            continue
        if image.mode[0] in "IF":  # Pillow's conversion would clip these modes to 255
            image = Image.fromarray((_read_16_bit_grey(path, image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = transparency.composite_image(image, transparency.WHITE_LEVEL if background is None else background)
        x[index] = np.asarray(image.convert("RGB" if is_rgb else "L").resize(size, reducing_gap=3)).reshape(shape)
    bit_depth = bit_depth or (8 if is_8_bit.all() else max(9, int(x.max()).bit_length()))
    if bit_depth > 8:
        x[is_8_bit] = np.round(x[is_8_bit] * np.float32((2**bit_depth - 1) / 255))
    return x, bit_depth


def _read_16_bit_grey(path: Path, image: Image.Image) -> np.ndarray:
    """Return the pixels of the mode I `image`. Raise InputError, naming `path`, for mode F or beyond uint16."""
    levels = np.asarray(image)
    if image.mode == "F" or levels.min() < 0 or levels.max() > 65535:
        raise InputError(f"{path} has 32-bit pixels of unknown range. Save it with 8 or 16 bits, or use data=npz.")
    return levels


def _read_16_bit_channels(path: Path, image: Image.Image) -> np.ndarray | None:
    """Return `image`, opened from `path`, as float32 of shape (1 or 3, height, width), or None if it is 8-bit."""
    if image.mode[0] in "IF":
        return _read_16_bit_grey(path, image)[None].astype(np.float32)
    if not image.info[_IS_16_BIT_RGB_KEY]:
        return None
    high_bytes = np.asarray(image, np.float32)[..., :3]
    low_bytes = np.asarray(_open_image(path, keep_low_bytes=True), np.float32)[..., :3]
    return np.moveaxis(256 * high_bytes + low_bytes, -1, 0).copy()


def _open_image(path: Path, *, keep_low_bytes: bool = False) -> Image.Image:
    """Return the decoded image at `path`, with its EXIF orientation applied. Raise InputError if it is unreadable.

    Pillow keeps only the high bytes of 16-bit RGB. `keep_low_bytes` swaps the byte order, so it keeps the low ones.
    """
    try:
        with Image.open(path) as image:
            machine.require_memory(16 * image.width * image.height, f"The image {path}", "Reduce its resolution.")
            is_16_bit_rgb = bool(image.tile and re.search(r"RGB\w?;16", str(image.tile[0].args)))
            if keep_low_bytes:
                image.tile = [tile._replace(args=_swap_byte_order(tile.args)) for tile in image.tile]
            ImageOps.exif_transpose(image, in_place=True)
            image.info[_IS_16_BIT_RGB_KEY] = is_16_bit_rgb
            return image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}. Replace or remove it.") from None


def _swap_byte_order(decoder_arguments: Any) -> Any:
    """Return a tile's `decoder_arguments` (a raw mode such as RGB;16B, or a tuple led by one) in the other order."""
    if isinstance(decoder_arguments, tuple):
        return _swap_byte_order(decoder_arguments[0]), *decoder_arguments[1:]
    return decoder_arguments[:-1] + ("L" if decoder_arguments.endswith("B") else "B")


def _choose_image_size(paths: list[Path], image_size: int | str) -> tuple[int, int]:
    """Return the most frequent (width, height) in a sample of `paths`, scaled so that the longer side is `image_size`.

    "auto" keeps the size, up to `_MAX_AUTO_IMAGE_SIZE`.
    """
    size_counts = collections.Counter(_open_image(path).size for path in paths[:: max(1, len(paths) // 100)])
    width, height = size_counts.most_common(1)[0][0]
    longer_side = max(width, height)
    scale = (min(_MAX_AUTO_IMAGE_SIZE, longer_side) if image_size == "auto" else int(image_size)) / longer_side
    return max(1, round(width * scale)), max(1, round(height * scale))
