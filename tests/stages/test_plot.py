"""The plots of a run."""

import warnings

import numpy as np
import pytest

from pipeline.config.compose import ConfigRequest
from pipeline.evaluation.result import EVALUATION_FILENAME, SAMPLES_FILENAME, ConfusionMatrix, Evaluation, LayerStats
from pipeline.plots import figures
from pipeline.plots.confusion_matrix import draw_confusion_matrix
from pipeline.plots.learning_curves import draw_learning_curves
from pipeline.stages.plot import plot_run
from pipeline.store.record_types import SingleRunRecord


@pytest.fixture(scope="module")
def config():
    return ConfigRequest.from_overrides([]).compose_config().to_run_config()


def build_record(config, curves, **fields):
    epoch_end_times = [0] * len(curves["train/loss"])
    return SingleRunRecord(
        key="a/b", name="run", experiment="", config=config, curves=curves, epoch_end_times=epoch_end_times, **fields
    )


def write_random_results(run_directory, seed, scale):
    """Write an evaluation and samples from which every kind of plot can be drawn. Values grow with `scale`."""
    rng = np.random.default_rng(seed)
    y_true, y_pred = rng.integers(3, size=(2, 30))
    evaluation = Evaluation(
        split="test",
        scores={},
        confidence_intervals={},
        trivial_baseline_scores={},
        confusion=ConfusionMatrix.from_predictions(y_true, y_pred, [f"{name}{seed}" for name in "abc"]),
        layers=[
            LayerStats(name="hidden_1", gradient_norm=scale / 50, dead_fraction=rng.random()),
            LayerStats(name="output", gradient_norm=scale),
        ],
    )
    run_directory.mkdir()
    (run_directory / EVALUATION_FILENAME).write_text(evaluation.model_dump_json())
    images = rng.integers(256, size=(2, 3, 8, 8), dtype=np.uint8)
    np.savez(
        run_directory / SAMPLES_FILENAME,
        mistakes=images[0],
        mistakes_truth=y_true,
        mistakes_answer=y_pred,
        mistakes_confidence=rng.random(3),
        augmented=images,
        regions=rng.integers(3, size=(5, 5)),
        regions_axes=scale * np.linspace([0, 0], [1, 1], 5),
        regions_names=["x", "y"],
        points=scale * rng.random((30, 2)),
        points_truth=y_true,
        truth=scale * rng.random((30, 1)),
        answers=scale * rng.random((30, 1)),
        targets=["price"],
    )


def test_learning_curve_legend_names_split_selected_epoch_and_overfit_epoch(config):
    epochs = np.arange(21)
    curves = {"train/loss": (2 * 0.7**epochs).tolist(), "test/loss": (0.3 + 0.002 * (epochs - 7) ** 2).tolist()}
    curves |= {f"{split}/accuracy": np.linspace(0, 1, 21).tolist() for split in ("train", "test")}
    with figures.use_plot_style():
        (legend,) = draw_learning_curves(build_record(config, curves, metrics={"final/epoch": 20})).legends
    labels = [text.get_text() for text in legend.texts]
    assert labels == ["training", "test", "selected epoch: 20", "overfitting after epoch 7"]


def test_reused_figures_do_not_depend_on_earlier_plots(config, tmp_path):
    def render_plots(directory_name, seed, losses, metric):
        write_random_results(tmp_path / directory_name, seed, scale=losses[0])
        curves = {f"{split}/{name}": losses for split in ("train", "val") for name in ("loss", metric)}
        paths = plot_run(build_record(config, curves), tmp_path / directory_name, all_plots=True)
        return {path.stem: path.read_bytes() for path in paths}

    figures._create_figure.cache_clear()
    expected = render_plots("first", 0, [2.0, 1.0, 0.5], "rmse")
    other = render_plots("other", 1, np.linspace(900, 800, 60).tolist(), "accuracy")
    actual = render_plots("again", 0, [2.0, 1.0, 0.5], "rmse")
    assert list(expected) == ["curves", "confusion", "mistakes", "regions", "augmented", "residuals", "layers"]
    assert all(other[name] != expected[name] for name in expected)
    assert [name for name in expected if actual[name] != expected[name]] == []


def test_large_confusion_matrix_shows_most_misclassified_classes():
    y_true = np.arange(500)
    class_names = [f"c{index}" for index in y_true]
    matrix = ConfusionMatrix.from_predictions(y_true, np.where(y_true == 444, 0, y_true), class_names)
    with figures.use_plot_style():
        labels = [text.get_text() for text in draw_confusion_matrix(matrix, "test").axes[0].get_yticklabels()]
    assert len(labels) == 30
    assert "c444" in labels


@pytest.mark.parametrize(
    "pattern", ["Category number {} of the spring catalogue", "第{}类 りんごジュースと한국어的很长的名称"]
)
def test_long_class_names_stay_distinct_inside_figure_without_missing_glyphs(pattern):
    y_true = np.arange(400) % 40
    class_names = [pattern.format(index) for index in range(40)]
    matrix = ConfusionMatrix.from_predictions(y_true, np.roll(y_true, 1), class_names)
    with figures.use_plot_style(), warnings.catch_warnings(action="error"):  # Matplotlib warns of missing glyphs
        figure = draw_confusion_matrix(matrix, "test")
        figure.canvas.draw()
        (axes,) = figure.axes
        assert len({label.get_text() for label in axes.get_yticklabels()}) == 30
        assert all(0 <= edge <= figure.bbox.width for edge in axes.get_tightbbox().extents)
    assert sum(int(text.get_text()) for text in axes.texts) == 300  # every row of the 30 classes is counted
