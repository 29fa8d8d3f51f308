"""The HTML representation of a result in a Jupyter notebook."""

import base64
import html
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def render_html_summary(
    heading: str,
    metrics: dict[str, float],
    findings: list[str],
    run_directory: Path,
    top_trials: pd.DataFrame | None = None,
) -> str:
    """Return HTML with the final `metrics` by split, any `top_trials`, and the learning curves in `run_directory`."""
    import pandas as pd

    from pipeline.evaluation.metrics import format_split_scores

    scores = pd.DataFrame(format_split_scores(metrics)).T
    elements = [f"<p><b>{html.escape(heading)}</b></p>", scores.to_html()]
    if top_trials is not None:
        elements.append(top_trials.to_html(float_format="{:.4g}".format, na_rep=""))
    elements += [f"<p>{html.escape(finding)}</p>" for finding in findings]
    if (plot_path := run_directory / "curves.png").exists():
        encoded_png = base64.b64encode(plot_path.read_bytes()).decode()
        elements.append(f'<img alt="learning curves" style="max-width:100%" src="data:image/png;base64,{encoded_png}">')
    return "\n".join(elements)
