"""Kill a sweep at random times, resume it after each kill, and check that no trial is lost or duplicated.

usage: python -m benchmarks.soak [KILL_COUNT] [SEED]
"""

import argparse
import os
import random
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.support import (
    assert_sweep_consistent,
    count_finished_trials,
    is_process_alive,
    list_child_pids,
    list_worker_pids,
    load_trial_records,
    run_cli,
    start_cli_process,
    wait_until,
)

ARGUMENTS = ("sweep", "--json", "data.folds=1", "launcher.workers=2", "store.checkpoint_seconds=0", "sweep.name=soak")


def run_soak_test(store, kill_count, seed):
    """Kill a worker, the command or its process group `kill_count` times, finish the sweep, and return its counts."""
    generator, finished_trials, process, worker_kill_count = random.Random(seed), {}, None, 0
    for _ in range(kill_count):
        initial_count = count_finished_trials(store)
        process = process or start_cli_process(*ARGUMENTS, "sweep.trials=100000", store=store)
        # Most kills land among the trials, and some while the store is being created or read.
        if generator.random() < 0.75:
            wait_until(lambda count=initial_count: count_finished_trials(store) > count)
            time.sleep(generator.uniform(0, 0.7))
        else:
            time.sleep(generator.uniform(0.2, 4))
        assert process.poll() is None, process.stderr.read()
        kill_target = generator.choice(["worker", "command", "process group"])
        descendant_pids = list_child_pids(process.pid) + list_worker_pids(process)
        if kill_target == "worker" and (worker_pids := list_worker_pids(process)):
            worker_kill_count += 1
            with suppress(ProcessLookupError):
                os.kill(generator.choice(worker_pids), signal.SIGKILL)
        else:
            (os.killpg if kill_target == "process group" else os.kill)(process.pid, signal.SIGKILL)
            process.communicate()
            process = None
            wait_until(lambda pids=descendant_pids: not any(map(is_process_alive, pids)))
        finished_trials = {
            trial.key: trial for trial in load_trial_records(store) if trial.is_finished
        } | finished_trials
    if process:
        process.terminate()
        process.communicate()
    trial_count = max(12 * kill_count, len(load_trial_records(store)) + 5)
    result = run_cli(*ARGUMENTS, f"sweep.trials={trial_count}", store=store).json
    assert_sweep_consistent(store, result, trial_count)
    assert {trial.key: trial for trial in load_trial_records(store)}.items() >= finished_trials.items()
    errors = [trial.error_summary for trial in load_trial_records(store) if trial.state == "failed"]
    assert len(errors) <= worker_kill_count // 2, errors
    assert all("killed its worker twice" in error for error in errors), errors
    return result["trials"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kill_count", type=int, nargs="?", default=50)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        state_counts = run_soak_test(Path(directory, "runs"), args.kill_count, args.seed)
    print(f"{args.kill_count} kills, and no trial lost or duplicated: {state_counts}")
