"""Plot grids of images: misclassified examples, and samples of data augmentation. Lengths are in inches."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.image import BboxImage
from matplotlib.transforms import Bbox, TransformedBbox
from PIL import Image
from rich.cells import cell_len

from pipeline.plots.figures import get_empty_figure, shorten_labels

_FIGURE_WIDTH, _TITLE_HEIGHT = 9, 0.4


def draw_misclassified_images(samples: Mapping[str, np.ndarray], class_names: list[str], split_name: str) -> Figure:
    """Plot the misclassified images in `samples`, captioned with the true class, predicted class and probability."""
    images, labels = samples["mistakes"], shorten_labels(class_names, 12)
    column_count, row_height, image_size = 8, 1.45, 0.945
    height = math.ceil(len(images) / column_count) * row_height + 0.35
    title = f"Misclassified {split_name} images with the highest loss: true → predicted class (probability)"
    figure = _get_titled_figure("mistakes", height, title)
    for index, image in enumerate(images):
        row, column = divmod(index, column_count)
        center = (column + 0.5) * _FIGURE_WIDTH / column_count
        bottom = height - _TITLE_HEIGHT - row * row_height - image_size
        _add_image(figure, image, center - image_size / 2, bottom, image_size)
        true_label, predicted_label = (
            labels[samples["mistakes_truth"][index]],
            labels[samples["mistakes_answer"][index]],
        )
        caption = f"{true_label} →\n{predicted_label} ({samples['mistakes_confidence'][index]:.0%})"
        caption = caption.replace("\n", " ") if cell_len(caption) <= 16 else caption
        figure.text(center / _FIGURE_WIDTH, (bottom - 0.045) / height, caption, ha="center", va="top", size=8)
    return figure


def draw_augmented_images(images: np.ndarray) -> Figure:
    """Plot the uint8 `images`, of shape (rows, columns, ...), whose first row holds the originals."""
    cell_size, gap = 0.74, 0.12  # the gap separates the originals from their augmentations
    height = len(images) * cell_size + gap + 0.45
    figure = _get_titled_figure("augmented", height, "Training images (top row) and four random augmentations of each")
    for row, column in np.ndindex(images.shape[:2]):
        bottom = height - _TITLE_HEIGHT - (row + 1) * cell_size - gap * bool(row)
        _add_image(figure, images[row, column], 0.09 + column * cell_size, bottom, cell_size - 0.06)
    return figure


def _get_titled_figure(plot_name: str, height: float, title: str) -> Figure:
    figure, _ = get_empty_figure(plot_name, _FIGURE_WIDTH, height)
    figure.text(0.5, 1 - 0.25 / height, title, ha="center", size=11)
    return figure


def _add_image(figure: Figure, image: np.ndarray, left: float, bottom: float, size: float) -> None:
    """Center the uint8 `image` in the square of side `size` at (`left`, `bottom`). Axes per image would be slow."""
    rgba_image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image).convert("RGB").convert("RGBA")
    width, height = size * np.array(rgba_image.size) / max(rgba_image.size)
    box = Bbox.from_bounds(left + (size - width) / 2, bottom + (size - height) / 2, width, height)
    figure.add_artist(
        BboxImage(TransformedBbox(box, figure.dpi_scale_trans), interpolation="nearest", data=np.asarray(rgba_image))
    )
