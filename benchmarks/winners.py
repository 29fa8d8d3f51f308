"""Measure the test accuracy of a sweep's winner, or of a single run, over several seeds.

usage: python benchmarks/winners.py sweep|train SEEDS [key=value ...]
"""

import sys
import tempfile
import time

import numpy as np

import pipeline
from pipeline.evaluation.metric_keys import FINAL_PREFIX, format_score_key


def main():
    command, seed_count, *overrides = sys.argv[1:]
    accuracies = []
    for seed in range(int(seed_count)):
        with tempfile.TemporaryDirectory() as store_directory:
            start_time = time.perf_counter()
            result = getattr(pipeline, command)(*overrides, f"seed={seed}", f"store.dir={store_directory}", quiet=True)
        run = getattr(result, "best", result)
        accuracies.append(run.metrics[format_score_key("test", "accuracy")])
        metrics = {key.removeprefix(FINAL_PREFIX): round(value, 4) for key, value in run.metrics.items()}
        seconds = time.perf_counter() - start_time
        print(f"seed {seed}, {seconds:.0f} s:", metrics, getattr(run, "params", ""), flush=True)
    mean, median = np.mean(accuracies), np.median(accuracies)
    print(f"test accuracy: mean {mean:.2%}, median {median:.2%}, minimum {min(accuracies):.2%}")


if __name__ == "__main__":
    main()
