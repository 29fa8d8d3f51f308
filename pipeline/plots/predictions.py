"""Plot a model's predictions: a classifier's decision regions, and a regression's residuals."""

from collections.abc import Mapping

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from pipeline.plots.figures import BLUE, GRAY, get_empty_figure, shorten_label, shorten_labels

_MAX_LEGEND_ENTRY_COUNT, _MAX_TARGET_COUNT = 20, 4


def draw_decision_regions(samples: Mapping[str, np.ndarray], class_names: list[str], split_name: str) -> Figure:
    """Plot the predicted class over the plane of two features, with the rows in `samples` colored by true class."""
    figure, (axes,) = get_empty_figure("regions", 6.4, 4.8, 1, left=0.11, right=0.78, bottom=0.11, top=0.92)
    palette = mpl.colormaps["tab10" if len(class_names) <= 10 else "tab20"]
    (left, bottom), (right, top) = samples["regions_axes"][[0, -1]]
    colors = palette(samples["regions"] % palette.N)
    axes.imshow(colors, extent=(left, right, bottom, top), origin="lower", aspect="auto", alpha=0.22)
    handles = [
        axes.plot(*samples["points"][samples["points_truth"] == index].T, ".", color=palette(index % palette.N))[0]
        for index in range(len(class_names))
    ]
    labels = shorten_labels(class_names[:_MAX_LEGEND_ENTRY_COUNT], 14)
    axes.legend(handles[: len(labels)], labels, loc=(1.02, 0), frameon=False, title="true class")
    x_name, y_name = samples["regions_names"]
    axes.set(
        xlabel=shorten_label(x_name, 60),
        ylabel=shorten_label(y_name, 50),
        title=f"Decision regions, with the {split_name} rows",
    )
    return figure


def draw_residuals(samples: Mapping[str, np.ndarray], split_name: str) -> Figure:
    """Plot the residuals in `samples` against the predictions, in one panel for each of the first four targets."""
    count = min(len(samples["targets"]), _MAX_TARGET_COUNT)
    figure, panels = get_empty_figure(
        "residuals", 4.6 * count, 4, count, left=0.18 / count, right=0.98, bottom=0.13, top=0.9, wspace=0.3
    )
    for axes, name, y_true, y_pred in zip(
        panels, samples["targets"], samples["truth"].T, samples["answers"].T, strict=False
    ):
        axes.axhline(0, color=GRAY, linewidth=1)
        axes.scatter(y_pred, y_true - y_pred, s=9, alpha=0.6, color=BLUE)
        axes.set(
            xlabel="predicted value",
            ylabel="residual (actual minus predicted)",
            title=f"{shorten_label(str(name), 24)} on the {split_name} set",
        )
    return figure
