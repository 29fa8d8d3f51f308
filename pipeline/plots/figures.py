"""What all plots share: the style, reusable figures, and shortened labels."""

import collections
import functools
import os
import re
from contextlib import AbstractContextManager

import matplotlib as mpl
import noto_cjk_sans_jp_regular
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from rich.cells import cell_len, set_cell_size

BLUE, ORANGE, RED, GRAY = "#2563a8", "#d9771c", "#b3261e", "#555555"
_DPI = 110
_STYLE = {
    "text.parse_math": False,  # a class or column name may contain dollar signs
    "text.hinting": "no_hinting",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titley": 1.0,  # automatic placement would measure every tick label once more
    "font.size": 9,
}


def use_plot_style() -> AbstractContextManager[None]:
    """Return the context in which every figure must be drawn and saved."""
    return mpl.rc_context(_STYLE | {"font.family": ["DejaVu Sans", _register_cjk_font()]})  # type: ignore[arg-type]


@functools.cache
def _register_cjk_font() -> str:
    """Register a font for Chinese, Japanese and Korean, which Matplotlib and most servers lack, and return its name."""
    font_manager.fontManager.addfont(str(noto_cjk_sans_jp_regular.FONT_PATH))
    return font_manager.fontManager.ttflist[-1].name


def get_empty_figure(
    plot_name: str, width: float, height: float, axes_count: int = 0, **margins: float
) -> tuple[Figure, list[Axes]]:
    """Return a figure of `width` by `height` inches, and its row of `axes_count` axes, without any plotted data.

    Creating axes and ticks takes longer than drawing them, so a call with the same arguments returns the same figure.
    Save it before that call. Limits, ticks and labels persist: the plot `plot_name` must set the same ones every time.
    `margins` are GridSpec parameters. They are fixed because a layout engine would draw the figure twice.
    """
    figure = _create_figure(plot_name, width, height, axes_count, **margins)
    for artist in [*figure.texts, *figure.artists, *figure.legends]:
        artist.remove()
    for axes in figure.axes:
        for artist in [*axes.lines, *axes.patches, *axes.texts, *axes.images, *axes.collections]:
            artist.remove()
        axes.containers.clear()
        axes.relim()
    return figure, figure.axes


@functools.lru_cache(maxsize=8)
def _create_figure(_plot_name: str, width: float, height: float, axes_count: int, **margins: float) -> Figure:
    """Return a new figure with an Agg canvas. `_plot_name` only serves as a cache key."""
    figure = FigureCanvasAgg(Figure((width, height), dpi=_DPI)).figure
    if axes_count:
        figure.subplots(1, axes_count, gridspec_kw=margins)
    return figure


def shorten_label(name: str, max_width: int = 22) -> str:
    """Return `name` within `max_width` terminal cells, eliding its middle, since long names often differ at the end."""
    if cell_len(name := " ".join(name.split())) <= max_width:
        return name
    start, reversed_end = (set_cell_size(text, (max_width - 1) // 2).rstrip() for text in (name, name[::-1]))
    return f"{start}…{reversed_end[::-1]}"


def shorten_labels(names: list[str], max_width: int) -> list[str]:
    """Shorten each of `names`. Those that would become identical lose their common prefix instead."""
    names_by_label = collections.defaultdict(list)
    for name in names:
        names_by_label[shorten_label(name, max_width)].append(name)
    labels: dict[str, str] = {}
    for label, group in names_by_label.items():
        common_prefix = os.path.commonprefix(group)  # noqa: RUF071 - these are not paths
        prefix_length = len(re.sub(r"[0-9A-Za-z]{1,6}$", "", common_prefix))  # do not split a word or a number
        for name in group:
            labels[name] = label if len(group) == 1 else f"…{shorten_label(name[prefix_length:], max_width)}"
    return [labels[name] for name in names]
