"""The config of a refit: a run that trains on the validation rows too, and so cannot select anything on them."""

from pydantic import JsonValue

from pipeline.config.schema import RunConfig
from pipeline.evaluation.metric_keys import LOGIT_FACTOR_KEY, SELECTED_EPOCH_KEY, THRESHOLD_KEY


def get_refit_overrides(config: RunConfig, metrics: dict[str, float]) -> dict[str, JsonValue]:
    """Return the `train` keys that fix what a run selected on its validation rows: epoch, calibration and threshold.

    `config` and `metrics` are that run's config and final metrics.
    """
    overrides: dict[str, JsonValue] = {}
    if config.train.patience or config.train.keep == "best":
        epoch = int(metrics.get(SELECTED_EPOCH_KEY, config.train.stop_epoch))
        overrides = {"patience": None, "keep": "last", "halt_epoch": None, "shortened": [], "stop_epoch": epoch}
    metric_keys = {"calibrate": LOGIT_FACTOR_KEY, "threshold": THRESHOLD_KEY}
    return overrides | {key: metrics[metric_key] for key, metric_key in metric_keys.items() if metric_key in metrics}
