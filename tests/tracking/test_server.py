"""Syncing to a team's MLflow server: a real one on loopback, backed by PostgreSQL, with proxied artifacts."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import requests

from tests.stub_backend import EPOCH_SECONDS_VARIABLE
from tests.support import (
    SWEEP_ARGUMENTS,
    assert_sweep_consistent,
    count_finished_trials,
    find_free_port,
    run_cli,
    run_cli_subprocess,
    start_cli_process,
    wait_for_exit,
    wait_until,
)
from tests.tracking.schema_versions import create_outdated_database

pytestmark = pytest.mark.slow
PASSWORD = "hunter2-secret"
TRIAL_COUNT = 36


class Server:
    """An `mlflow server` process on a free loopback port. `uri` is its `address` with credentials."""

    def __init__(self, database_uri, artifact_directory):
        self.database_uri, self.artifact_directory = database_uri, artifact_directory
        self.port, self.process = find_free_port(), None
        self.address, self.uri = f"http://127.0.0.1:{self.port}", f"http://me:{PASSWORD}@127.0.0.1:{self.port}"

    def start(self):
        """Start the server in a process group of its own, and wait until it responds."""
        argv = [
            *(sys.executable, "-m", "mlflow", "server"),
            f"--backend-store-uri={self.database_uri}",
            f"--artifacts-destination={self.artifact_directory}",
            f"--port={self.port}",
            "--workers=1",
        ]
        environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.process = subprocess.Popen(argv, env=environment, cwd=self.artifact_directory, start_new_session=True)
        wait_until(self.is_healthy)

    def is_healthy(self):
        try:
            return requests.get(f"{self.address}/health", timeout=5).ok
        except requests.RequestException:
            return False

    def send_signal(self, signal_number):
        os.killpg(self.process.pid, signal_number)

    def kill(self):
        if self.process.returncode is None:
            self.send_signal(signal.SIGKILL)
            self.process.wait()

    def create_client(self):
        from mlflow import MlflowClient

        return MlflowClient(self.address)


@pytest.fixture(scope="module")
def postgresql_uri():
    """Start a temporary PostgreSQL cluster on loopback, and return the URI of its default database."""
    initdb_path = shutil.which("initdb") or next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)
    if not initdb_path:
        pytest.skip("PostgreSQL is not installed")
    user, port = "postgres" if os.geteuid() == 0 else None, find_free_port()  # PostgreSQL does not run as root
    with tempfile.TemporaryDirectory() as directory:

        def run_as_owner(*argv):
            subprocess.run(argv, user=user, cwd=directory, check=True)

        if user:
            shutil.chown(directory, user)
        run_as_owner(initdb_path, "--no-sync", "-A", "trust", "-U", "team", "-D", "db")
        pg_ctl_argv = [Path(initdb_path).with_name("pg_ctl"), "-D", "db", "-l", "log"]
        run_as_owner(*pg_ctl_argv, "-o", f"-h 127.0.0.1 -p {port} -k {directory} -F", "start")
        yield f"postgresql+psycopg2://team@127.0.0.1:{port}/postgres"
        run_as_owner(*pg_ctl_argv, "-m", "immediate", "stop")


@pytest.fixture
def server(postgresql_uri, tmp_path_factory):
    server = Server(postgresql_uri, tmp_path_factory.mktemp("artifacts"))
    try:
        server.start()
        yield server
    finally:
        server.kill()


def test_sweep_survives_stalled_and_restarted_server_and_stores_no_password(server, stub_trainer, store, tmp_path):
    overrides = f"sweep.trials={TRIAL_COUNT}", "launcher=inline", f"store.tracking_uri={server.uri}"
    environment = os.environ | {"MLFLOW_TRACKING_TOKEN": PASSWORD, EPOCH_SECONDS_VARIABLE: "0.05"}
    process = start_cli_process(*SWEEP_ARGUMENTS, *overrides, "--json", store=store, env=environment)
    wait_until(lambda: list(store.glob("published/*/*/trial-00001.json")))
    server.send_signal(signal.SIGSTOP)
    expected_trial_count = min(count_finished_trials(store) + 6, TRIAL_COUNT)
    wait_until(lambda: count_finished_trials(store) >= expected_trial_count)
    server.kill()
    sweep_result = wait_for_exit(process)
    assert "is out of sync" in sweep_result.stderr
    assert Path(sweep_result.json["best"]["model_uri"], "MLmodel").exists()

    server.start()
    client = server.create_client()
    list_result = run_cli_subprocess("list", "--json", store=store, env={"MLFLOW_TRACKING_URI": server.uri})
    (sweep,) = list_result.json["sweeps"]
    assert_sweep_consistent(store, sweep, TRIAL_COUNT, client)
    assert not (store / "mlflow.db").exists()

    winner = client.get_run(client.get_run(sweep["run_id"]).data.tags["sweep.winner"])
    assert winner.info.artifact_uri.startswith("mlflow-artifacts:")
    rerun_overrides = "launcher=inline", f"store.tracking_uri={server.uri}"
    rerun_result = run_cli("rerun", winner.info.run_id, *rerun_overrides, store=tmp_path / "other-store")
    assert "identical" in rerun_result.stdout

    for path in [*store.rglob("*"), *server.artifact_directory.rglob("*")]:
        assert not path.is_file() or PASSWORD.encode() not in path.read_bytes(), path
    for result in (sweep_result, rerun_result):
        assert PASSWORD not in result.stdout + result.stderr
    assert PASSWORD not in list_result.stderr
    assert PASSWORD not in repr(client.search_runs([winner.info.experiment_id]))


def test_outdated_postgresql_schema_is_rejected_and_not_migrated(postgresql_uri, store):
    import sqlalchemy

    def execute_sql(database_uri, statement):
        with sqlalchemy.create_engine(database_uri, isolation_level="AUTOCOMMIT").connect() as connection:
            return connection.exec_driver_sql(statement)

    execute_sql(postgresql_uri, "CREATE DATABASE outdated")
    uri = postgresql_uri.replace("team@", f"team:{PASSWORD}@").removesuffix("postgres") + "outdated"
    schema_version = create_outdated_database(uri)
    stderr = run_cli("train", f"store.tracking_uri={uri}", store=store, expected_exit_code=2).stderr
    assert schema_version in stderr
    assert PASSWORD not in stderr
    assert execute_sql(uri, "SELECT version_num FROM alembic_version").scalar() == schema_version
