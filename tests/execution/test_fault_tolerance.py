"""Signals, crashes, torn files and full disks, each really caused."""

import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing

import psutil
import pytest

import pipeline
from benchmarks.soak import run_soak_test
from pipeline.config.compose import ConfigRequest
from pipeline.errors import DensesweepError
from pipeline.orchestration.job_scheduler import open_scheduler
from pipeline.orchestration.session import open_session
from pipeline.store.record_types import RunKey, SingleRunRecord
from pipeline.store.store import Store
from pipeline.system.locks import hold_lock
from tests.stub_backend import EPOCH_SECONDS_VARIABLE
from tests.support import (
    SWEEP_ARGUMENTS,
    assert_sweep_consistent,
    count_finished_trials,
    create_mlflow_client,
    is_process_alive,
    list_child_pids,
    list_child_runs,
    list_worker_pids,
    load_trial_records,
    run_cli,
    start_cli_process,
    wait_for_exit,
    wait_until,
)

INLINE_SWEEP_ARGUMENTS = (*SWEEP_ARGUMENTS, "launcher=inline")


def load_trial_outcomes(store):
    return [(trial.params, trial.state, trial.weights_sha256) for trial in load_trial_records(store)]


def build_slow_environment(epoch_seconds):
    """Return an environment in which the stub trainer sleeps for `epoch_seconds` in each epoch."""
    return os.environ | {EPOCH_SECONDS_VARIABLE: str(epoch_seconds)}


def suspend_process(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


@pytest.mark.slow
def test_sweep_resumes_to_the_same_result_after_sigint_and_sigterm(stub_sweep, stub_trainer, store):
    for signal_number, send_signal in ((signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)):
        initial_count = count_finished_trials(store)
        process = start_cli_process(*SWEEP_ARGUMENTS, store=store, env=build_slow_environment(0.15))
        wait_until(lambda count=initial_count: count_finished_trials(store) > count)
        descendant_pids = list_child_pids(process.pid) + list_worker_pids(process)
        send_signal(process.pid, signal_number)
        stderr = wait_for_exit(process, 130).stderr
        assert "same command again" in stderr
        assert "Traceback" not in stderr
        wait_until(lambda pids=descendant_pids: not any(map(is_process_alive, pids)))
    (sweep,) = run_cli("list", "--json", store=store).json["sweeps"]
    sweep_run = create_mlflow_client(store).get_run(sweep["run_id"])
    assert (sweep_run.info.status, "sweep.winner" in sweep_run.data.tags) == ("KILLED", False)
    assert f":** {count_finished_trials(store)} of 12" in sweep_run.data.tags["mlflow.note.content"]
    assert_sweep_consistent(store, run_cli(*INLINE_SWEEP_ARGUMENTS, "--json", store=store).json, 12)
    assert load_trial_outcomes(store) == load_trial_outcomes(stub_sweep.store)


@pytest.mark.slow
def test_killed_train_has_live_curves_and_resumes_from_its_checkpoint_to_the_same_weights(store):
    arguments = ("train", "data.folds=1", "train.stop_epoch=200", "model.dropout=0.1", "store.checkpoint_seconds=0")
    process = start_cli_process(*arguments, store=store)

    def find_checkpointed_record():
        records = Store(store).records.load_top_level()
        return next((record for record in records if record.epochs >= 3 and any(store.glob("work/*/main.npz"))), None)

    key = wait_until(find_checkpointed_record).key
    suspend_process(*list_worker_pids(process))  # so that the run cannot end before MLflow shows it
    wait_until(lambda: any(store.glob("published/local/run-*/main.json")))
    client = create_mlflow_client(store)
    (run,) = wait_until(lambda: client.search_runs(["1"], "metrics.`val/loss` < 1"))
    assert run.info.status == "RUNNING"
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    first_end_times = Store(store).records.load(key).epoch_end_times[:3]
    run_cli("list", store=store)
    assert client.get_run(run.info.run_id).info.status == "KILLED"

    assert run_cli(*arguments, "--json", store=store).json["run_id"] == run.info.run_id
    assert Store(store).records.load(key).epoch_end_times[:3] == first_end_times
    assert [point.step for point in client.get_metric_history(run.info.run_id, "val/loss")] == list(range(201))
    assert pipeline.rerun(run.info.run_id, f"store.dir={store}", quiet=True).identical


@pytest.mark.slow
def test_random_kills_neither_lose_nor_duplicate_trials(stub_trainer, store):
    assert sum(run_soak_test(store, kill_count=6, seed=1).values()) >= 72


def test_worker_is_reused_for_the_next_job_and_restarted_if_killed_between_jobs(stub_trainer, store):
    request = ConfigRequest.from_overrides([f"store.dir={store}", "train.stop_epoch=1"])
    config, worker_pids = request.compose_config(), []
    with (
        open_session(config.store, create_missing=True) as session,
        open_scheduler(session, config, request) as scheduler,
    ):
        prepared = scheduler.load_data(config.data)
        run_config = config.to_run_config().model_copy(update={"data": prepared.data_config})
        for index in range(3):
            if index == 2:
                os.kill(worker_pids[-1], signal.SIGKILL)
                wait_until(lambda: not is_process_alive(worker_pids[-1]))
            record = SingleRunRecord(key=RunKey(f"run-{index}"), name="", experiment="", config=run_config)
            scheduler.train_runs([record], prepared, "accuracy", "run")
            worker_pids.extend(list_child_pids(scheduler.launcher.supervisor.process.pid))
    assert len(worker_pids) == 3
    assert worker_pids[0] == worker_pids[1] != worker_pids[2]
    runs = Store(store).records.load_top_level()
    assert [(run.state, run.weights_sha256) for run in runs] == [("complete", runs[0].weights_sha256)] * 3
    assert not list(store.glob("work/*/*.crashes"))


@pytest.mark.slow
def test_lease_of_a_dead_worker_stays_held_until_its_crash_is_logged(stub_trainer, store):
    process = start_cli_process("train", "data.folds=1", store=store, env=build_slow_environment(3600))
    paths, records, locks = Store(store).paths, Store(store).records, Store(store).locks
    try:
        (record,) = wait_until(lambda: [record for record in records.load_top_level() if record.state == "running"])
        (supervisor_pid,), (worker_pid,) = list_child_pids(process.pid), list_worker_pids(process)
        suspend_process(supervisor_pid)
        os.kill(worker_pid, signal.SIGKILL)
        wait_until(lambda: not is_process_alive(worker_pid) and psutil.Process(worker_pid).num_threads() == 1)
        assert not paths.get_crash_log_path(record.key).exists()
        assert not locks.is_lease_free(record.key)

        os.kill(supervisor_pid, signal.SIGCONT)
        wait_until(lambda: set(list_worker_pids(process)) - {worker_pid})
        assert records.read_crash_log(record.key) == ["SIGKILL"]
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
    wait_until(lambda: locks.is_lease_free(record.key))


def test_supervisor_that_is_always_killed_raises_an_error(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(DensesweepError, match="ended with status -9"):
        pipeline.train(f"store.dir={tmp_path / 'runs'}", quiet=True)


def test_truncated_journal_records_and_sync_states_are_recovered(stub_sweep, copied_stub_store):
    journal_path = next(copied_stub_store.glob("work/*/journal.log"))
    journal_path.write_bytes(journal_path.read_bytes() + b'{"op_code":4,"worker_')
    patterns = ("records/*/trial-00003/record.json", "records/*/main/record.json", "published/local/*/trial-00005.json")
    for pattern in patterns:
        path = next(copied_stub_store.glob(pattern))
        path.write_bytes(path.read_bytes()[:40])
    result = run_cli(*INLINE_SWEEP_ARGUMENTS, "sweep.trials=14", "--json", store=copied_stub_store).json
    assert_sweep_consistent(copied_stub_store, result, 14)
    assert load_trial_outcomes(copied_stub_store)[:12] == load_trial_outcomes(stub_sweep.store)


@pytest.mark.slow
def test_full_disk_is_a_clear_error_and_the_sweep_resumes(stub_trainer, tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2500k", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        stderr = run_cli(*SWEEP_ARGUMENTS, store=tmp_path / "runs", expected_exit_code=1).stderr
        assert "The disk is full" in stderr
        assert "Traceback" not in stderr
        subprocess.run(["mount", "-o", "remount,size=200m", tmp_path], check=True)
        result = run_cli(*SWEEP_ARGUMENTS, "--json", store=tmp_path / "runs").json
        assert result["trials"]["failed"] == 0
        assert_sweep_consistent(tmp_path / "runs", result, 12)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.slow
def test_concurrent_commands_on_a_new_store_share_one_sweep(stub_trainer, store):
    processes = [start_cli_process(*INLINE_SWEEP_ARGUMENTS, "--json", store=store) for _ in range(2)]
    first_result, second_result = (wait_for_exit(process).json for process in processes)
    assert first_result == second_result
    assert_sweep_consistent(store, first_result, 12)


@pytest.mark.slow
def test_worker_joins_a_running_sweep_and_can_be_killed(stub_trainer, store):
    overrides = ("sweep.trials=24", "sweep.window=10", "sweep.name=open", "sweep.stall_seconds=3600")
    sweep_process = start_cli_process(
        *SWEEP_ARGUMENTS, *overrides, "--json", store=store, env=build_slow_environment(0.02)
    )
    wait_until(lambda: count_finished_trials(store))
    (worker_pid,) = list_worker_pids(sweep_process)
    work_directory = next(store.glob("work/sweep-*"))
    # Any trial that ends from now on is the joining worker's. The suspended one must not be holding these locks.
    with hold_lock(work_directory / "claim.lock"), hold_lock(work_directory / "journal.flock"):
        suspend_process(worker_pid)
    initial_count = count_finished_trials(store)
    joined_process = start_cli_process("worker", "open", "launcher.workers=1", store=store)
    try:
        wait_until(lambda: count_finished_trials(store) > initial_count + 5)
    finally:
        os.killpg(joined_process.pid, signal.SIGKILL)
        joined_process.communicate()
        os.kill(worker_pid, signal.SIGCONT)
    assert_sweep_consistent(store, wait_for_exit(sweep_process).json, 24)


@pytest.mark.parametrize("deleted_entity", ["trial", "sweep", "experiment", "database"])
def test_sweep_resumes_after_a_deletion_in_mlflow(stub_sweep, copied_stub_store, deleted_entity):
    client, sweep_run_id = create_mlflow_client(copied_stub_store), stub_sweep.result.json["run_id"]
    match deleted_entity:
        case "trial":
            client.delete_run(list_child_runs(client, sweep_run_id)[7].info.run_id)
        case "sweep":
            client.delete_run(sweep_run_id)
        case "experiment":
            client.delete_experiment("1")
        case "database":
            client._tracking_client.store.engine.dispose()
            (copied_stub_store / "mlflow.db").unlink()
    result = run_cli(*INLINE_SWEEP_ARGUMENTS, "sweep.trials=13", "--json", store=copied_stub_store).json
    assert len(list_child_runs(client, result["run_id"])) == (12 if deleted_entity == "trial" else 13)


def test_store_can_be_deleted_and_recreated_within_one_process(stub_trainer, store):
    for _ in range(2):
        run = pipeline.train("train.stop_epoch=1", f"store.dir={store}", quiet=True)
        assert pipeline.export(run.run_id, f"store.dir={store}", register="again") == "models:/again/1"
        with closing(sqlite3.connect(store / "mlflow.db")) as database:
            assert database.execute("SELECT run_uuid FROM runs").fetchall() == [(run.run_id,)]
        shutil.rmtree(store)


def test_rebuilt_database_links_finalists_and_reruns_by_run_id(copied_stub_store):
    run_cli("confirm", "best", "--top=1", "--repeats=2", "launcher=inline", store=copied_stub_store)
    run_cli("rerun", "best", "launcher=inline", store=copied_stub_store)
    (copied_stub_store / "mlflow.db").unlink()
    for parent_id in Store(copied_stub_store).records.list_parent_ids():
        (copied_stub_store / "published/local/pending" / parent_id).touch()
    run_cli("list", store=copied_stub_store)
    tags_by_id = {run.info.run_id: run.data.tags for run in create_mlflow_client(copied_stub_store).search_runs(["1"])}
    linked_ids = [tags[name] for tags in tags_by_id.values() for name in ("finalist_of", "rerun_of") if name in tags]
    assert len(linked_ids) == 3
    assert set(linked_ids) <= tags_by_id.keys()
