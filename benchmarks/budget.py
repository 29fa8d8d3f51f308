"""Measure how much the wall time of a whole command deviates from its time budget, `sweep.timeout`.

usage: python -m benchmarks.budget [SECONDS]
"""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.scale import write_table
from tests.support import run_cli_subprocess


def main():
    budget_seconds = float(sys.argv[1]) if sys.argv[1:] else 30
    with tempfile.TemporaryDirectory() as directory:
        overrides_by_case = {
            "many short trials": ["data.folds=1"],
            "trials exceed the budget": ["sweep=wide", "augment=digits"],
            "a table of 20,000 rows": write_table(Path(directory, "t.csv"), 20_000),
        }
        for case, overrides in overrides_by_case.items():
            arguments = ["sweep", f"sweep.timeout={budget_seconds}", *overrides, "--json"]
            start_time = time.perf_counter()
            result = run_cli_subprocess(*arguments, store=Path(directory, case), timeout=None).json
            seconds = time.perf_counter() - start_time
            trial_count = sum(result["trials"].values())
            print(f"{case:<24}{seconds:6.1f} s, {seconds / budget_seconds - 1:+4.0%}; {trial_count} trials", flush=True)


if __name__ == "__main__":
    main()
