"""Plot each layer's gradient norm, and its fraction of dead or saturated units."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from pipeline.evaluation.result import LayerStats
from pipeline.plots.figures import BLUE, ORANGE, RED, get_empty_figure, shorten_label


def draw_layer_stats(layers: list[LayerStats]) -> Figure:
    """Plot two bar charts with a row for each of `layers`. The gradient norms are on a logarithmic scale."""
    height = 1.3 + 0.25 * min(len(layers), 60)
    figure, (norm_axes, unit_axes) = get_empty_figure(
        "layers", 9, height, 2, left=0.13, right=0.97, bottom=0.55 / height, top=1 - 0.15 / height, wspace=0.08
    )
    positions = range(0, -len(layers), -1)
    exponents = np.log10(np.clip(np.nan_to_num([layer.gradient_norm for layer in layers]), 1e-30, 1e30))
    min_exponent, max_exponent = int(np.floor(exponents.min(initial=0))) - 1, int(np.ceil(exponents.max(initial=-30)))
    norm_axes.barh(positions, exponents - min_exponent, left=min_exponent, color=BLUE, height=0.6)
    ticks = range(max_exponent, min_exponent - 1, -max(1, (max_exponent - min_exponent) // 5))
    norm_axes.set_xticks(ticks, [f"{10.0**exponent:g}" for exponent in ticks])
    norm_axes.set_yticks(positions, [shorten_label(layer.name) for layer in layers])
    norm_axes.set_xlabel("gradient norm")

    for position, layer in zip(positions, layers, strict=True):
        for condition, fraction, color in (
            ("dead", layer.dead_fraction, RED),
            ("saturated", layer.saturated_fraction, ORANGE),
        ):
            if fraction is not None:
                unit_axes.barh(position, fraction, color=color, height=0.6)
                unit_axes.text(min(fraction + 0.01, 0.72), position, f"{fraction:.0%} {condition}", va="center")
    unit_axes.set(
        xlim=(0, 1), ylim=norm_axes.get_ylim(), xticks=[0, 0.5, 1], yticks=[], xlabel="dead or saturated units"
    )
    unit_axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure
