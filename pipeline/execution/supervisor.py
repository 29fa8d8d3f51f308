"""The supervisor: a process that imports TensorFlow once, forks the workers, and restarts those that die.

It reads one JSON request per line from stdin, and replies to each with a line: an error message, or null. The request
null gets no reply: it ends the workers, and leaves the supervisor idle. The supervisor exits, with its workers, when it
has been idle for too long, its stdin closes or its parent dies.
"""

import gc
import json
import os
import signal
import sys
import time
from multiprocessing.connection import wait

from pipeline.config.custom_code import build_subprocess_environment
from pipeline.execution.job import Job
from pipeline.execution.worker_process import WorkerProcess
from pipeline.store.store import Store
from pipeline.system.imports import KERAS_OPTIONAL_MODULES, hide_modules
from pipeline.system.machine import set_parent_death_signal

_MAX_RESTARTS_PER_WORKER = 20  # after deaths that no run is to blame for
_CHECK_INTERVAL_SECONDS = 0.5
_IDLE_TIMEOUT_SECONDS = 600  # a notebook may stay open for days, and should get the memory back


def main(parent_pid: int) -> None:
    """Serve requests until stdin closes. `parent_pid` is the command whose death also ends this process."""
    set_parent_death_signal(parent_pid)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command decides what Ctrl-C means
    reply_file = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    _preload_modules()
    idle_workers: list[WorkerProcess] = []
    try:
        for line in sys.stdin:
            if (request := json.loads(line)) is None:
                while idle_workers:
                    idle_workers.pop().close()
                signal.alarm(_IDLE_TIMEOUT_SECONDS)
                continue
            signal.alarm(0)
            job, gpu_ids, code_directories = request
            os.environ.update(build_subprocess_environment(code_directories))
            print(json.dumps(_supervise_job(Job.model_validate(job), gpu_ids, idle_workers)), file=reply_file)
    finally:  # or multiprocessing would wait for them at exit
        for worker in idle_workers:
            worker.close()
    os._exit(0)


def _preload_modules() -> None:
    """Import all that workers need, so that they share it after the fork."""
    gc.disable()  # collecting among a million new objects that all survive takes a fifth of the time
    with hide_modules(*KERAS_OPTIONAL_MODULES):
        from pipeline.training.backend import load_backend

        load_backend()
    from pipeline.execution import worker  # noqa: F401
    from pipeline.stages import evaluate, plot, train  # noqa: F401

    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


def _supervise_job(job: Job, gpu_ids: list[str | None], idle_workers: list[WorkerProcess]) -> str | None:
    """Run `job` on one worker per entry of `gpu_ids` (None is the CPU). Return an error message, or None on success.

    CPU workers are taken from `idle_workers` and returned to it, since all jobs of one command have the same runtime.
    """
    busy_workers: dict[object, WorkerProcess] = {}  # by pipe
    restart_count = 0

    def start_worker(gpu_id: str | None) -> None:
        worker = idle_workers.pop() if idle_workers and gpu_id is None else WorkerProcess(job.runtime.threads, gpu_id)
        busy_workers[worker.pipe] = worker
        worker.send_job(job)

    try:
        for gpu_id in gpu_ids:
            start_worker(gpu_id)
        last_check_time = time.monotonic()
        while busy_workers:
            pipes = [worker.pipe for worker in busy_workers.values()]
            readable = wait([sys.stdin.fileno(), *pipes], _CHECK_INTERVAL_SECONDS)
            if sys.stdin.fileno() in readable:
                return "The command has ended."
            if (interval_seconds := time.monotonic() - last_check_time) >= _CHECK_INTERVAL_SECONDS:
                last_check_time = time.monotonic()
                for worker in busy_workers.values():  # a longer interval means that this process was suspended too
                    worker.kill_if_hung(job, min(interval_seconds, 2 * _CHECK_INTERVAL_SECONDS))
            if not readable:
                continue
            worker = busy_workers[readable[0]]
            try:
                if error_message := worker.pipe.recv():
                    return error_message
            except EOFError, ConnectionError:
                restart_count += not worker.log_crash(Store(job.store_directory))
                if restart_count > _MAX_RESTARTS_PER_WORKER * len(gpu_ids):
                    return f"Workers keep dying ({worker.describe_exit()})."
                busy_workers.pop(worker.pipe).close()
                start_worker(worker.gpu_id)
                continue
            del busy_workers[worker.pipe]
            if worker.gpu_id is None:
                idle_workers.append(worker)
            else:
                worker.close()  # the next job's placement depends on the GPU's free memory
    finally:
        for worker in busy_workers.values():
            worker.close()
    return None


if __name__ == "__main__":
    main(int(sys.argv[1]))
