"""Fit the preprocessing of arrays and images: standardization or pixel scaling, and outlier clipping."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from pipeline.config.schema import DataConfig
from pipeline.data.raw_dataset import RawDataset
from pipeline.data.readers.transparency import WHITE_LEVEL
from pipeline.errors import InputError, format_truncated_list
from pipeline.serving.array_checks import FeatureBounds, PixelRange
from pipeline.serving.features import ArrayFeatures, chunk_row_indices, is_image, slice_rows
from pipeline.serving.outliers import compute_inlier_range

_MIN_IMAGE_SIZE = 16  # values per row; with fewer, the range of one row does not indicate its scale
_MIN_FLAT_IMAGE_SIZE = 64
_MAX_FOREGROUND_FRACTION = 0.6  # of non-zero pixels on a black background: 0.2 in MNIST, 0.5 in digits
_MAX_MEAN_TO_VARIANCE = 3  # the squared mean image over the variance: 2.2 in digits, 14 in faces masked with black
_MAX_PEAK_RATIO = 5  # of the largest column's 99th percentile to the median column's, in an image
_SAMPLE_ROW_COUNT = 1000
_MAX_EXAMPLE_COUNT = 5  # cells or features listed in a note


def fit_array_features(
    raw_dataset: RawDataset, training_indices: np.ndarray, data_config: DataConfig
) -> tuple[ArrayFeatures, list[str]]:
    """Return the preprocessing fitted on the rows of `raw_dataset` at `training_indices`, and notes for the user.

    Raises InputError if all training rows are identical, or if one input array has a different pixel scale.
    """
    x, shape = raw_dataset.x, list(raw_dataset.x.shape[1:])
    index_chunks = chunk_row_indices(training_indices, math.prod(shape))
    sample = x[index_chunks[0]]
    extremes = np.array([row for indices in index_chunks for row in _compute_extremes(x[indices])])
    if not (extremes != extremes[0]).any():
        raise InputError(
            f"Every training row of {data_config.path} is identical or blank, so there is nothing to learn."
        )

    has_pixel_type = is_image(shape) and (x.dtype == np.uint8 or raw_dataset.bit_depth > 8)
    # Images are scaled per channel, not per pixel, which would amplify a pixel that is nearly always black.
    is_grayscale = len(shape) == 2 and (has_pixel_type or (shape[0] == shape[1] and _has_uniform_scale(sample)))
    has_image_shape = (is_grayscale or (len(shape) == 3 and is_image(shape))) and math.prod(shape) >= _MIN_IMAGE_SIZE
    feature_count = 1 if is_grayscale else shape[-1]
    # A saturated integer pixel is signal and not an outlier, however dark the others are.
    bounds = None if has_pixel_type else _fit_bounds(np.concatenate([sample, extremes]), feature_count)
    low, high = (min(bounds.low), max(bounds.high)) if bounds else (float(extremes.min()), float(extremes.max()))

    has_black_background = has_pixel_type and np.count_nonzero(sample) <= _MAX_FOREGROUND_FRACTION * sample.size
    sample = bounds.clip_outliers(sample[:_SAMPLE_ROW_COUNT]) if bounds else sample[:_SAMPLE_ROW_COUNT]
    scale = data_config.scale
    if scale == "auto":  # standardizing raises MNIST's validation loss by 15%; photographs do not train without it
        scale = "pixels" if has_black_background and _is_nearly_centered(sample) else "standardize"
    offset, divisor = np.zeros(1), np.ones(1)
    if scale == "pixels":
        divisor = np.array([max(-low, high)])
    elif scale == "standardize":
        offset, divisor = _compute_mean_and_std(_iterate_clipped_chunks(x, index_chunks, bounds), feature_count)
        # A pattern common to all images, such as a mask or a fixed scene, causes dead units as an uncentered mean does.
        if data_config.scale == "auto" and has_image_shape and not _is_nearly_centered(sample - offset):
            offset, std = _compute_mean_and_std(_iterate_clipped_chunks(x, index_chunks, bounds), math.prod(shape))
            divisor = np.sqrt(np.square(std).reshape(-1, feature_count).mean(0))

    pixel_range = PixelRange(low=low, high=high, has_integer_levels=200 < high <= 255 or not (sample % 1).any())
    has_pixels = has_image_shape or _resembles_flat_images(sample, pixel_range)
    default_background = 0 if has_black_background else WHITE_LEVEL
    features = ArrayFeatures(
        shape=shape,
        dtype=x.dtype.name,
        scale=scale,
        offset=offset.tolist(),
        divisor=np.where(divisor > 0, divisor, 1).tolist(),
        bit_depth=raw_dataset.bit_depth,
        background_level=default_background if raw_dataset.background_level is None else raw_dataset.background_level,
        bounds=bounds,
        pixel_range=pixel_range if has_pixels and _check_pixel_range(raw_dataset, pixel_range) else None,
    )
    return features, [*_describe_outliers(raw_dataset, bounds), *_describe_constant_features(bounds)] if bounds else []


def _compute_extremes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the elementwise minimum and maximum of `rows`."""
    return rows.min(0), rows.max(0)


def _has_uniform_scale(rows: np.ndarray) -> bool:
    """Return whether the last axis of `rows` has one scale, as image columns do and different sensors do not."""
    peaks = np.quantile(np.abs(rows[:_SAMPLE_ROW_COUNT].astype(np.float32)), 0.99, axis=(0, 1))
    return bool(peaks.max() <= _MAX_PEAK_RATIO * np.median(peaks[peaks > 0] if peaks.any() else peaks))


def _is_nearly_centered(images: np.ndarray) -> bool:
    """Return whether the squared mean of `images` is small relative to their variance."""
    images = images.astype(np.float64)
    return bool(np.square(images.mean(0)).sum() < _MAX_MEAN_TO_VARIANCE * images.var(0).sum())


def _resembles_flat_images(sample: np.ndarray, pixel_range: PixelRange) -> bool:
    """Return whether the rows of `sample` have as many values as an image, all of them bytes or all within [0, 1]."""
    if sample[0].size < _MIN_FLAT_IMAGE_SIZE or pixel_range.low < 0 or pixel_range.high > 255:
        return False
    return pixel_range.high <= 1 or sample.dtype.kind != "f" or not (sample % 1).any()


def _fit_bounds(rows: np.ndarray, feature_count: int) -> FeatureBounds:
    """Return each feature's inlier range. `rows` holds a sample of the training rows and the extremes of all."""
    columns = rows.reshape(-1, feature_count)
    low, high = np.array([compute_inlier_range(column.astype(np.float64)) for column in columns.T]).T
    has_outliers = (columns.min(0) < low) | (columns.max(0) > high)
    return FeatureBounds(low=low.tolist(), high=high.tolist(), has_outliers=has_outliers.tolist())


def _iterate_clipped_chunks(
    x: np.ndarray, index_chunks: list[np.ndarray], bounds: FeatureBounds | None
) -> Iterator[np.ndarray]:
    """Yield the rows of `x` at each of `index_chunks`, with outliers clipped to `bounds` unless that is None."""
    for indices in index_chunks:
        yield bounds.clip_outliers(x[indices]) if bounds and any(bounds.has_outliers) else x[indices]


def _compute_mean_and_std(row_chunks: Iterator[np.ndarray], feature_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation of each feature, with `row_chunks` reshaped to (-1, `feature_count`)."""
    first_chunk = next(row_chunks)
    row_size = first_chunk[0].size
    # Shifting by a value of the data avoids catastrophic cancellation when the mean is large and the variance small.
    shift = np.resize(first_chunk[0].reshape(-1)[:feature_count], row_size).astype(np.float64)
    value_count, sums, square_sums = 0, np.zeros(row_size), np.zeros(row_size)
    for rows in itertools.chain([first_chunk], row_chunks):
        values = rows.reshape(len(rows), -1) - shift
        value_count += values.size // feature_count
        sums += values.sum(0)
        square_sums += np.einsum("ij,ij->j", values, values)
    mean, mean_square = (totals.reshape(-1, feature_count).sum(0) / value_count for totals in (sums, square_sums))
    return shift[:feature_count] + mean, np.sqrt(np.maximum(mean_square - mean**2, 0))


def _iterate_row_chunks(x: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the start index and a view of each chunk of consecutive rows of `x`."""
    for row_slice in slice_rows(len(x), x[0].size):
        yield row_slice.start, x[row_slice]


def _check_pixel_range(raw_dataset: RawDataset, pixel_range: PixelRange) -> bool:
    """Return whether every row fits `pixel_range`. Raises InputError if over 90% of one array, such as x_test, fail."""
    is_mismatch = np.concatenate([pixel_range.find_mismatches(rows) for _, rows in _iterate_row_chunks(raw_dataset.x)])
    start = 0
    for array_name, length in raw_dataset.array_lengths.items():
        array_slice = slice(start, start + length)
        if len(raw_dataset.array_lengths) > 1 and is_mismatch[array_slice].mean() > 0.9:
            raise InputError(f"{array_name} {pixel_range.describe_mismatch(raw_dataset.x[array_slice])}")
        start += length
    return not is_mismatch.any()


def _describe_outliers(raw_dataset: RawDataset, bounds: FeatureBounds) -> list[str]:
    """Return a note with the count and first indices of the values outside `bounds` in all splits, or no note."""
    outlier_count, is_variable = 0, np.not_equal(bounds.low, bounds.high)
    examples: list[str] = []
    for start, rows in _iterate_row_chunks(raw_dataset.x):
        if (is_outlier := bounds.find_outliers(rows) & is_variable).any():
            outlier_count += int(np.count_nonzero(is_outlier))
            for row_index, *feature_index in np.argwhere(is_outlier)[: _MAX_EXAMPLE_COUNT - len(examples)].tolist():
                location = _format_location(raw_dataset, start + row_index, feature_index)
                examples.append(f"{location} = {rows[row_index, *feature_index]:g}")
    if not outlier_count:
        return []
    return [
        f"Clipped {outlier_count:,} extreme outlier(s) to the range of their feature's other values: "
        f"{', '.join(examples)}{', ...' if outlier_count > len(examples) else '.'}"
    ]


def _format_location(raw_dataset: RawDataset, row_index: int, feature_index: list[int]) -> str:
    """Return an expression such as `x_test[3, 1]`, where `row_index` counts over the concatenated arrays."""
    for array_name, length in raw_dataset.array_lengths.items():
        if row_index < length:
            return f"{array_name}{[row_index, *feature_index]}"
        row_index -= length
    return f"x{[row_index, *feature_index]}"


def _describe_constant_features(bounds: FeatureBounds) -> list[str]:
    """Return a note with the indices of the features whose lower and upper `bounds` are equal, or no note."""
    indices = [str(index) for index in np.flatnonzero(np.equal(bounds.low, bounds.high))]
    if not indices:
        return []
    index_list = format_truncated_list(indices, _MAX_EXAMPLE_COUNT)
    return [f"Ignored features that are constant in the training rows: index {index_list} of the last axis."]
