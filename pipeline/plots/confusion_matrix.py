"""Plot a confusion matrix."""

import matplotlib as mpl
import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from rich.cells import cell_len

from pipeline.evaluation.result import ConfusionMatrix
from pipeline.plots.figures import get_empty_figure, shorten_labels

_MAX_CLASS_COUNT = 30
_MARGIN = 0.4  # inches, at the top and on the right
_EMPTY_COLOR, _DIAGONAL_COLOR = (1, 1, 1, 1), (0.8, 0.88, 0.96, 1)


def draw_confusion_matrix(matrix: ConfusionMatrix, split_name: str) -> Figure:
    """Plot the row counts of `matrix`, for at most the 30 classes with the most misclassified rows."""
    by_error_count = np.argsort([-stats.false_negatives for stats in matrix.classes], kind="stable")
    class_indices = sorted(by_error_count[:_MAX_CLASS_COUNT].tolist())
    is_truncated = len(class_indices) < len(matrix.classes)
    row_labels = shorten_labels([matrix.classes[index].name for index in class_indices], 22)
    column_labels = row_labels + ["other classes"] * is_truncated
    positions = {class_index: position for position, class_index in enumerate(class_indices)}
    counts = np.zeros((len(row_labels), len(column_labels)), int)
    for true_index, predicted_index, count in matrix.cells:
        if true_index in positions:
            counts[positions[true_index], positions.get(predicted_index, -1)] += count

    label_width = max(map(cell_len, column_labels))
    label_inches = 0.55 + 0.075 * label_width
    size = label_inches + min(max(3, 0.42 * len(row_labels)), 8) + _MARGIN
    start, end = label_inches / size, 1 - _MARGIN / size
    figure, (axes,) = get_empty_figure("confusion", size, size, 1, left=start, bottom=start, right=end, top=end)
    # Only the errors are on the color scale. On one that included the diagonal, they would all be nearly white.
    is_diagonal = np.eye(*counts.shape, dtype=bool)
    error_counts = np.where(is_diagonal, 0, counts)
    colors = mpl.colormaps["Oranges"](0.65 * PowerNorm(0.6, 0, max(error_counts.max(), 1))(error_counts))
    colors[counts == 0], colors[is_diagonal] = _EMPTY_COLOR, _DIAGONAL_COLOR
    # A mesh is drawn much faster than an image, which would be resampled to the figure's resolution.
    axes.pcolormesh(np.arange(len(column_labels) + 1) - 0.5, np.arange(len(row_labels) + 1) - 0.5, colors)
    for row, column in np.argwhere(counts):
        axes.text(column, row, counts[row, column], ha="center", va="center", size=8 if len(row_labels) <= 18 else 6)
    axes.set_xticks(range(len(column_labels)), column_labels, rotation=90 if label_width > 3 else 0)
    axes.set_yticks(range(len(row_labels)), row_labels)
    axes.set(xlim=(-0.5, len(column_labels) - 0.5), ylim=(len(row_labels) - 0.5, -0.5))
    axes.set(xlabel="predicted class", ylabel="true class")
    suffix = f": the {len(row_labels)} most misclassified classes" if is_truncated else ""
    figure.text(0.5, 1 - 0.28 / size, f"Confusion matrix on the {split_name} set{suffix}", ha="center", size=11)
    return figure
