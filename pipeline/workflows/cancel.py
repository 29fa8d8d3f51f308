"""The `cancel` command: stopping a running sweep or run, which can be resumed later."""

import time

from pipeline.errors import DensesweepError
from pipeline.execution.launchers.registry import cancel_remote_jobs
from pipeline.store.store import Store

_EXIT_TIMEOUT_SECONDS = 60


def cancel_run(store: Store, parent_id: str) -> tuple[bool, int]:
    """Stop the command, the workers and the remote jobs of the sweep or run `parent_id`, and wait for them to exit.

    Return whether a command or a worker was running, and the number of remote jobs cancelled.
    Raises DensesweepError if one is still running after a minute.
    """
    was_running, deadline = store.locks.is_in_use(parent_id), time.monotonic() + _EXIT_TIMEOUT_SECONDS
    with store.locks.hold_cancel_lock(parent_id):
        job_count = cancel_remote_jobs(store, parent_id)
        while store.locks.is_in_use(parent_id):
            if time.monotonic() > deadline:
                raise DensesweepError(
                    f"Its command did not exit within {_EXIT_TIMEOUT_SECONDS} s. "
                    "Kill that process yourself: finished work is kept."
                )
            time.sleep(0.1)
    return was_running, job_count
