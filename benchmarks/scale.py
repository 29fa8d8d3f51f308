"""Measure how time and memory scale with trials, workers and rows, and the latency of each command.

usage: python -m benchmarks.scale trials | workers | rows [COUNT ...] | shapes | commands | step [key=value ...]
"""

import contextlib
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from pipeline.config.compose import ConfigRequest
from pipeline.config.search_space import compose_sweep
from pipeline.evaluation.metric_keys import format_score_key
from pipeline.run import persist_run
from pipeline.search.study import SweepStudy
from pipeline.search.sweep_spec import SweepSpec
from pipeline.store.environment import describe_environment
from pipeline.store.record_types import RunKey
from pipeline.store.store import Store
from tests import support
from tests.support import build_argv, load_trial_records, run_cli_subprocess, start_cli_process

ONE_FOLD = "data.folds=1"  # for digits, so that the times are mostly overhead
PREPARE_SCRIPT = """
import sys
from pipeline.config.compose import ConfigRequest
from pipeline.run import load_data
from pipeline.store.store import Store
config = ConfigRequest.from_overrides(sys.argv[1:]).compose_config()
load_data(config.data, Store.open(config.store.dir, create_missing=True))
"""
FORWARD_PASS_SCRIPT = """
import sys, keras, numpy, pandas
x = pandas.read_csv(sys.argv[1])
model = keras.saving.load_model(sys.argv[2])
x = numpy.resize(x.select_dtypes('number').to_numpy('f'), (len(x), model.input_shape[1]))
[model(x[start : start + 8192]) for start in range(0, len(x), 8192)]
"""


def measure_command(command):
    """Run the argument list `command`, which must exit with 0 or 2. Return its wall seconds and peak RSS in MB."""
    start_time = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 2)
    return time.perf_counter() - start_time, usage.ru_maxrss / 1000


def benchmark_trials(directory, trial_count=2000):
    """Print worker memory and per-trial overhead during a sweep of `trial_count` trials, and its report's cost."""
    arguments = ("sweep", f"sweep.trials={trial_count}", ONE_FOLD)
    process = start_cli_process(*arguments, store=directory, stderr=subprocess.DEVNULL)
    for number in (trial_count // 10, trial_count // 2, trial_count - 20):
        support.wait_until(lambda number=number: list(directory.glob(f"records/*/trial-{number:05}")), 900)
        worker_pids = support.list_worker_pids(process)
        page_count = max(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in worker_pids)
        print(f"trial {number}: {page_count * 4096 / 1e6:.0f} MB in the largest worker", flush=True)
    process.communicate()
    last_trials = load_trial_records(directory)[-100:]
    worker_seconds = len(worker_pids) * (last_trials[-1].end_time - last_trials[0].started)
    training_seconds = sum(trial.stage_seconds["train"] for trial in last_trials)
    print(f"the last 100 trials: {(worker_seconds - training_seconds) / 100:.3f} s each outside training")
    report_seconds, _ = measure_command(build_argv("report", "best", store=directory))
    report_bytes = next(directory.glob("records/*/main/report.html")).stat().st_size
    print(f"report: {report_seconds:.1f} s, {report_bytes / 1e6:.2f} MB")


def _run_stub_worker(store, spec, min_seconds, start_barrier, result_queue):
    """Run trials of `spec` with a worker's bookkeeping, but ten epochs that only sleep.

    A trial takes 1 to 10 times `min_seconds`. The (start, end) times of its epochs are put on `result_queue`.
    """
    study = SweepStudy(store, spec)
    start_barrier.wait()
    for trial in study.iterate_claimed_trials(lambda: None):
        record, curve, epoch_intervals = trial.record, [1.0], []
        trial_seconds = min_seconds * 10 ** np.random.default_rng(record.number).random()
        persist_run(record, store)
        for _ in range(10):
            epoch_intervals.append((time.time(), time.time() + trial_seconds / 10))
            time.sleep(trial_seconds / 10)
            curve.append(record.config.optimizer.learning_rate)
            record.curves, record.epoch_end_times = {"val/loss": curve}, curve
            trial.should_prune(record.curves)
            store.records.save(record)
        record.metrics = {format_score_key("val", "loss"): curve[-1]}
        record.mark_finished("complete")
        persist_run(record, store)
        trial.report_result()
        result_queue.put(epoch_intervals)


def _compute_utilization(intervals, last_start_time, worker_count):
    """Return the fraction of worker time in the (start, end) `intervals`, until the last trial's `last_start_time`."""
    start_times, end_times = np.transpose(intervals)
    busy_seconds = (end_times.clip(max=last_start_time) - start_times).clip(min=0).sum()
    return busy_seconds / (worker_count * (last_start_time - start_times.min()))


def benchmark_workers(directory):
    """Print the utilization of two workers on the default sweep, and utilization or throughput of stub workers."""
    for seed in range(3):
        store_directory = directory / f"real-{seed}"
        run_cli_subprocess("sweep", f"seed={seed}", "launcher.workers=2", store=store_directory)
        intervals = [(trial.started, trial.end_time) for trial in load_trial_records(store_directory)]
        utilization = _compute_utilization(intervals, max(intervals)[0], 2)
        print(f"2 real workers, seed {seed}: {utilization:.1%} utilization", flush=True)

    prepared_config, dataset = support.prepare_config_and_dataset(directory)
    describe_environment("auto")  # cached, so that the forked workers inherit the result
    context = multiprocessing.get_context("fork")
    for worker_count, min_seconds, trial_count in ((64, 3, 800), (64, 0, 320), (2, 0, 320)):
        config, space = compose_sweep(ConfigRequest.from_overrides([f"sweep.name={worker_count}-{min_seconds}"]))
        spec = SweepSpec.from_config(config.model_copy(update={"data": prepared_config.data}), space, dataset.info, [])
        study = SweepStudy(Store(directory), spec)
        study.set_budget(trial_count)
        study.widen_window(worker_count)
        start_barrier, result_queue = context.Barrier(worker_count + 1), context.Queue()
        for _ in range(worker_count):
            worker_arguments = (Store(directory), spec, min_seconds, start_barrier, result_queue)
            context.Process(target=_run_stub_worker, args=worker_arguments).start()
        start_barrier.wait()
        start_time = time.perf_counter()
        intervals = np.array([result_queue.get() for _ in range(trial_count)])  # (trial, epoch, 2)
        if min_seconds:
            utilization = _compute_utilization(intervals.reshape(-1, 2), intervals[:, 0, 0].max(), worker_count)
            summary = f"{utilization:.1%} utilization"
        else:
            summary = f"{trial_count / (time.perf_counter() - start_time):.0f} trials/s"
        label = f"{worker_count} workers, {trial_count} trials of {min_seconds} to {10 * min_seconds} s"
        print(f"{label}: {summary}", flush=True)


def _write_in_subprocess(write_file, path, *arguments):
    """Call `write_file(path, *arguments)`, and return the overrides that train on the table at `path`.

    The call runs in a child process, or its memory would count towards the peak RSS of every later measurement.
    """
    process = multiprocessing.get_context("fork").Process(target=write_file, args=(path, *arguments))
    process.start()
    process.join()
    return ["data=table", f"data.path={path}", "data.target=y"]


def _write_default_csv(path, row_count):
    import pyarrow.csv

    x, levels = np.random.default_rng(0).normal(size=(row_count, 50)).round(4), np.array(["low", "mid", "high"])
    columns = {f"c{index}": x[:, index] for index in range(47)}
    columns |= {f"c{index}": levels[np.digitize(x[:, index], [-0.5, 0.5])] for index in (47, 48)}
    pyarrow.csv.write_csv(pyarrow.table(columns | {"y": np.where(x[:, 0] + x[:, 49] > 0, "yes", "no")}), path)


def write_table(path, row_count):
    """Write a synthetic CSV file of 50 columns, with the binary target y, to `path`. Return its data overrides."""
    return _write_in_subprocess(_write_default_csv, path, row_count)


def benchmark_rows(directory):
    """Print the time, including imports, and the peak memory of preparing CSV files of 50 columns."""
    for row_count in map(int, sys.argv[2:] or [1e6, 1e7]):
        overrides = [*write_table(directory / "t.csv", row_count), f"store.dir={directory}/runs"]
        seconds, peak_megabytes = measure_command([sys.executable, "-c", PREPARE_SCRIPT, *overrides])
        print(
            f"{row_count:>10,} rows: {seconds:5.1f} s, peak {peak_megabytes:,.0f} MB, "
            f"{peak_megabytes / (row_count * 200 / 1e6):.1f}x their float32 size",
            flush=True,
        )
        shutil.rmtree(directory / "runs")


def _write_shaped_csv(path, row_count, column_count, class_count, category_count):
    """Write `column_count` numeric columns, one categorical column and the target y to `path`."""
    rng = np.random.default_rng(0)
    x, shop_ids = rng.normal(size=(row_count, column_count)).round(3), rng.integers(0, category_count, row_count)
    scores = x[:, 0] + x[:, 1] * x[:, 2] + rng.normal(size=category_count)[shop_ids] + rng.normal(0, 0.2, row_count)
    y = pd.qcut(scores, class_count, [f"class {index}" for index in range(class_count)])
    pd.DataFrame(x).add_prefix("c").assign(shop=[f"s{shop_id}" for shop_id in shop_ids], y=y).to_csv(path, index=False)


def benchmark_shapes(directory):
    """Print the time, peak PSS over all processes, and accuracy of the default `train` on tables of extreme shapes."""
    for case, shape in {
        "typical: 10,000 rows, 20 columns": (10_000, 20, 2, 5),
        "200 rows": (200, 20, 2, 5),
        "100,000 rows": (100_000, 20, 2, 5),
        "a million rows": (1_000_000, 20, 2, 5),
        "5,000 columns, 2,000 rows": (2000, 5000, 2, 5),
        "100 classes": (10_000, 20, 100, 5),
        "50,000 categories, 240,000 rows": (240_000, 20, 2, 50_000),
    }.items():
        overrides = _write_in_subprocess(_write_shaped_csv, directory / "t.csv", *shape)
        start_time, peak_bytes = time.perf_counter(), 0
        process = start_cli_process("train", *overrides, "--json", store=directory / "runs", stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                process_tree = [parent, *parent.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_full_info().pss for member in process_tree))
            time.sleep(0.3)
        accuracy = json.load(process.stdout)["metrics"][format_score_key("test", "accuracy")]
        seconds = time.perf_counter() - start_time
        print(f"{case:<34}{seconds:5.0f} s {peak_bytes / 1e9:4.1f} GB  accuracy {accuracy:.1%}", flush=True)
        shutil.rmtree(directory / "runs")


def benchmark_commands(directory):
    """Print the wall seconds of each command: the median of three runs, or one run if it changes the next."""
    store_directory, large_path, wide_path = directory / "runs", directory / "large.csv", directory / "wide.csv"

    def build_command(*arguments):
        return build_argv(*arguments, store=store_directory)

    def build_api_command(call):
        script = f"import numpy, pipeline; store = 'store.dir={store_directory}'; pipeline.{call}"
        return [sys.executable, "-c", script]

    def train_model(*overrides):
        result = run_cli_subprocess("train", *overrides, "model=dense", ONE_FOLD, "--json", store=store_directory)
        return result.json["run_id"]

    run_id = train_model(*write_table(directory / "small.csv", 5000))
    model_path = next(store_directory.glob("records/run-*/main/model.keras"))
    write_table(large_path, 1_000_000)
    run_cli_subprocess("sweep", ONE_FOLD, store=store_directory)
    store, trial = Store(store_directory), load_trial_records(store_directory)[0]
    x = np.random.default_rng(0).normal(size=(2000, 5000)).round(3)
    pd.DataFrame(x).add_prefix("c").assign(y=x[:, :9].sum(1) > 0).to_csv(wide_path, index=False)
    wide_overrides = ["data=table", f"data.path={wide_path}", "data.target=y"]
    wide_run_id = train_model(*wide_overrides, "train.stop_epoch=1")

    first_prediction_call = "load_model('best', store).predict(numpy.zeros((1, 8, 8)))"
    repeated_commands = {
        "--help": build_argv("--help"),
        "a config error": build_argv("sweep", "model.widht=3"),
        "train": build_command("train", ONE_FOLD),
        "rerun best": build_command("rerun", "best"),
        "report best": build_command("report", "best"),
        "plot best": build_command("plot", "best"),
        "pipeline.train": build_api_command(f"train(store, '{ONE_FOLD}')"),
        "pipeline.load_model, a first row": build_api_command(first_prediction_call),
        "inspect, 5,000 columns": build_argv("inspect", *wide_overrides),
        "predict, 5,000 columns": build_command("predict", wide_run_id, wide_path),
        "predict, a million rows": build_command("predict", run_id, large_path),
        "  only import, read, forward pass": [sys.executable, "-c", FORWARD_PASS_SCRIPT, large_path, model_path],
    }
    for label, command in repeated_commands.items():
        print(f"{label:<34}{np.median([measure_command(command)[0] for _ in range(3)]):6.2f} s", flush=True)
    single_commands = {
        "confirm best": build_command("confirm", "best"),
        "export best": build_command("export", "best", "--to", directory / "model"),
        "sweep, already finished": build_command("sweep", ONE_FOLD),
        "sweep, in a new store": build_argv("sweep", ONE_FOLD, store=directory / "cli"),
        "pipeline.sweep, in a new store": build_api_command(f"sweep(store + '-api', '{ONE_FOLD}')"),
    }
    for label, command in single_commands.items():
        print(f"{label:<34}{measure_command(command)[0]:6.2f} s", flush=True)
    start_time, process = time.perf_counter(), start_cli_process("ui", store=store_directory)
    process.stdout.readline()
    print(f"{'ui, until it serves':<34}{time.perf_counter() - start_time:6.2f} s")
    process.terminate()
    for number in range(40, 10_000):
        key = RunKey(trial.parent_id, f"trial-{number:05}")
        store.records.save(trial.model_copy(update={"key": key, "number": number}))
    print(f"{'list, 10,000 runs':<34}{measure_command(build_command('list'))[0]:6.2f} s")


def _measure_median_seconds(function):
    durations = []
    for _ in range(8):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return np.median(durations)


def benchmark_step(directory):
    """Print the FLOP/s of a 784-512-10 network at batch size 128, against a large float32 matmul on the same core."""
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
    import tensorflow as tf

    from pipeline.training.device import configure_device
    from pipeline.training.trainer_cache import get_compiled_trainer

    batch_size, step_count = 128, 200
    x = np.random.default_rng(0).random((40_000, 784), "f")
    np.savez(directory / "x.npz", x=x, y=np.arange(len(x)) % 10)
    overrides = ["data=npz", f"data.path={directory}/x.npz", "model.width=512", *sys.argv[2:]]
    with configure_device(1, None):
        trainer = get_compiled_trainer(*support.prepare_config_and_dataset(directory, *overrides))
        matrix = tf.random.stateless_normal((2048, 2048), (0, 0))
        row_order = np.random.permutation(step_count * batch_size).astype("i")
        learning_rates = np.full(step_count, 1e-3, "f")
        peak_flops = 2 * 2048**3 / _measure_median_seconds(lambda: matrix @ matrix)
        epoch_seconds = _measure_median_seconds(
            lambda: trainer.train_epoch(row_order, batch_size, learning_rates, average_weights=True)
        )
    step_seconds = epoch_seconds / step_count
    flops = 2 * batch_size * (2 * 784 * 512 + 3 * 512 * 10) / step_seconds
    print(
        f"{step_seconds * 1e3:.2f} ms per step: {flops / 1e9:.0f} of {peak_flops / 1e9:.0f} GFLOP/s, "
        f"or {flops / peak_flops:.0%}"
    )


BENCHMARKS = {
    "trials": benchmark_trials,
    "workers": benchmark_workers,
    "rows": benchmark_rows,
    "shapes": benchmark_shapes,
    "commands": benchmark_commands,
    "step": benchmark_step,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        BENCHMARKS[sys.argv[1]](Path(temporary_directory))
