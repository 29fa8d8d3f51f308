"""Driving a real Optuna study with synthetic learning curves, so that hundreds of trials take a second."""

import math
import random
from contextlib import ExitStack

from pipeline.config.compose import ConfigRequest
from pipeline.config.search_space import compose_sweep
from pipeline.search.study import SweepStudy
from pipeline.search.sweep_spec import SweepSpec
from pipeline.store.store import Store
from tests.support import prepare_config_and_dataset


def build_sweep_spec(store_directory, *overrides):
    """Return the `SweepSpec` for `overrides`, with one fold by default. Prepare its data in `store_directory`."""
    config, space = compose_sweep(ConfigRequest.from_overrides(["data.folds=1", *overrides]))
    data_overrides = [override for override in overrides if override.startswith("data")]
    run_config, dataset = prepare_config_and_dataset(store_directory, *data_overrides)
    return SweepSpec.from_config(config.model_copy(update={"data": run_config.data}), space, dataset.info, [])


def simulate_epochs(trial, compute_loss, should_diverge=lambda _: False):
    """Give `trial` the loss `compute_loss(point) + 1 / epoch`, yielding between epochs, and report its result."""
    record, losses = trial.record, [9.0]
    state = "diverged" if should_diverge(record.params) else "complete"
    for epoch in range(1, record.config.train.stop_epoch + 1):
        losses.append(compute_loss(record.params) + 1 / epoch)
        if state == "diverged" or epoch == record.config.train.stop_epoch:
            break
        if trial.should_prune({"val/loss": losses}):
            state = "pruned"
            break
        yield
    record.state, record.curves, record.epoch_end_times = state, {"val/loss": losses}, losses
    record.metrics = {"final/val_loss": losses[-1]}
    trial.report_result()


def simulate_sweep(store_directory, spec, compute_loss, should_diverge=lambda _: False):
    """Run the sweep `spec` on one simulated worker, and return its new trial records, which are not saved."""
    study, records = SweepStudy(Store(store_directory), spec), []
    study.set_budget(spec.sweep_config.trials)
    while not study.is_finished():
        with study.claim_trial() as trial:
            list(simulate_epochs(trial, compute_loss, should_diverge))
            records.append(trial.record)
    return records


def compute_synthetic_loss(point):
    """Return a loss that is lowest at a learning rate of 0.01 and the largest width."""
    return abs(math.log10(point["optimizer.learning_rate"]) + 2) + 8 / point["model.width"]


def summarize_trials(records):
    return sorted((record.number, str(record.params), record.state, record.epochs) for record in records)


def simulate_parallel_sweep(store_directory, spec, worker_count, seed):
    """Return the sweep's trial records. In each step a random worker claims a trial, trains an epoch, or is killed."""
    generator = random.Random(seed)
    studies = [SweepStudy(Store(store_directory), spec) for _ in range(worker_count)]
    studies[0].set_budget(spec.sweep_config.trials)
    claims_by_worker, records = {}, []
    while not studies[0].is_finished():
        worker = min(int(generator.expovariate(3 / worker_count)), worker_count - 1)  # their speeds differ widely
        if worker not in claims_by_worker:
            exit_stack = ExitStack()
            if trial := exit_stack.enter_context(studies[worker].claim_trial()):
                claims_by_worker[worker] = exit_stack, trial, simulate_epochs(trial, compute_synthetic_loss)
            else:
                exit_stack.close()
        elif generator.random() < 0.03:
            claims_by_worker.pop(worker)[0].close()
        elif next(claims_by_worker[worker][2], "finished"):
            exit_stack, trial, _ = claims_by_worker.pop(worker)
            records.append(trial.record)
            exit_stack.close()
    return records
