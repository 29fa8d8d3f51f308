"""Random data augmentation of images, from operations that XLA compiles for a CPU and for a GPU."""

import math

import numpy as np
import tensorflow as tf

from pipeline.config.schema import AugmentConfig

# An elastic deformation is a sum of Gaussian basis functions on a square grid. Their width is a fraction of the side.
_GRID_SIZE, _GAUSSIAN_WIDTH = 6, 0.16


@tf.autograph.experimental.do_not_convert
def augment_images(config: AugmentConfig, images: tf.Tensor, shape: list[int], seed: tf.Tensor) -> tf.Tensor:
    """Return `images`, each augmented independently. `shape` is that of one image, and `seed` holds two integers."""
    height, width = shape[:2]
    pixels = tf.reshape(images, (-1, height * width, math.prod(shape[2:])))
    image_count = tf.shape(pixels)[0]
    erase_seed = -1 - seed
    if config.turn or config.scale or config.elastic:
        rows, columns = _sample_source_coordinates(config, image_count, height, width, seed)
        pixels = _interpolate_bilinear(pixels, rows, columns, height, width)
    elif config.shift or config.flip:  # nearest-neighbour sampling, which is faster and does not blur
        rows, columns = map(tf.round, _sample_source_coordinates(config, image_count, height, width, seed))
        pixels = _gather_pixels(pixels, _compute_flat_indices(rows, columns, height, width))
    if config.erase:
        pixels *= _sample_erase_mask(config.erase, image_count, height, width, erase_seed)
    return tf.reshape(pixels, tf.shape(images))


def _sample_uniform(draw_count: int, image_count: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Return uniform values in [-1, 1), of shape (`draw_count`, `image_count`)."""
    return tf.random.stateless_uniform((draw_count, image_count), seed, -1.0, 1.0, alg="philox")


def _sample_source_coordinates(
    config: AugmentConfig, image_count: tf.Tensor, height: int, width: int, seed: tf.Tensor
) -> list[tf.Tensor]:
    """Return the source row and column of each output pixel, clipped to the image. Both are (images, pixels)."""
    basis = _build_coordinate_basis(height, width, bool(config.elastic))
    draws = _sample_uniform(6 + 2 * (len(basis) - 3), image_count, seed)
    row_shift, column_shift, rotation, row_zoom, column_zoom, flip = tf.unstack(draws[:6])
    sine, cosine = tf.sin(angle := math.radians(config.turn) * rotation), tf.cos(angle)
    row_scale = 1 + config.scale * row_zoom
    column_scale = (1 + config.scale * column_zoom) * tf.where(flip < 2 * config.flip - 1, -1.0, 1.0)
    affine_coefficients = [
        [(height - 1) / 2 + config.shift * height * row_shift, row_scale * cosine, row_scale * sine],
        [(width - 1) / 2 + config.shift * width * column_shift, -column_scale * sine, column_scale * cosine],
    ]
    # A draw has the standard deviation 1 / sqrt(3).
    elastic_coefficients = tf.split(math.sqrt(3) * config.elastic * draws[6:], 2)
    return [
        tf.clip_by_value(tf.matmul(tf.concat([affine, side * elastic], 0), basis, transpose_a=True), 0, side - 1)
        for affine, elastic, side in zip(affine_coefficients, elastic_coefficients, (height, width), strict=True)
    ]


def _build_coordinate_basis(height: int, width: int, is_elastic: bool) -> np.ndarray:
    """Return the functions (functions, pixels) of which every source coordinate is a linear combination.

    They are 1, the row and the column relative to the centre, and if `is_elastic`, the Gaussians.
    """
    rows, columns = np.indices((height, width)).reshape(2, -1)
    basis = [np.ones(len(rows)), rows - (height - 1) / 2, columns - (width - 1) / 2]
    if is_elastic:
        grid_rows, grid_columns = np.indices((_GRID_SIZE, _GRID_SIZE)).reshape(2, -1, 1) / (_GRID_SIZE - 1)
        squared_distances = (rows / height - grid_rows) ** 2 + (columns / width - grid_columns) ** 2
        gaussians = np.exp(-squared_distances / (2 * _GAUSSIAN_WIDTH**2))
        basis += list(gaussians / np.linalg.norm(gaussians, axis=0))  # equalizes the pixels' displacement variance
    return np.array(basis, np.float32)


def _compute_flat_indices(rows: tf.Tensor, columns: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Return the indices of the integer `rows` and `columns` (images, pixels) among the pixels of all images."""
    return tf.cast(rows * width + columns, tf.int32) + tf.range(tf.shape(rows)[0])[:, None] * (height * width)


def _gather_pixels(pixels: tf.Tensor, flat_indices: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.reshape(pixels, (-1, pixels.shape[-1])), flat_indices)


def _interpolate_bilinear(pixels: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Return `pixels` (images, pixels, channels) sampled at the fractional coordinates `rows` and `columns`."""
    top, left = tf.minimum(tf.floor(rows), height - 2), tf.minimum(tf.floor(columns), width - 2)
    corner_indices = _compute_flat_indices(top, left, height, width)
    row_fractions, column_fractions = (rows - top)[..., None], (columns - left)[..., None]

    def interpolate_row(left_indices: tf.Tensor) -> tf.Tensor:
        left_pixels = _gather_pixels(pixels, left_indices)
        return left_pixels + column_fractions * (_gather_pixels(pixels, left_indices + 1) - left_pixels)

    top_pixels = interpolate_row(corner_indices)
    return top_pixels + row_fractions * (interpolate_row(corner_indices + width) - top_pixels)


def _sample_erase_mask(
    max_fraction: float, image_count: tf.Tensor, height: int, width: int, seed: tf.Tensor
) -> tf.Tensor:
    """Return a mask (images, pixels, 1) of ones, with a random rectangle of zeros up to `max_fraction` per side."""
    centres, sizes = tf.split(_sample_uniform(4, image_count, seed)[..., None], 2)
    row_mask, column_mask = (
        tf.cast(tf.abs(tf.linspace(-1.0, 1.0, side) - centres[axis]) < max_fraction * tf.abs(sizes[axis]), tf.float32)
        for axis, side in enumerate((height, width))
    )
    return tf.reshape(1 - row_mask[:, :, None] * column_mask[:, None, :], (-1, height * width, 1))
