"""The keys of a run's final metrics, as records, `--json` output and MLflow name them."""

from collections.abc import Mapping

FINAL_PREFIX = "final/"
SELECTED_EPOCH_KEY = f"{FINAL_PREFIX}epoch"  # the epoch whose weights the model has
LOGIT_FACTOR_KEY = f"{FINAL_PREFIX}logit_factor"  # the inverse temperature that calibration applied
THRESHOLD_KEY = f"{FINAL_PREFIX}threshold"  # the decision threshold of a binary classifier


def format_score_key(split: str, metric_name: str) -> str:
    """Return the key of the final score of `metric_name` on `split`, such as final/val_loss."""
    return f"{FINAL_PREFIX}{split}_{metric_name}"


def flatten_scores(scores_by_split: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Return the scores in `scores_by_split`, which maps a split and then a metric name, under their final keys."""
    return {
        format_score_key(split, metric_name): score
        for split, scores in scores_by_split.items()
        for metric_name, score in scores.items()
    }


def select_split_scores(metrics: Mapping[str, float], split: str) -> dict[str, float]:
    """Return the scores on `split` among a run's final `metrics`, by metric name."""
    prefix = format_score_key(split, "")
    return {key.removeprefix(prefix): score for key, score in metrics.items() if key.startswith(prefix)}
