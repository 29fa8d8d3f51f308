"""Resolving every `auto` by fixed rules, and rejecting configs that cannot work on the data.

Commands import this module to validate a config, so it imports neither TensorFlow nor pandas.
"""

import math
from typing import TYPE_CHECKING

from pipeline.config.schema import ModelConfig, RunConfig
from pipeline.errors import InputError
from pipeline.models.architecture import get_architecture
from pipeline.models.refit import get_refit_overrides as get_refit_overrides
from pipeline.models.shapes import has_image_inputs
from pipeline.system import machine

if TYPE_CHECKING:
    from pipeline.data.dataset import DataInfo
    from pipeline.serving.target import Target

# 4 bytes each for the weights, gradients, two moments, the epoch's sum and mean, the selected copy, and 8 spare.
BYTES_PER_PARAMETER = 36
# A step's cost is the parameter count times the batch size.
_MAX_CPU_XLA_STEP_COST, _MIN_BFLOAT16_STEP_COST = 2**21, 2**23
_MIN_CPU_XLA_STEP_COUNT = 2000  # per epoch; XLA saves about 25 microseconds per step and compiles for half a second


def resolve_auto_values(config: RunConfig, info: DataInfo) -> RunConfig:
    """Return `config` with each `auto` in `model` and `train` resolved. Raise InputError if it cannot fit the data."""
    if config.train.threshold is not None and len(info.target.classes) != 2:
        raise InputError(f"train.threshold={config.train.threshold} needs a target with two classes. Set it to null.")
    head, loss = _resolve_head_and_loss(config.model, info.target)
    config = config.replace_keys(model={"head": head, "loss": loss})
    config = config.replace_keys(train={"calibrate": _resolve_calibration(config, info)})
    if config.model.label_smoothing == "auto":  # it makes probabilities underconfident, unless they are calibrated
        config = config.replace_keys(model={"label_smoothing": 0.1 if config.train.calibrate else 0.0})
    config = config.replace_keys(model=get_architecture(config.model).resolve_auto_values(info))
    if config.augment.is_enabled:
        _require_images(info)
    if config.train.batch_size == "auto":
        config = config.replace_keys(train={"batch_size": _choose_batch_size(config, info.row_counts["train"])})
    return config


def resolve_for_device(config: RunConfig, info: DataInfo, device: str) -> RunConfig:
    """Return `config` fully resolved, including `runtime`, for a run on `device`: "cpu" or "gpu"."""
    config = resolve_auto_values(config, info)
    architecture, xla, precision = get_architecture(config.model), config.runtime.xla, config.runtime.precision
    step_cost = count_parameters(config, info) * get_effective_batch_size(config, info)
    if xla == "auto":
        has_many_steps = count_steps_per_epoch(config, info) >= _MIN_CPU_XLA_STEP_COUNT
        is_faster_on_cpu = step_cost <= _MAX_CPU_XLA_STEP_COST and not info.has_fold_axis and has_many_steps
        xla = architecture.supports_xla and (device == "gpu" or is_faster_on_cpu)
    if precision == "auto":
        # bfloat16 holds the eight bits of a pixel, centred or not. Other inputs may need more.
        has_pixels = info.features.kind == "array" and info.features.dtype == "uint8" and bool(info.target.classes)
        is_large = architecture.supports_bfloat16 and step_cost >= _MIN_BFLOAT16_STEP_COST
        uses_onednn = device == "cpu" and config.runtime.onednn and not xla and not info.has_fold_axis
        precision = "bfloat16" if has_pixels and is_large and uses_onednn and machine.has_bfloat16() else "float32"
    return config.replace_keys(runtime={"device": device, "xla": xla, "precision": precision})


def count_parameters(config: RunConfig, info: DataInfo) -> int:
    """Return the parameter count of all folds, from a resolved `config`. A custom model counts as a linear one."""
    return get_architecture(config.model).count_parameters(info)


def require_model_memory(config: RunConfig, info: DataInfo) -> None:
    """Raise InputError if training the model of `config` needs more memory than this machine has."""
    parameter_count = count_parameters(config, info)
    description = f"A network of {parameter_count:,} parameters"
    machine.require_memory(parameter_count * BYTES_PER_PARAMETER, description, "Lower model.width or model.depth.")


def count_training_rows(config: RunConfig, info: DataInfo) -> int:
    """Return the number of rows that one fold's network trains on in one epoch."""
    fold_fraction = (info.fold_count - 1) / info.fold_count if info.fold_count > 1 else 1
    return max(1, round(info.row_counts["train"] * fold_fraction * config.train.fraction))


def get_effective_batch_size(config: RunConfig, info: DataInfo) -> int:
    """Return the resolved `train.batch_size`, limited to the number of training rows."""
    return min(int(config.train.batch_size), count_training_rows(config, info))


def count_steps_per_epoch(config: RunConfig, info: DataInfo) -> int:
    """Return the number of batches in one epoch, including a partial last one."""
    return math.ceil(count_training_rows(config, info) / get_effective_batch_size(config, info))


def _require_images(info: DataInfo) -> None:
    """Raise InputError unless the rows are images whose pixels can be moved."""
    if not has_image_inputs(info):
        raise InputError(
            f"augment needs images, and a row of this data has the shape {tuple(info.features.shape)}. Use "
            "augment=none, or give each row as (height, width) or (height, width, channels)."
        )
    if info.features.kind == "array" and len(info.features.shape) == 2 and len(info.features.divisor) > 1:
        raise InputError(
            "augment moves pixels between columns, and each column of these arrays is standardized separately, as for "
            "a time series. If they are images, add data.scale=pixels."
        )


def _resolve_calibration(config: RunConfig, info: DataInfo) -> bool | float:
    """Return `train.calibrate`: True to fit a logit factor on the validation rows, a fixed factor, or False."""
    model, target, requested = config.model, info.target, config.train.calibrate
    is_single_label = model.loss == "cross_entropy" and (model.head == "softmax" or len(target.classes) == 2)
    # Class weights bias the probabilities on purpose.
    if not is_single_label or target.uses_class_weights or not get_architecture(model).supports_calibration:
        return False
    if requested == "auto":
        return info.fold_count > 1
    return info.monitored_split == "val" if requested is True else requested


def _choose_batch_size(config: RunConfig, row_count: int) -> int:
    if config.optimizer.name == "muon":  # its steps cost more and make more progress, so it takes fewer
        return min(2048, max(64, 2 ** round(math.log2(4 * math.sqrt(row_count)))))
    return 32 if row_count < 10_000 else 128


def _resolve_head_and_loss(model: ModelConfig, target: Target) -> tuple[str, str]:
    """Return `model.head` and `model.loss`, with `auto` resolved. Raise InputError if they cannot fit `target`."""
    default_head = {"classification": "softmax", "multilabel": "sigmoid", "regression": "linear"}[target.task]
    head: str = model.head
    if head == "auto":
        head = "sigmoid" if len(target.classes) == 2 else default_head
    gives_probabilities = head in ("softmax", "sigmoid")
    loss: str = model.loss
    if loss == "auto" and target.log_scale and head == "linear":
        loss = "poisson"  # estimates the mean, as RMSE requires; a squared error of logarithms would not
    elif loss == "auto":
        loss = "cross_entropy" if gives_probabilities and target.task != "regression" else "mse"

    if loss in ("mae", "huber", "poisson") and (target.task != "regression" or head != "linear"):
        remedy = "model.head=linear" if target.task == "regression" else "data.task=regression, if it is a quantity"
        raise InputError(
            f"model.loss={loss} is for regression with a linear head, and this target is read as {target.task} "
            f"with model.head={head}. Set {remedy}."
        )
    if loss == "poisson" and target.low < 0:
        raise InputError(
            f"model.loss=poisson needs a target that is never negative, and this one reaches {target.low:g}."
        )
    if head == "softmax" and target.task != "classification":
        raise InputError(
            f"model.head=softmax predicts one class per row, and the task is {target.task}. "
            f"Use model.head={default_head}."
        )
    if loss == "cross_entropy" and not gives_probabilities:
        raise InputError(
            f"model.loss=cross_entropy needs probabilities, and model.head={head} gives none. Use model.loss=mse."
        )
    lower_bound = {"sigmoid": 0, "tanh": -1}.get(head)
    if lower_bound is not None and not lower_bound <= target.low <= target.high <= 1:
        raise InputError(
            f"model.head={head} predicts values within [{lower_bound}, 1], and the target ranges from {target.low:g} "
            f"to {target.high:g}. Use model.head=linear."
        )
    if model.label_smoothing not in (0, "auto") and target.task == "regression":
        raise InputError(
            "model.label_smoothing needs classes, and the task is regression. Set model.label_smoothing=0."
        )
    return head, loss
