"""Workers as a Slurm job array. Jobs are looked up by their name, so nothing about them needs to be stored."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import submitit

from pipeline.config.schema import LocalLauncherConfig, SlurmLauncherConfig
from pipeline.errors import DensesweepError, InputError, get_user_message, redact_credentials
from pipeline.execution.job import Job
from pipeline.execution.launchers.local import LocalLauncher
from pipeline.execution.launchers.protocol import CompletionCallback, LaunchContext, Launcher
from pipeline.store.record_types import RunKey
from pipeline.store.store import Store
from pipeline.system.escaping import format_command
from pipeline.system.files import hash_json, remove_path
from pipeline.system.locks import require_cross_host_locks

_POLL_INTERVAL_SECONDS, _CANCEL_POLL_INTERVAL_SECONDS = 2, 0.3
_TERMINAL_JOB_STATES = (
    "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "BOOT_FAIL", "DEADLINE",
)  # fmt: skip
_ALLOCATION_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "CUDA_VISIBLE_DEVICES")
_CONNECTION_PREFIXES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")  # variables that locate the cluster
_SUCCESS_LINE = "densesweep: this job found no more work"
_UNREACHABLE_MESSAGE = "Slurm's controller does not respond"


@dataclass
class SlurmTask(submitit.helpers.Checkpointable):
    """One job of the array, which runs local workers on its node. Checkpointable means requeued at the time limit."""

    job: Job
    code_directories: list[Path]
    gpu_count: int
    cpu_count: int
    on_complete: CompletionCallback | None

    def __call__(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it, and would hold a cancelled job's node
        local_config = LocalLauncherConfig(name="local", workers="auto", gpus=self.gpu_count)
        context = LaunchContext(self.job.runtime, self.code_directories)
        try:
            require_cross_host_locks(self.job.store_directory)
            with closing(LocalLauncher(local_config, context, self.cpu_count)) as launcher:
                launcher.run_job(self.job, lambda: False)
            if self.on_complete:
                self.on_complete(self.job, self.code_directories)
        except DensesweepError as error:
            raise SystemExit(get_user_message(error)) from None
        print(_SUCCESS_LINE, flush=True)


class SlurmLauncher(Launcher):
    """Submits a job array, or attaches to the one that an earlier command submitted for the same sweep or run."""

    is_remote = True

    def __init__(self, launcher_config: SlurmLauncherConfig, context: LaunchContext) -> None:
        self._config, self._context = launcher_config, context

    @staticmethod
    def list_jobs(store: Store, parent_id: str) -> list[str]:
        was_submitted_here = store.paths.get_log_directory(parent_id).exists() and shutil.which("squeue")
        if not was_submitted_here:
            return []
        if (states := _query_job_states(get_job_name(store, parent_id))) is None:
            raise DensesweepError(f"{_UNREACHABLE_MESSAGE}. Try again.")
        return _filter_active_jobs(states)

    @staticmethod
    def cancel_jobs(store: Store, parent_id: str) -> int:
        job_ids = SlurmLauncher.list_jobs(store, parent_id)
        if job_ids and _run_slurm_command("scancel", *job_ids).returncode:
            raise DensesweepError(f"{_UNREACHABLE_MESSAGE}. Try again.")
        return len(job_ids)

    def count_workers(self, job: Job) -> int:
        workers_per_job = max(1, self._config.gpus, self._config.cpus // job.runtime.threads)
        return min(job.max_worker_count, self._config.workers * workers_per_job)

    def run_job(self, job: Job, is_finished: Callable[[], bool]) -> None:
        store, log_message = Store(job.store_directory), self._context.log_message
        require_cross_host_locks(store.root)
        job_name, log_directory = get_job_name(store, job.parent_id), store.paths.get_log_directory(job.parent_id)
        if (states := _query_job_states(job_name)) is None:
            raise DensesweepError(f"{_UNREACHABLE_MESSAGE}, so nothing was submitted.")
        attached_ids = _filter_active_jobs(states)
        job_ids = attached_ids or self._submit_array(job, job_name, log_directory)
        log_message(
            f"{'Attached to' if attached_ids else 'Submitted'} {len(job_ids)} Slurm job(s) of array "
            f"{job_ids[0].partition('_')[0]}, which outlive this command. Logs: {log_directory}"
        )
        log_message(f"To cancel them: {format_command('cancel', RunKey(job.parent_id), f'store.dir={store.root}')}")
        while True:
            time.sleep(_POLL_INTERVAL_SECONDS)
            states = _query_job_states(job_name)
            if is_finished():
                if active_ids := _filter_active_jobs(states or {}):  # still queued, or about to find no work
                    _run_slurm_command("scancel", *active_ids)
                    while _filter_active_jobs(_query_job_states(job_name) or {}):
                        time.sleep(_CANCEL_POLL_INTERVAL_SECONDS)
                return
            if states is not None and not _filter_active_jobs(states):
                break
        for job_id in job_ids:
            if _SUCCESS_LINE not in _read_log(submitit.Job(log_directory, job_id).paths.stdout):
                raise DensesweepError(_describe_job_failure(job_id, states.get(job_id, "gone"), log_directory))

    def _submit_array(self, job: Job, job_name: str, log_directory: Path) -> list[str]:
        """Submit up to `launcher.workers` Slurm jobs named `job_name` for `job`, and return their ids."""
        config = self._config
        if job.runtime.device == "gpu" and not config.gpus:
            raise InputError("runtime.device=gpu needs launcher.gpus=1 or more.")
        log_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        executor = submitit.SlurmExecutor(log_directory, max_num_timeout=10_000)
        optional_parameters = {"partition": config.partition, "account": config.account, "mem": config.memory}
        executor.update_parameters(
            job_name=job_name,
            time=config.time,
            cpus_per_task=config.cpus,
            srun_args=[f"--cpus-per-task={config.cpus}"],  # some versions of srun do not inherit it
            array_parallelism=config.workers,
            signal_delay_s=min(30, config.time * 20),
            setup=["set -e", *config.setup, _build_interpreter_check()],
            additional_parameters={
                "requeue": True,
                **({"gres": f"gpu:{config.gpus}"} if config.gpus else {}),
                **config.options,
            },
            **{name: value for name, value in optional_parameters.items() if value},
        )
        task = SlurmTask(job, self._context.code_directories, config.gpus, config.cpus, self._context.on_complete)
        try:
            with _hide_allocation_variables(), executor.batch():
                submissions = [executor.submit(task) for _ in range(min(config.workers, job.max_worker_count))]
        except submitit.core.utils.FailedJobError as error:
            raise DensesweepError(redact_credentials(f"Slurm rejected the submission: {str(error).strip()}")) from None
        finally:  # `launcher.setup` may hold secrets, and Slurm has its own copy of the script
            for script_path in log_directory.glob("*.sh"):
                remove_path(script_path)
        return [submission.job_id for submission in submissions]


def get_job_name(store: Store, parent_id: str) -> str:
    """Return the Slurm job name of all jobs that work on `parent_id` in `store`."""
    return f"densesweep-{hash_json([str(store.root), parent_id])[:12]}"


def _run_slurm_command(*argv: str) -> subprocess.CompletedProcess[str]:
    if not shutil.which(argv[0]):
        raise InputError(
            f"There is no {argv[0]} here. Run this on a Slurm cluster's login node, or use launcher=local."
        )
    # A user's defaults, such as SQUEUE_PARTITION, would hide some of the jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    return subprocess.run(argv, env=environment, capture_output=True, text=True, check=False)


def _query_job_states(job_name: str) -> dict[str, str] | None:
    """Return the state of each job named `job_name` by its id, or None if the controller does not respond."""
    # Unlike sacct, squeue works on every cluster.
    options = ("--me", "--all", "--noheader", "--array", "--states=all", f"--name={job_name}", "--format=%i %T")
    process = _run_slurm_command("squeue", *options)
    return None if process.returncode else dict(line.split() for line in process.stdout.splitlines())


def _filter_active_jobs(states: dict[str, str]) -> list[str]:
    return [job_id for job_id, state in states.items() if state not in _TERMINAL_JOB_STATES]


@contextmanager
def _hide_allocation_variables() -> Iterator[None]:
    """Unset an enclosing allocation's variables, which the submitted jobs would inherit and srun take as their own."""
    prefixes = _ALLOCATION_PREFIXES if "SLURM_JOB_ID" in os.environ else ()
    names = [name for name in os.environ if name.startswith(prefixes) and not name.startswith(_CONNECTION_PREFIXES)]
    hidden_variables = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden_variables)


def _build_interpreter_check() -> str:
    """Return a shell line that fails clearly on a node that lacks the interpreter which this environment links to."""
    message = (
        f"This node cannot run {sys.executable}, whose interpreter is {Path(sys.executable).resolve()}. "
        "Both must be where the nodes see them: make install PYTHON=PATH VENV=PATH"
    )
    return f"test -x {shlex.quote(sys.executable)} || {{ echo {shlex.quote(message)} >&2; exit 1; }}"


def _read_log(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.exists() else ""


def _describe_job_failure(job_id: str, state: str, log_directory: Path) -> str:
    """Return the error message for the job `job_id`, which ended in the Slurm `state` before its work was done."""
    stderr_path = submitit.Job(log_directory, job_id).paths.stderr
    if state == "CANCELLED":
        return "The Slurm jobs were cancelled. Finished trials are saved, and the same command resumes."
    if not stderr_path.exists():
        return (
            f"Slurm job {job_id} ended ({state}) without writing its log in {log_directory}, so the compute nodes "
            "probably cannot see the store. Put store.dir on a file system that they share."
        )
    log_tail = "\n".join(_read_log(stderr_path).splitlines()[-8:])
    return redact_credentials(
        f"Slurm job {job_id} ended ({state}) before the work was done. From {stderr_path}:\n{log_tail}"
    )
