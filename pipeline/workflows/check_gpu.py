"""The `check-gpu` command: whether GPU training is reproducible, matches the CPU, and scales with more workers."""

import collections
import itertools
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from pipeline.config.compose import ConfigRequest
from pipeline.errors import InputError
from pipeline.execution.placement import compute_gpu_capacity
from pipeline.orchestration.job_scheduler import JobScheduler, open_scheduler
from pipeline.orchestration.session import open_session
from pipeline.store import environment
from pipeline.store.record_types import DeviceCheckRecord, RunKey, RunRecord
from pipeline.store.store import Store
from pipeline.system.gpus import list_visible_gpus
from pipeline.training import auto_config

LOSS_TOLERANCE = 0.1  # relative, of the validation loss. A GPU rounds differently, and draws other random numbers.
_DEFAULT_MAX_WORKERS = 8
_IMAGE_COUNT = 10_000
_BYTES_PER_WORKER = 100_000_000  # of the synthetic images and one network
_CPU_OVERRIDE = "runtime.device=cpu"
_MIN_MEASUREMENT_SECONDS = 1.0  # for each worker count
_CUSTOM_MODEL_SOURCE = """import keras


def build(input_shape, outputs):
    layers = [keras.layers.Reshape((*input_shape, 1)), keras.layers.Conv2D(4, 5, strides=3, activation="relu")]
    return keras.Sequential([keras.Input(input_shape), *layers, keras.layers.Flatten(), keras.layers.Dense(outputs)])
"""


@dataclass(frozen=True)
class DeviceComparison:
    """One model's results on the device under test and on the CPU."""

    model_name: str
    runs: list[RunRecord]  # two on the device, and one on the CPU

    @property
    def error(self) -> str | None:
        """The error or state of the first run that did not complete, or None if all did."""
        return next((run.error_summary or run.state for run in self.runs if run.state != "complete"), None)

    @property
    def is_reproducible(self) -> bool:
        """Whether the two runs on the device have identical weights and learning curves."""
        first_run, second_run, _ = self.runs
        return (first_run.weights_sha256, first_run.curves) == (second_run.weights_sha256, second_run.curves)

    @property
    def validation_losses(self) -> tuple[float, float]:
        """The final validation loss on the device, and on the CPU."""
        return self.runs[0].get_score("val", "loss"), self.runs[2].get_score("val", "loss")

    @property
    def is_within_tolerance(self) -> bool:
        return math.isclose(*self.validation_losses, rel_tol=LOSS_TOLERANCE)

    @property
    def has_passed(self) -> bool:
        return not self.error and self.is_reproducible and self.is_within_tolerance


@dataclass(frozen=True)
class GpuCheckResult:
    """What `check_gpu` measured."""

    device: str
    environment: dict[str, str | None]
    comparisons: list[DeviceComparison]
    epochs_per_second: dict[int, float]  # of all workers together, by worker count


def check_gpu(request: ConfigRequest, log_message: Callable[[str], None]) -> GpuCheckResult:
    """Train five models twice on the GPU and once on the CPU, in a temporary store, and measure the throughput.

    With `runtime.device=cpu` in `request`, the CPU runs the XLA programs that a GPU would.
    Otherwise InputError is raised if no GPU is visible.
    """
    request.require_key_prefixes("runtime.device", "launcher.workers")
    config = request.compose_config()
    device = "cpu" if config.runtime.device == "cpu" else "gpu"
    if device == "gpu" and not list_visible_gpus():
        raise InputError("No GPU is visible here. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    device_overrides = (
        ["runtime.device=gpu", "launcher.gpus=1"] if device == "gpu" else [_CPU_OVERRIDE, "runtime.xla=true"]
    )
    worker_count = _DEFAULT_MAX_WORKERS if config.launcher.workers == "auto" else int(config.launcher.workers)
    passes = {"first pass": device_overrides, "second pass": device_overrides, "on the CPU": [_CPU_OVERRIDE]}
    with tempfile.TemporaryDirectory() as temporary_path:
        directory, runs_by_pass = Path(temporary_path), []
        overrides_by_model = _create_test_models(directory)
        for pass_name, overrides in passes.items():
            log_message(f"Training {len(overrides_by_model)} kinds of network, {pass_name}.")
            with _open_offline_scheduler(directory, overrides) as scheduler:
                runs_by_pass.append(_train_models(scheduler, pass_name, list(overrides_by_model.values())))
        comparisons = [
            DeviceComparison(model_name, runs)
            for model_name, *runs in zip(overrides_by_model, *runs_by_pass, strict=True)
        ]
        epochs_per_second = {}
        if (dense_run := comparisons[0].runs[0]).state == "complete":
            if device == "gpu":
                worker_count = max(1, compute_gpu_capacity(list_visible_gpus()[0], _BYTES_PER_WORKER, worker_count))
            log_message(f"Timing 1 to {worker_count} workers.")
            # The runs start together and finish one by one, so that each worker count has the device for a while.
            epoch_step = max(2, math.ceil(_MIN_MEASUREMENT_SECONDS / np.diff(dense_run.epoch_end_times).min()))
            staggered_overrides = [
                [*overrides_by_model["dense"], f"train.stop_epoch={epoch_step * (2 + index)}"]
                for index in range(worker_count)
            ]
            timing_overrides = [*device_overrides, f"launcher.workers={worker_count}"]
            with _open_offline_scheduler(directory, timing_overrides) as scheduler:
                timed_runs = _train_models(scheduler, "timed", staggered_overrides)
            epochs_per_second = compute_epoch_throughput([run.epoch_end_times for run in timed_runs])
    return GpuCheckResult(device, environment.describe_environment(device), comparisons, epochs_per_second)


def compute_epoch_throughput(end_times_by_run: list[list[float]]) -> dict[int, float]:
    """Return the total epochs per second, by the number of runs that were training concurrently.

    `end_times_by_run` has each run's epoch end times in seconds. The first epoch is ignored, since it compiles.
    """
    timelines = [end_times[1:] for end_times in end_times_by_run if len(end_times) > 2]
    seconds: dict[int, float] = collections.defaultdict(float)
    epochs: dict[int, float] = collections.defaultdict(float)
    boundaries = sorted(boundary for timeline in timelines for boundary in (timeline[0], timeline[-1]))
    last_start = max((timeline[0] for timeline in timelines), default=0)
    for start, end in itertools.pairwise(boundary for boundary in boundaries if boundary >= last_start):
        active_timelines = [timeline for timeline in timelines if timeline[-1] >= end]
        seconds[len(active_timelines)] += end - start
        epochs[len(active_timelines)] += sum(
            np.ptp(np.interp([start, end], timeline, range(len(timeline)))) for timeline in active_timelines
        )
    return {count: epochs[count] / seconds[count] for count in sorted(seconds) if seconds[count]}


def _create_test_models(directory: Path) -> dict[str, list[str]]:
    """Write synthetic data and a custom model to `directory`, and return the overrides of each model by its name."""
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=_IMAGE_COUNT)
    class_patterns = rng.integers(0, 40, (10, 7, 7)).repeat(4, 1).repeat(4, 2)
    images = class_patterns[labels] + rng.integers(0, 216, (_IMAGE_COUNT, 28, 28))
    images_path, table_path = directory / "images.npz", directory / "table.parquet"
    np.savez(images_path, x=images.astype("u1"), y=labels)
    table = pd.DataFrame(rng.normal(size=(2000, 4)), columns=["a", "b", "c", "noise"])
    table["kind"] = rng.choice(["red", "green", "blue"], len(table))
    table["y"] = table["a"] * table["b"] + (table["kind"] == "red") + table.pop("noise")
    table.to_parquet(table_path)
    (directory / "checked_model.py").write_text(_CUSTOM_MODEL_SOURCE, encoding="utf-8")
    epoch_limit = "train.stop_epoch=4"
    image_overrides = ["data=npz", f"data.path={images_path}", "data.folds=1", "train.batch_size=128", epoch_limit]
    regularization = ["model.depth=2", "model.batch_norm=true", "model.dropout=0.1", "model.label_smoothing=0.1"]
    return {
        "dense": [*image_overrides, "model.width=512"],
        "augmented": [*image_overrides, *regularization, "augment=digits", "augment.erase=0.2", "model.whiten=100"],
        "folds": ["data=digits", "optimizer=sgd", epoch_limit],
        "table": ["data=table", f"data.path={table_path}", "data.target=y", epoch_limit],
        "convolutional": [*image_overrides, "model._target_=checked_model.build"],
    }


@contextmanager
def _open_offline_scheduler(directory: Path, overrides: list[str]) -> Iterator[JobScheduler]:
    """Yield a scheduler with new workers, for a store in `directory` that is never synced to MLflow."""
    store = Store.open(directory / "runs", create_missing=True)
    request = ConfigRequest.from_overrides([*overrides, f"store.dir={store.root}"], directory)
    config = request.compose_config()
    with (
        open_session(config.store, quiet=True, offline=True) as session,
        open_scheduler(session, config, request) as scheduler,
    ):
        yield scheduler


def _train_models(scheduler: JobScheduler, pass_name: str, overrides_by_run: list[list[str]]) -> list[RunRecord]:
    """Train one run for each element of `overrides_by_run`, keyed by `pass_name`, and return their records."""
    records, prepared_by_run = [], []
    for index, overrides in enumerate(overrides_by_run):
        config = ConfigRequest.from_overrides(overrides, scheduler.code_directories[0]).compose_config().to_run_config()
        prepared = scheduler.load_data(config.data)
        config = config.model_copy(update={"data": prepared.data_config})
        config = auto_config.resolve_auto_values(config, prepared.dataset.info)
        key = RunKey("check", f"{pass_name}-{index}")
        records.append(DeviceCheckRecord(key=key, name=pass_name, experiment="", config=config))
        prepared_by_run.append(prepared)
    scheduler.train_runs(records, prepared_by_run[0], "loss", "runs")
    return [scheduler.session.store.records.load(record.key, DeviceCheckRecord) or record for record in records]
