"""Time densesweep and its peers alternately: whole commands, empty stores, and the same data, search space and seeds.

usage: python benchmarks/versus_peers.py [WORKLOAD ...] [--seeds N] [--peers PEER ...] [--fashion F] [--cifar F]

--fashion and --cifar are .npz files with Keras's array names. By default the data comes from densesweep's cache.
The stock and KerasTuner peers run on the first seed only.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from pipeline.config.compose import ConfigRequest
from pipeline.evaluation.metric_keys import format_score_key
from pipeline.stages.download import download_data
from pipeline.stages.prepare import read_raw_dataset
from pipeline.store.store import Store

# The equivalent of the peers' --fixed: every width with every activation, eight epochs, no pruning.
FIXED_OVERRIDES = ["sweep.sampler=grid", "sweep.pruner=none", "optimizer.learning_rate=0.001", "train.stop_epoch=8"]
# (data, batch_size, trial_count, is_fixed). `data` is a name, or the row, column and class counts of synthetic data.
WORKLOADS = {
    "digits-40": ("digits", 32, 40, False),
    "digits-200": ("digits", 32, 200, False),
    "fashion-fixed": ("fashion_mnist", 128, 20, True),
    "cifar-fixed": ("cifar10", 128, 20, True),
    "fashion-30": ("fashion_mnist", 128, 30, False),
    "wide": ((2000, 5000, 2), 32, 20, True),
    "narrow": ((100_000, 4, 2), 128, 20, True),
    "100-classes": ((20_000, 100, 100), 128, 20, True),
    "batch-16": ((10_000, 30, 5), 16, 20, True),
}


def time_python_command(*arguments):
    """Run Python with `arguments`. Return the JSON on its last output line, its Unix start time and wall seconds."""
    start_time = time.time()
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1]), start_time, time.time() - start_time


def run_densesweep(data, data_path, batch_size, trial_count, is_fixed, seed, output_directory):
    """Run one sweep, and return a result like a peer's, plus each complete trial's end time and score as "progress"."""
    overrides = [f"data={data}", "data.scale=pixels"] if isinstance(data, str) else ["data=npz", "data.scale=none"]
    if data_path:
        overrides.append(f"data.path={data_path}")
    if is_fixed:
        overrides += FIXED_OVERRIDES
    overrides += [f"train.batch_size={batch_size}", f"sweep.trials={trial_count}", f"seed={seed}"]
    result, start_time, wall_seconds = time_python_command(
        "-m", "pipeline", "sweep", "data.folds=1", *overrides, f"store.dir={output_directory}", "--json"
    )
    records, metrics = Store(output_directory).records, result["best"]["metrics"]
    trials = [trial for trial in records.load_trials(records.list_parent_ids()[0]) if trial.state == "complete"]
    return {
        "wall": wall_seconds,
        "val": metrics[format_score_key("val", "accuracy")],
        "test": metrics[format_score_key("test", "accuracy")],
        "epochs": result["epochs"],
        "progress": [(trial.end_time - start_time, trial.get_score("val", "accuracy")) for trial in trials],
    }


def run_peer(peer, data_path, batch_size, trial_count, is_fixed, seed, output_directory):
    """Run peers.py in mode `peer`, and return its result with the wall seconds of the whole process."""
    arguments = [peer, data_path or "digits", batch_size, trial_count, seed, output_directory, *["--fixed"] * is_fixed]
    result, _, wall_seconds = time_python_command(Path(__file__).with_name("peers.py"), *arguments)
    return result | {"wall": wall_seconds}


def write_synthetic_npz(row_count, column_count, class_count, directory):
    """Write linearly separable data to `directory`, with a fifth of the rows for testing, and return its path."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, column_count)).astype("f")
    y = (x @ rng.normal(size=(column_count, class_count))).argmax(1)
    path, test_count = directory / "synthetic.npz", row_count // 5
    np.savez(path, x_train=x[test_count:], y_train=y[test_count:], x_test=x[:test_count], y_test=y[:test_count])
    return path


def write_builtin_npz(dataset_name, directory):
    """Write the built-in dataset `dataset_name` to `directory` with Keras's array names, and return its path."""
    data_config = ConfigRequest.from_overrides([f"data={dataset_name}"]).compose_config().data
    raw_dataset, path = read_raw_dataset(download_data(data_config)), directory / f"{dataset_name}.npz"
    x, y, test_mask = raw_dataset.x, raw_dataset.y.to_numpy()[:, 0], raw_dataset.test_mask
    np.savez(path, x_train=x[~test_mask], y_train=y[~test_mask], x_test=x[test_mask], y_test=y[test_mask])
    return path


def print_summary(workload, results_by_method):
    """Print each method's medians over seeds on `workload`, with its wall time relative to densesweep's."""
    reference_seconds = statistics.median(result["wall"] for result in results_by_method["densesweep"])
    for method, results in results_by_method.items():
        seconds, val_accuracy, test_accuracy, epoch_count = (
            statistics.median(result.get(key, 0) for result in results) for key in ("wall", "val", "test", "epochs")
        )
        scores = f"val {val_accuracy:.2%}  test {test_accuracy:.2%}" + f"  {epoch_count:.0f} epochs" * bool(epoch_count)
        print(f"{workload:<14}{method:<12}{seconds:7.1f} s {seconds / reference_seconds:5.2f}x  {scores}", flush=True)
    if workload == "fashion-30" and "tuned" in results_by_method:
        time_fraction = statistics.median(
            min((end_time for end_time, score in result["progress"] if score >= peer_result["val"]), default=np.inf)
            / peer_result["wall"]
            for result, peer_result in zip(results_by_method["densesweep"], results_by_method["tuned"], strict=True)
        )
        print(f"{workload:<14}reaches the tuned peer's validation score in {time_fraction:.0%} of its time")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", default=["tuned", "stock", "kerastuner"])
    parser.add_argument("--fashion", dest="fashion_mnist")
    parser.add_argument("--cifar", dest="cifar10")
    args = parser.parse_args()
    for workload in args.workloads:
        data, batch_size, trial_count, is_fixed = WORKLOADS[workload]
        # KerasTuner's Hyperband chooses its own trial count, so it runs on only two workloads.
        results_by_method = {
            method: []
            for method in ["densesweep", *args.peers]
            if method != "kerastuner" or workload in ("digits-40", "fashion-30")
        }
        with tempfile.TemporaryDirectory() as directory:
            if isinstance(data, tuple):
                data_path = write_synthetic_npz(*data, Path(directory))
            elif data == "digits":
                data_path = None
            else:
                data_path = getattr(args, data) or write_builtin_npz(data, Path(directory))
            for seed in range(args.seeds):
                for method, results in results_by_method.items():
                    if seed and method in ("stock", "kerastuner"):  # far slower than the others: minutes per seed
                        continue
                    job = data_path, batch_size, trial_count, is_fixed, seed, Path(directory, f"{method}-{seed}")
                    results.append(run_densesweep(data, *job) if method == "densesweep" else run_peer(method, *job))
        print_summary(workload, results_by_method)


if __name__ == "__main__":
    main()
