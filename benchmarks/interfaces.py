"""Measure the latency of the Python API against the command line, and of an exported model in its own environment.

usage: python -m benchmarks.interfaces python [REPEATS] | model
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.scale import measure_command, write_table
from tests.support import build_argv, run_cli_subprocess

# The table is read before the timer starts, since a notebook already has it in memory.
API_SCRIPT_TEMPLATE = """
import time, pandas
frame = pandas.read_csv({table_path!r})
start_time = time.perf_counter()
import pipeline
for store_directory in ("{store_directory}", "{store_directory}-again"):
    store_override = "store.dir=" + store_directory
    {call}
    print(time.perf_counter() - start_time)
    start_time = time.perf_counter()
"""
SERVING_SCRIPT = """
import sys, time, timeit, resource
def get_time_and_peak_megabytes():
    return time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
start_time, _ = get_time_and_peak_megabytes()
import mlflow.pyfunc
import_time, import_megabytes = get_time_and_peak_megabytes()
model = mlflow.pyfunc.load_model(sys.argv[1])
row = model.input_example
model.predict(row)
prediction_time, prediction_megabytes = get_time_and_peak_megabytes()
assert not {"tensorflow", "keras"} & set(sys.modules)
def measure_median_milliseconds(predict):
    return 1000 * sorted(timeit.repeat(lambda: predict(row), number=1, repeat=301))[150]
print(
    f"MLflow's import {import_time - start_time:.2f} s and {import_megabytes:.0f} MB; "
    f"first prediction {prediction_time - import_time:.2f} s and "
    f"{prediction_megabytes - import_megabytes:.0f} MB more; "
    f"one row {measure_median_milliseconds(model._model_impl.predict):.2f} ms, "
    f"or {measure_median_milliseconds(model.predict):.2f} ms with MLflow's schema validation"
)
"""


def benchmark_python_api(directory):
    """Print the median seconds of each command, and of the first and second equivalent Python call in a process.

    Every repeat uses new stores under `directory`.
    """
    repeat_count = int(sys.argv[2]) if sys.argv[2:] else 3
    table_path = directory / "t.csv"
    for row_count, epoch_count in ((1000, 8), (200_000, 1)):
        data_overrides = write_table(table_path, row_count)
        epoch_override, epoch_mapping = f"train.stop_epoch={epoch_count}", {"train.stop_epoch": epoch_count}
        sweep_overrides = ["sweep.trials=2", epoch_override]
        cases = {
            "train": (
                ["train", epoch_override, *data_overrides],
                f"pipeline.train(store_override, {epoch_mapping}, data=frame, target='y')",
            ),
            "sweep": (
                ["sweep", *sweep_overrides, *data_overrides],
                f"pipeline.sweep(store_override, *{sweep_overrides}, data=frame, target='y')",
            ),
            "predict": (["predict", "best", table_path], "pipeline.load_model('best', store_override).predict(frame)"),
            "load_sweep": (["trials", "best"], "pipeline.load_sweep('best', store_override)"),
            "estimator": (
                ["sweep", *sweep_overrides, *data_overrides],
                f"pipeline.SweepClassifier(2, refit=False, settings={epoch_mapping}, store__dir=store_directory)"
                ".fit(frame.drop(columns='y'), frame['y'])",
            ),
        }
        for case, (arguments, call) in cases.items():
            store_name = "sweep" if case in ("predict", "load_sweep") else case  # these two read the sweep's results
            timings = []
            for repeat_index in range(repeat_count):
                store_directory = directory / f"{row_count}-{store_name}-{repeat_index}"
                script = API_SCRIPT_TEMPLATE.format(
                    table_path=str(table_path), store_directory=f"{store_directory}-python", call=call
                )
                process = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
                command_seconds, _ = measure_command(build_argv(*arguments, store=store_directory))
                timings.append((command_seconds, *map(float, process.stdout.split())))
            command_seconds, first_call_seconds, second_call_seconds = np.median(timings, 0)
            print(
                f"{row_count:>8,} rows, {case:<11}{command_seconds:6.2f} s as a command; "
                f"in Python {first_call_seconds:6.2f} s, then {second_call_seconds:.2f}",
                flush=True,
            )


def benchmark_exported_model(directory):
    """Print the latency and memory of exported models, in a virtual environment with only their requirements.txt."""
    table_overrides = write_table(directory / "t.csv", 2000)
    uv_command, venv_python = [sys.executable, "-m", "uv", "--quiet"], directory / "env/bin/python"
    subprocess.run([*uv_command, "venv", "--python", sys.executable, directory / "env"], check=True)
    for case, overrides in {"digits": [], "50 columns": table_overrides}.items():
        model_directory = directory / case
        run_cli_subprocess("sweep", "sweep.trials=4", *overrides, store=directory / "runs")
        run_cli_subprocess("export", "best", "--to", model_directory, store=directory / "runs")
        install_options = ["--compile-bytecode", "-p", venv_python, "-r", model_directory / "requirements.txt"]
        subprocess.run([*uv_command, "pip", "install", *install_options], check=True)
        for _ in range(3):
            time.sleep(1)
            command = [venv_python, "-I", "-c", SERVING_SCRIPT, model_directory]
            process = subprocess.run(command, capture_output=True, text=True)
            print(f"{case}: {process.stdout.strip() or process.stderr}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        {"python": benchmark_python_api, "model": benchmark_exported_model}[sys.argv[1]](Path(temporary_directory))
