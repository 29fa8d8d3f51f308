"""Compare `sweep` and `train` with gradient boosting and RealMLP on the same splits, by test error and CPU time.

usage: python -m benchmarks.tables SUITE RESULTS.csv [--contestants a,b] [--tables a,b]

SUITE is a directory of NAME.csv.gz files, with a suite.csv that lists each one's name, target and task. Results are
appended to RESULTS.csv, and cases that it already contains are skipped. The peers need
`pip install lightgbm catboost pytabkit 'torch<2.13'`.
"""

import argparse
import contextlib
import ctypes
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import pipeline
from benchmarks.table_peers import compute_error, evaluate_peer, split_table
from pipeline.execution.launchers.supervisor_process import stop_idle_supervisor
from tests.support import run_cli_subprocess

COMMANDS = ("sweep", "train")
BOOSTING_PEERS = ("lightgbm", "catboost")
PEERS = (*BOOSTING_PEERS, "realmlp")
PR_SET_CHILD_SUBREAPER = 36
IMPORT_SCRIPTS = (  # the imports of the `train` command, and those of its supervisor process
    "import gc; gc.set_threshold(100_000); import pipeline.workflows.train, pipeline.run, "
    "pipeline.tracking.writer, mlflow.store.tracking.sqlalchemy_store, os; os._exit(0)",
    "import os; from pipeline.execution.supervisor import _preload_modules; _preload_modules(); os._exit(0)",
)


def measure_child_cpu_seconds():
    """Wait for all descendant processes to exit, and return their cumulative CPU seconds.

    This process becomes a subreaper, or the workers that are killed when a command exits would not be counted.
    """
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    stop_idle_supervisor()
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_import_seconds():
    """Return the CPU seconds of `IMPORT_SCRIPTS`, to be subtracted because the peers' times exclude imports."""
    initial_seconds = measure_child_cpu_seconds()
    for script in IMPORT_SCRIPTS:
        subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    return measure_child_cpu_seconds() - initial_seconds


def evaluate_command(command, table, target, task):
    """Return the test error and CPU seconds of `command` on `table`, overriding only the paths, `target` and `task`."""
    train_rows, test_rows = split_table(table, target, task)
    with tempfile.TemporaryDirectory() as directory:
        # The benchmark's test rows replace those that densesweep would hold out.
        train_rows.to_csv(f"{directory}/train.csv", index=False)
        test_rows.to_csv(f"{directory}/test.csv", index=False)
        overrides = [
            "data=table",
            f"data.path={directory}/train.csv",
            f"data.test_path={directory}/test.csv",
            f"data.target={target}",
            f"data.task={'regression' if task == 'regression' else 'classification'}",
        ]
        initial_seconds = measure_child_cpu_seconds()
        result = run_cli_subprocess(command, *overrides, "--json", store=f"{directory}/runs", timeout=None).json
        cpu_seconds = measure_child_cpu_seconds() - initial_seconds
        model = pipeline.load_model(result.get("best", result)["run_id"], f"store.dir={directory}/runs")
        prediction_frame = model.predict(test_rows)
    if task == "regression":
        predictions = prediction_frame["prediction"].to_numpy()
    else:
        probability_columns = [f"probability_{label}" for label in sorted(set(test_rows[target]))]
        predictions = prediction_frame[probability_columns].to_numpy(np.float64)
    return {"error": compute_error(task, test_rows[target], predictions), "processor_seconds": cpu_seconds}


def print_summary(results, table_names):
    """Print the errors and CPU times in `results` relative to LightGBM's. `table_names` is in the suite's order."""
    errors, cpu_seconds = (
        results.pivot(index="name", columns="contestant", values=column) for column in results.columns[2:]
    )
    print(errors.div(errors["lightgbm"], axis=0).round(3).to_string(), "\n")
    # Every third table was held out when the default hyperparameters were tuned.
    for subset, subset_names in {"all": table_names, "held out": table_names[2::3]}.items():
        for method in errors:
            paired_names = errors.reindex(subset_names)[[method, "lightgbm"]].dropna().index
            error_ratio, time_ratio = (
                np.exp(np.log(frame[method] / frame["lightgbm"])[paired_names].mean())
                for frame in (errors, cpu_seconds)
            )
            boosting_errors = errors.loc[paired_names].filter(BOOSTING_PEERS).min(axis=1)
            win_count = (errors.loc[paired_names, method] < boosting_errors).sum()
            print(
                f"{subset:<10}{method:<10}error {error_ratio:.3f} and time {time_ratio:.2f} of LightGBM's; "
                f"lower error than both boosting methods on {win_count} of {len(paired_names)}"
            )


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--contestants", default=",".join(COMMANDS + PEERS))
    parser.add_argument("--tables")
    args = parser.parse_args()
    suite = pd.read_csv(args.suite / "suite.csv").set_index("name")
    if not args.results.exists():
        args.results.write_text("name,contestant,error,processor_seconds\n")
    finished_cases = set(pd.read_csv(args.results).set_index(["name", "contestant"]).index)
    import_seconds = np.median([measure_import_seconds() for _ in range(3)]) if "train" in args.contestants else 0
    print(f"The times of train exclude {import_seconds:.1f} s of imports.")
    for table_name in args.tables.split(",") if args.tables else suite.index:
        table, metadata = pd.read_csv(args.suite / f"{table_name}.csv.gz"), suite.loc[table_name]
        for method in args.contestants.split(","):
            if (table_name, method) in finished_cases:
                continue
            if method in COMMANDS:
                result = evaluate_command(method, table, metadata["target"], metadata["task"])
                result["processor_seconds"] -= import_seconds if method == "train" else 0
            else:
                result = evaluate_peer(method, table, metadata["target"], metadata["task"], thread_count=1)
            with args.results.open("a") as file:
                print(table_name, method, *result.values(), sep=",", file=file)
            print(table_name, method, json.dumps(result), flush=True)
    if "lightgbm" in (results := pd.read_csv(args.results))["contestant"].to_numpy():
        print_summary(results, list(suite.index))


if __name__ == "__main__":
    main()
