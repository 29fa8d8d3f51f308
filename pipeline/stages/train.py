"""Stage 3: the training loop, with early stopping, pruning, divergence detection, calibration and checkpoints."""

import math
import time
from collections.abc import Callable

from pipeline.config.schema import RunConfig, ScheduleTruncations, TrainConfig
from pipeline.data.dataset import Dataset
from pipeline.evaluation.curves import LearningCurves, find_best_epoch
from pipeline.evaluation.metric_keys import LOGIT_FACTOR_KEY, SELECTED_EPOCH_KEY
from pipeline.store.record_types import FinalistRecord, RunRecord, RunState
from pipeline.store.store import Store
from pipeline.training.auto_config import count_steps_per_epoch, get_effective_batch_size
from pipeline.training.backend import Trainer, load_backend
from pipeline.training.checkpoint import Checkpointer, TrainingState
from pipeline.training.epoch_evaluator import EpochEvaluator
from pipeline.training.row_sampling import get_fold_row_indices, shuffle_rows
from pipeline.training.schedules import compute_learning_rates
from pipeline.training.training_result import TrainingResult
from pipeline.training.trial_callback import TrialCallback

_DIVERGENCE_FACTOR = 1000  # times the untrained network's loss
_RECORD_INTERVAL_SECONDS = 0.5  # frequent enough for live curves


def train_run(
    record: RunRecord,
    dataset: Dataset,
    store: Store,
    checkpoint_seconds: float,
    trial_callback: TrialCallback | None,
    send_heartbeat: Callable[[], None],
) -> TrainingResult:
    """Train the network of `record`, and fill in its curves, weight hash and stop state. See `run.execute_run`."""
    backend, config = load_backend(), record.config
    trainer = backend.create_trainer(config, dataset, is_trial_rerun=isinstance(record, FinalistRecord))
    checkpointer = Checkpointer(store.paths.get_checkpoint_path(record.key), config, checkpoint_seconds)
    on_epoch = _create_epoch_recorder(record, store, send_heartbeat)
    run_state, state = train_model(trainer, config, dataset, checkpointer, on_epoch, trial_callback)

    record.weights_sha256, record.parameter_count = trainer.hash_weights(), trainer.parameter_count
    if run_state == "pruned":
        record.update_stop_state(halt_epoch=state.epoch)
    metrics: dict[str, float] = {SELECTED_EPOCH_KEY: state.selected_epoch}
    if state.logit_factor:
        metrics[LOGIT_FACTOR_KEY] = state.logit_factor
    model = None if run_state == "diverged" else backend.wrap_trained_network(trainer, dataset)
    return TrainingResult(run_state, model, metrics)


def train_model(
    trainer: Trainer,
    config: RunConfig,
    dataset: Dataset,
    checkpointer: Checkpointer,
    on_epoch: Callable[[LearningCurves], None],
    trial_callback: TrialCallback | None,
) -> tuple[RunState, TrainingState]:
    """Train from the checkpoint, or from the start, until a stop condition holds. Return how it ended and the state.

    `on_epoch` is called before training and after each epoch. `trainer` is left with the selected weights.
    """
    evaluator, fold_row_indices = EpochEvaluator(trainer, config, dataset), get_fold_row_indices(config, dataset)
    batch_size, step_count = get_effective_batch_size(config, dataset.info), count_steps_per_epoch(config, dataset.info)
    if not (state := checkpointer.load_state(trainer)):
        state = TrainingState(curves={}, epoch=0, selected_epoch=0, selected_weights=trainer.get_weights())
        evaluator.append_scores(state.curves, state.selected_weights)
    on_epoch(state.curves)

    while True:
        truncations = trial_callback.get_schedule_truncations(state.epoch) if trial_callback else config.train.shortened
        if run_state := _find_stop_reason(config.train, state, truncations, trial_callback):
            break
        checkpointer.save_if_due(trainer, state)

        state.epoch += 1
        row_order = shuffle_rows(config, dataset, fold_row_indices, state.epoch)
        learning_rates = compute_learning_rates(config, state.epoch, step_count, truncations)
        weights = trainer.train_epoch(row_order, batch_size, learning_rates, config.train.average_weights)
        if logit_factor := evaluator.fit_logit_factor(weights):
            weights = trainer.scale_output_weights(weights, logit_factor)

        evaluator.append_scores(state.curves, weights)
        if config.train.keep == "last" or find_best_epoch(state.curves) == state.epoch:
            state.selected_epoch, state.selected_weights, state.logit_factor = state.epoch, weights, logit_factor
        on_epoch(state.curves)

    trainer.restore_state(state.selected_weights)
    return run_state, state


def _find_stop_reason(
    config: TrainConfig, state: TrainingState, truncations: ScheduleTruncations, trial_callback: TrialCallback | None
) -> RunState | None:
    """Return the terminal state that the run has reached after `state.epoch` epochs, or None to train another."""
    epoch, curves, losses = state.epoch, state.curves, state.curves["train/loss"]
    if epoch == 0:
        return None
    is_finite = all(math.isfinite(curve[-1]) for curve in curves.values())
    if not is_finite or losses[-1] > _DIVERGENCE_FACTOR * max(losses[0], 1):
        return "diverged"
    should_stop_early = config.patience and epoch - find_best_epoch(curves) >= config.patience
    if should_stop_early or epoch >= min(config.stop_epoch, config.get_planned_last_epoch(epoch, truncations)):
        return "complete"
    if epoch == config.halt_epoch or (trial_callback and trial_callback.should_prune(curves)):
        return "pruned"
    return None


def _create_epoch_recorder(
    record: RunRecord, store: Store, send_heartbeat: Callable[[], None]
) -> Callable[[LearningCurves], None]:
    """Return an `on_epoch` callback that sends a heartbeat, and updates and periodically saves `record`."""
    last_save_time = time.monotonic()

    def record_epoch(curves: LearningCurves) -> None:
        nonlocal last_save_time
        send_heartbeat()
        point_count = len(curves["train/loss"])
        del record.epoch_end_times[point_count:]  # a resumed run repeats the epochs after its checkpoint
        record.curves = curves
        record.epoch_end_times += [time.time() for _ in range(point_count - len(record.epoch_end_times))]
        if time.monotonic() - last_save_time > _RECORD_INTERVAL_SECONDS:
            store.records.save(record)
            last_save_time = time.monotonic()

    return record_epoch
