"""Running the product as a user does, and reading the stores that it writes."""

import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend

from pipeline.cli import execute_command, parse_arguments
from pipeline.config.compose import ConfigRequest
from pipeline.orchestration.in_memory_inputs import open_request
from pipeline.run import load_data
from pipeline.store.store import Store
from pipeline.training import auto_config
from pipeline.training.backend import BACKEND_VARIABLE

REPOSITORY_ROOT = Path(__file__).parents[1]
USER_CONF_DIRECTORY = REPOSITORY_ROOT / "tests" / "user_conf"
SWEEP_ARGUMENTS = ("sweep", "sweep.trials=12", "launcher.workers=1", "data.folds=1")
_TIMEOUT_SECONDS = 400  # only ends a hang: no test may depend on how fast the machine is
_started_processes = []


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    def require_exit_code(self, expected_exit_code):
        assert self.exit_code == expected_exit_code, self.stdout + self.stderr
        return self


class CompletedSweep(NamedTuple):
    store: Path
    result: CommandResult  # of `sweep --json`


def require_shared_file(name):
    """Return the path of the public file `name` in ../shared/data, or skip the test if it is missing."""
    path = REPOSITORY_ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public file shared/data/{name} is not beside this checkout")
    return path


@contextmanager
def use_stub_trainer(is_enabled=True):
    """Train with tests/stub_backend.py within the block, or with TensorFlow if not `is_enabled`."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv(BACKEND_VARIABLE, "tests.stub_backend")
        if not is_enabled:
            monkeypatch.delenv(BACKEND_VARIABLE)
        yield


def build_argv(*arguments, store=None):
    return [sys.executable, "-m", "pipeline", *map(str, arguments), *([f"store.dir={store}"] if store else [])]


def run_cli(*arguments, store=None, expected_exit_code=0, cwd="."):
    """Run the command line in this process, which saves seconds of imports, and return its `CommandResult`."""
    if arguments[0] == "predict":  # it redirects the process's own stderr
        return run_cli_subprocess(*arguments, store=store, expected_exit_code=expected_exit_code, cwd=cwd)
    # Importing submitit closes all log handlers, and absl's would close pytest's stderr if that were redirected.
    import submitit  # noqa: F401

    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with chdir(cwd), redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            exit_code = execute_command(parse_arguments(build_argv(*arguments, store=store)[3:]))
        except SystemExit as system_exit:
            exit_code = system_exit.code
    outputs = (stream.buffer.getvalue().decode() for stream in (stdout, stderr))
    return CommandResult(exit_code, *outputs).require_exit_code(expected_exit_code)


def run_cli_subprocess(*arguments, store=None, expected_exit_code=0, env=None, cwd=None, timeout=_TIMEOUT_SECONDS):
    """Run the command line in a new process, with `env` added to the environment, and return its `CommandResult`."""
    argv, environment = build_argv(*arguments, store=store), os.environ | (env or {})
    process = subprocess.run(argv, capture_output=True, text=True, env=environment, cwd=cwd, timeout=timeout)
    return CommandResult(process.returncode, process.stdout, process.stderr).require_exit_code(expected_exit_code)


def start_cli_process(*arguments, store=None, **popen_options):
    """Start the command line in a process group of its own, and return its `Popen`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(build_argv(*arguments, store=store), start_new_session=True, **pipes | popen_options)
    _started_processes.append(process)
    return process


@contextmanager
def kill_commands_on_exit():
    """Kill each process group that `start_cli_process` starts within the block, if it is still running afterwards."""
    initial_count = len(_started_processes)
    yield
    while len(_started_processes) > initial_count:
        if (process := _started_processes.pop()).poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def wait_for_exit(process, expected_exit_code=0):
    stdout, stderr = process.communicate(timeout=_TIMEOUT_SECONDS)
    return CommandResult(process.returncode, stdout, stderr).require_exit_code(expected_exit_code)


def wait_until(condition, timeout_seconds=_TIMEOUT_SECONDS):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} s"
        time.sleep(0.05)
    return value


def list_child_pids(pid):
    return [int(child) for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()]


def list_worker_pids(process):
    return [worker for supervisor in list_child_pids(process.pid) for worker in list_child_pids(supervisor)]


def is_process_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def prepare_config_and_dataset(store_directory, *overrides):
    """Return a resolved config and its data set: one split and `model=dense`, unless `overrides` say otherwise."""
    request = ConfigRequest.from_overrides(["data.folds=1", "model=dense", *map(str, overrides)])
    config = request.compose_config().to_run_config()
    prepared = load_data(config.data, Store.open(store_directory, create_missing=True))
    config = config.model_copy(update={"data": prepared.data_config})
    return auto_config.resolve_for_device(config, prepared.dataset.info, "cpu"), prepared.dataset


def build_data_request(overrides, data, target):
    """Return the request of a Python call with `data` and `target`, which are copied into the store."""
    with open_request(overrides, data, target) as request:
        return request


def load_trial_records(store_directory):
    records = Store(store_directory).records
    return [trial for parent_id in records.list_parent_ids() for trial in records.load_trials(parent_id)]


def count_finished_trials(store_directory):
    return sum(trial.is_finished for trial in load_trial_records(store_directory))


def create_mlflow_client(store_directory):
    from mlflow import MlflowClient

    uri = f"sqlite:///{quote(str(store_directory / 'mlflow.db'))}"
    return MlflowClient(uri, uri)


def list_child_runs(client, parent_run_id):
    """Return the MLflow runs of a sweep's trials, sorted by trial number."""
    experiment_id = client.get_run(parent_run_id).info.experiment_id
    runs = client.search_runs([experiment_id], f"tags.`mlflow.parentRunId` = '{parent_run_id}'", max_results=5000)
    return sorted(runs, key=lambda run: int(run.data.tags["trial.number"]))


def load_optuna_study(store_directory):
    """Return the store's only study, read by Optuna's own journal backend and not by ours."""
    (journal_path,) = store_directory.glob("work/*/journal.log")
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(journal_path)))
    return optuna.load_study(study_name=None, storage=storage)


def assert_sweep_consistent(store_directory, result, trial_count, client=None):
    """Assert that the JSON `result`, Optuna, the records and MLflow all have the same `trial_count` finished trials."""
    client, optuna_trials = client or create_mlflow_client(store_directory), load_optuna_study(store_directory).trials
    assert sum(result["trials"].values()) == len(optuna_trials) == trial_count
    assert all(trial.state.is_finished() for trial in optuna_trials)
    assert len({json.dumps(trial.params, sort_keys=True) for trial in optuna_trials}) == trial_count
    runs = list_child_runs(client, result["run_id"])
    assert [int(run.data.tags["trial.number"]) for run in runs] == list(range(trial_count))
    assert client.get_run(result["run_id"]).info.status == "FINISHED"
    for run, record, trial in zip(runs, load_trial_records(store_directory), optuna_trials, strict=True):
        assert run.info.status in ("FINISHED", "FAILED")
        assert record.params == trial.params
        if record.state in ("complete", "pruned"):
            history = client.get_metric_history(run.info.run_id, "val/loss")
            assert sorted((point.step, point.value) for point in history) == list(enumerate(record.curves["val/loss"]))
            assert len(client.get_metric_history(run.info.run_id, "final/epoch")) == 1


def load_split_array(dataset, name, split):
    """Return the encoded inputs (`name` is x) or targets (y) of `split`."""
    row_indices = dataset.splits[split]
    return dataset.load_targets(row_indices) if name == "y" else dataset.load_array(name)[row_indices]
