"""The Slurm launcher, on a real one-node cluster whose two GPUs are stubs."""

import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.stub_backend import EPOCH_SECONDS_VARIABLE
from tests.support import (
    REPOSITORY_ROOT,
    assert_sweep_consistent,
    build_argv,
    count_finished_trials,
    find_free_port,
    load_trial_records,
    run_cli,
    run_cli_subprocess,
    start_cli_process,
    wait_for_exit,
    wait_until,
)

pytestmark = pytest.mark.slow
SLURM_ARGUMENTS = ("sweep", "data.folds=1", "launcher=slurm", "launcher.workers=2", "--json")


@pytest.fixture(scope="module", autouse=True)
def slurm_cluster():
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))):
        pytest.skip("a local Slurm needs root, slurmctld, slurmd and munge")
    script_path, ports = Path(__file__).with_name("slurm-local.sh"), set()
    while len(ports) < 2:
        ports.add(find_free_port())
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as monkeypatch:
        Path(directory).chmod(0o755)
        monkeypatch.setenv("SLURM_CONF", f"{directory}/slurm.conf")
        monkeypatch.setenv("SLURM_LOCAL_PORT", str(ports.pop()))
        monkeypatch.setenv("SLURMD_LOCAL_PORT", str(ports.pop()))
        try:
            subprocess.run([script_path, "start", directory], check=True)
            yield
        finally:
            subprocess.run([script_path, "stop", directory], check=True)


@pytest.fixture(autouse=True)
def cancel_leftover_jobs():
    yield
    if job_ids := list_job_ids("running,pending"):
        run_slurm_command("scancel", *job_ids)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "my runs"


def run_slurm_command(*argv):
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout


def list_job_ids(states="all"):
    return run_slurm_command("squeue", "--noheader", "--array", f"--states={states}", "--format=%i").split()


def test_sweep_outlives_its_command_reattaches_and_survives_preemption_and_time_limits(stub_trainer, store, tmp_path):
    # The jobs' epochs are slow until they are requeued, so that the sweep cannot end before it is interrupted.
    (delay_path := tmp_path / "delay").write_text("0.2")
    setup = f"launcher.setup=export TOKEN=hunter2 {EPOCH_SECONDS_VARIABLE}=$(cat {delay_path})"
    arguments = [*SLURM_ARGUMENTS, "sweep.trials=40", setup, "launcher.memory=2G", "launcher.partition=local"]
    process = start_cli_process(*arguments, "launcher.options.comment=a b", store=store)
    wait_until(lambda: count_finished_trials(store))
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    preempted_id, timed_out_id = job_ids = list_job_ids("running")
    job_description = run_slurm_command("scontrol", "show", "job", preempted_id)
    assert all(field in job_description for field in ("Comment=a b", "MinMemoryNode=2G", "TimeLimit=04:00:00"))

    initial_count = count_finished_trials(store)
    wait_until(lambda: count_finished_trials(store) > initial_count)
    run_slurm_command("scancel", "--signal=USR2", timed_out_id)  # what Slurm sends before the time limit
    run_slurm_command("scontrol", "requeue", preempted_id)
    wait_until(lambda: sorted(list_job_ids("pending")) == sorted(job_ids))
    assert count_finished_trials(store) < 40
    delay_path.write_text("0")

    process = start_cli_process(*arguments, store=store)
    wait_until(lambda: "Attached to 2" in process.stderr.readline())
    # Slurm would delay a requeued job. Its old credential was revoked just now, so leave a gap.
    for job_id in job_ids:
        run_slurm_command("scontrol", "update", f"JobId={job_id}", "StartTime=now+2")
    result = wait_for_exit(process).json
    assert sorted(list_job_ids()) == sorted(job_ids)
    assert result["trials"]["failed"] == 0
    assert_sweep_consistent(store, result, 40)
    assert not any(b"hunter2" in path.read_bytes() for path in store.rglob("*") if path.is_file())


def test_running_sweep_has_a_report_and_cancel_ends_its_jobs(stub_trainer, store, monkeypatch):
    monkeypatch.setenv(EPOCH_SECONDS_VARIABLE, "0.05")
    process = start_cli_process(*SLURM_ARGUMENTS, "sweep.trials=5000", store=store)
    wait_until(lambda: any(trial.state == "complete" for trial in load_trial_records(store)))
    assert "has not finished" in Path(run_cli("report", "best", store=store).stdout.strip()).read_text()
    assert "Cancelled 2" in run_cli("cancel", "best", store=store).stdout
    assert "cancelled" in wait_for_exit(process, 1).stderr
    assert not list_job_ids("running,pending")


@pytest.mark.parametrize(
    ("override", "expected_phrases"),
    [
        ("launcher.partition=nowhere", ["rejected", "nvalid partition"]),
        ("launcher.setup=no_such_command", ["FAILED", "no_such_command: command not found"]),
        ("launcher.gpus=1", ["1 GPU(s) were requested, and 0 are visible"]),
    ],
)
def test_failed_submission_names_the_cause(stub_trainer, store, override, expected_phrases):
    stderr = run_cli(*SLURM_ARGUMENTS, override, store=store, expected_exit_code=1).stderr
    assert all(phrase in stderr for phrase in expected_phrases), stderr
    assert not load_trial_records(store)


def test_store_that_the_nodes_cannot_see_is_named(tmp_path):
    """Only the command, in a mount namespace of its own, sees the store's file system."""
    script = 'mount -t tmpfs none "$0" && exec "$@"'
    argv = ["unshare", "--mount", "sh", "-c", script, tmp_path, *build_argv(*SLURM_ARGUMENTS, store=tmp_path / "runs")]
    process = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert (process.returncode, "cannot see the store" in process.stderr) == (1, True), process.stderr


def test_each_job_uses_the_gpu_that_slurm_allocated(store, nvml_environment):
    """The NVML stub lists two GPUs. TensorFlow finds no device behind them, and must not fall back to the CPU."""
    environment = nvml_environment | {"STUB_GPUS": "pp"}
    result = run_cli_subprocess(*SLURM_ARGUMENTS, "launcher.gpus=1", store=store, expected_exit_code=1, env=environment)
    assert "TensorFlow cannot use GPU" in result.stderr
    logs = [path.read_text() for path in store.glob("work/*/logs/*_0_log.err")]
    assert sorted(log.partition("cannot use GPU ")[2][0] for log in logs) == ["0", "1"]
    assert not load_trial_records(store)


def test_interpreter_that_the_nodes_cannot_see_is_named(store, tmp_path):
    """The environment links to its interpreter through a directory that only the command's mount namespace fills."""
    venv_directory, private_directory = tmp_path / "env", tmp_path / "login node only"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv_directory], check=True)
    site_directory, python_path = next(venv_directory.glob("lib/*/site-packages")), venv_directory / "bin/python"
    (site_directory / "libraries.pth").write_text(f"{site.getsitepackages()[0]}\n{REPOSITORY_ROOT}")
    python_path.unlink()
    python_path.symlink_to(private_directory / "python")
    private_directory.mkdir()
    script = f'mount -t tmpfs none "$0" && ln -s "{sys.executable}" "$0/python" && exec "$@"'
    sweep_argv = [python_path, *build_argv(*SLURM_ARGUMENTS, store=store)[1:]]
    argv = ["unshare", "--mount", "sh", "-c", script, private_directory, *sweep_argv]
    process = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert (process.returncode, f"This node cannot run {python_path}" in process.stderr) == (1, True), process.stderr


def test_sweep_submitted_within_an_allocation_trains_and_finalizes_without_its_command(store):
    """This one trains with TensorFlow."""
    allocation = {
        "SLURM_JOB_ID": "999",
        "SLURM_NTASKS": "3",
        "SLURM_MEM_PER_CPU": "999999",
        "SLURM_CPUS_PER_TASK": "64",
    }
    process = start_cli_process(*SLURM_ARGUMENTS, "sweep.trials=4", store=store, env=os.environ | allocation)
    wait_until(lambda: "Submitted" in process.stderr.readline())
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    wait_until(lambda: not list_job_ids("running,pending,completing"))
    assert "has not finished" not in next(store.glob("records/*/main/report.html")).read_text()
    assert list(store.glob("records/*/trial-*/model/MLmodel"))
    (sweep,) = run_cli("list", "--json", store=store).json["sweeps"]
    assert sweep["state"] == "complete"
    assert_sweep_consistent(store, sweep, 4)


def test_pending_jobs_are_found_in_a_hidden_partition_despite_squeue_defaults():
    """Root sees every partition, so squeue runs as the jobs' unprivileged owner."""
    run_slurm_command("scontrol", "create", "PartitionName=secret", "Nodes=ALL", "Hidden=YES")
    sbatch_argv = ["sbatch", "-p", "secret", "--hold", "--array=0-2%1", "-J", "held", "-D", "/", "--wrap", "true"]
    subprocess.run(sbatch_argv, user="nobody", cwd="/", check=True)
    script = (
        "from pipeline.execution.launchers.slurm import os, _query_job_states; "
        "os.setuid(65534); print(*_query_job_states('held'))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"SQUEUE_PARTITION": "local"})
    run_slurm_command("scancel", "--name=held")
    assert output.count(b"_") == 3


def test_time_budget_truncates_trials_in_jobs(stub_trainer, store, monkeypatch):
    monkeypatch.setenv(EPOCH_SECONDS_VARIABLE, "0.02")
    overrides = ("train.stop_epoch=1000000", "sweep.timeout=4", "sweep.trials=2")
    result = run_cli(*SLURM_ARGUMENTS, *overrides, store=store).json
    assert result["trials"]["complete"] == len(load_trial_records(store))
    assert all(trial.is_shortened for trial in load_trial_records(store))
