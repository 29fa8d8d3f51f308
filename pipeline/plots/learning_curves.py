"""Plot a run's learning curves, with the selected epoch and the overfitting region marked."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from pipeline.evaluation.curves import SPLIT_NAMES
from pipeline.evaluation.diagnosis import FitDiagnosis, diagnose_fit
from pipeline.evaluation.metric_keys import SELECTED_EPOCH_KEY
from pipeline.evaluation.metrics import METRICS
from pipeline.plots.figures import BLUE, GRAY, ORANGE, RED, get_empty_figure, shorten_label
from pipeline.store.record_types import RunRecord

_LEFT, _TOP = 0.1, 0.83  # of the axes, as fractions of the figure
_MAX_MARKER_COUNT = 40
_TICK_STEPS = [1, 2, 5, 10]
_SELECTED_EPOCH_STYLE: dict[str, Any] = {"color": GRAY, "linestyle": "--", "linewidth": 1}
_OVERFITTING_STYLE: dict[str, Any] = {"color": RED, "alpha": 0.08}


def draw_learning_curves(record: RunRecord) -> Figure:
    """Plot the loss and the primary metric of `record` by epoch, on the training and the held-out split."""
    figure, panels = get_empty_figure("curves", 9, 3.6, 2, left=_LEFT, right=0.985, bottom=0.13, top=_TOP, wspace=0.28)
    diagnosis, selected_epoch = diagnose_fit(record.curves), record.metrics.get(SELECTED_EPOCH_KEY)
    splits = list(dict.fromkeys(["train", diagnosis.held_out_split]))
    metrics = [metric for name, metric in METRICS.items() if f"train/{name}" in record.curves][:2]
    for axes, metric in zip(panels, metrics, strict=True):
        curves = np.array([record.curves[f"{split}/{metric.name}"] for split in splits])
        axes.set_xlim(-0.04 * record.epochs, 1.04 * record.epochs)
        axes.set_ylim(_compute_y_limits(curves))
        for scores, color in zip(curves, (BLUE, ORANGE), strict=False):
            axes.plot(scores, color=color, marker="." if len(scores) <= _MAX_MARKER_COUNT else "")
        if selected_epoch is not None:
            axes.axvline(selected_epoch, **_SELECTED_EPOCH_STYLE)
        if diagnosis.overfit_epoch:
            axes.axvspan(diagnosis.overfit_epoch, record.epochs, **_OVERFITTING_STYLE)
        axes.set_xlabel("epoch")
        axes.xaxis.set_label_coords(0.5, -0.11)  # automatic placement would measure the tick labels once more
        axes.set_ylabel(metric.label)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=_TICK_STEPS))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=_TICK_STEPS))
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.yaxis.set_major_formatter(_format_percentage if metric.is_proportion else _format_number)

    handles = _build_legend_handles(diagnosis, selected_epoch)
    figure.legend(handles=handles, loc=(_LEFT - 0.005, _TOP + 0.015), ncols=len(handles), frameon=False)
    figure.text(_LEFT, 0.94, shorten_label(record.display_name, 100), size=10)
    return figure


def _build_legend_handles(diagnosis: FitDiagnosis, selected_epoch: float | None) -> list[Line2D]:
    styles: dict[str, dict[str, Any]] = {SPLIT_NAMES["train"]: {"color": BLUE}}
    styles.setdefault(SPLIT_NAMES[diagnosis.held_out_split], {"color": ORANGE})
    if selected_epoch is not None:
        styles[f"selected epoch: {selected_epoch:.0f}"] = _SELECTED_EPOCH_STYLE
    if diagnosis.overfit_epoch:
        styles[f"overfitting after epoch {diagnosis.overfit_epoch}"] = _OVERFITTING_STYLE | {"linewidth": 7}
    return [Line2D([], [], label=label, **style) for label, style in styles.items()]


def _compute_y_limits(curves: np.ndarray) -> tuple[float, float]:
    """Return limits for `curves`, of shape (splits, epochs + 1), ignoring epoch 0, which would flatten the rest."""
    trained_scores = curves[:, 1:]
    is_informative = trained_scores.shape[1] > 2 and np.isfinite(trained_scores).all() and np.ptp(trained_scores)
    scores = trained_scores if is_informative else curves[np.isfinite(curves)]
    low, high = (float(scores.min()), float(scores.max())) if scores.size else (0, 1)
    margin = max((high - low) / 12, abs(high) * 1e-4) or 0.05
    return low - margin, high + margin


def _format_number(value: float, _tick_index: float) -> str:
    return f"{value if abs(value) > 1e-15 else 0:.7g}"  # the tick at zero may have a rounding error


def _format_percentage(value: float, _tick_index: float) -> str:
    return f"{100 * value:.7g}%"
