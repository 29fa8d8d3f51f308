"""Stage 5: save a run's plots, which are drawn from its stored results without loading the model."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from pipeline.evaluation.curves import SPLIT_NAMES
from pipeline.evaluation.result import EVALUATION_FILENAME, SAMPLES_FILENAME, Evaluation
from pipeline.plots.confusion_matrix import draw_confusion_matrix
from pipeline.plots.figures import use_plot_style
from pipeline.plots.image_grids import draw_augmented_images, draw_misclassified_images
from pipeline.plots.layer_stats import draw_layer_stats
from pipeline.plots.learning_curves import draw_learning_curves
from pipeline.plots.predictions import draw_decision_regions, draw_residuals
from pipeline.store.record_types import RunRecord
from pipeline.system.files import write_atomically


def plot_run(record: RunRecord, run_directory: Path, *, all_plots: bool) -> list[Path]:
    """Save the learning curves, or with `all_plots` every plot that the run has data for, as PNG in `run_directory`.

    Return their paths. A file that already exists is redrawn only if it is corrupt.
    """
    paths = []
    with use_plot_style():
        for name, draw_figure in _list_plots(record, run_directory, all_plots):
            paths.append(path := run_directory / f"{name}.png")
            if not _is_valid_image(path):
                _save_png(draw_figure(), path)
    return paths


def save_vector_plots(record: RunRecord, run_directory: Path) -> list[Path]:
    """Save every plot that the run has data for as PDF and as SVG in `run_directory`, and return their paths."""
    paths = []
    with use_plot_style():
        for name, draw_figure in _list_plots(record, run_directory, all_plots=True):
            figure = draw_figure()
            for file_format in ("pdf", "svg"):
                paths.append(path := run_directory / f"{name}.{file_format}")
                with write_atomically(path) as temporary_path:
                    figure.savefig(temporary_path, format=file_format)
    return paths


def _save_png(figure: Figure, path: Path) -> None:
    """Render `figure` once and save it without an alpha channel, at the fastest compression level."""
    canvas: Any = figure.canvas
    canvas.draw()
    with write_atomically(path) as temporary_path:
        Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").save(temporary_path, compress_level=1)


def _is_valid_image(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            image.verify()
    except OSError, SyntaxError:
        return False
    return True


def _list_plots(record: RunRecord, run_directory: Path, all_plots: bool) -> Iterator[tuple[str, Callable[[], Figure]]]:
    """Yield each plot's file name, without its suffix, and a function that draws it."""
    if record.epochs:
        yield "curves", lambda: draw_learning_curves(record)
    if not all_plots or not (run_directory / EVALUATION_FILENAME).exists():
        return
    evaluation = Evaluation.from_directory(run_directory)
    with np.load(run_directory / SAMPLES_FILENAME) as file:
        samples = dict(file)
    split_name = SPLIT_NAMES[evaluation.split]
    if matrix := evaluation.confusion:
        class_names = [stats.name for stats in matrix.classes]
        yield "confusion", lambda: draw_confusion_matrix(matrix, split_name)
        if len(samples.get("mistakes", ())):
            yield "mistakes", lambda: draw_misclassified_images(samples, class_names, split_name)
        if "regions" in samples:
            yield "regions", lambda: draw_decision_regions(samples, class_names, split_name)
    if "augmented" in samples:
        yield "augmented", lambda: draw_augmented_images(samples["augmented"])
    if "truth" in samples:
        yield "residuals", lambda: draw_residuals(samples, split_name)
    yield "layers", lambda: draw_layer_stats(evaluation.layers)
