"""Fixtures that all tests share."""

import os
import pickle
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "CUDA_VISIBLE_DEVICES": "-1", "TF_CPP_MIN_LOG_LEVEL": "3"}
# A worker's settings, so that `launcher=inline` can train after another test has initialized TensorFlow.
os.environ |= {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow tests, and count a skip as a failure")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # CI can install any program, but the public files are not the project's to bring.
    if report.skipped and item.config.getoption("--full") and "public file" not in report.longrepr[2]:
        report.outcome, report.longrepr = "failed", f"Skipped under --full: {report.longrepr[2]}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    del os.environ["PYTEST_CURRENT_TEST"]  # a changed environment would restart the idle supervisor


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """Return a directory that all of this session's pytest-xdist processes share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    """Redirect the cache and the data set mirror. The paths are constant, since a change restarts the supervisor."""
    directory = tmp_path_factory.getbasetemp() / "cache"
    (directory / "mlflow").mkdir(parents=True)
    # Nothing listens on port 1, so no test can download a real data set.
    os.environ.update(DENSESWEEP_CACHE=str(directory), DENSESWEEP_MIRROR="http://127.0.0.1:1")
    return directory


@pytest.fixture(autouse=True)
def empty_cache(cache_directory):
    """Empty the cache, except for MLflow's template database, which takes seconds to create."""
    for path in cache_directory.iterdir():
        if path.name != "mlflow":
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.fixture(autouse=True)
def kill_leftover_commands():
    """Kill the commands that a failed test left running, which would slow down the other tests."""
    from tests.support import kill_commands_on_exit

    with kill_commands_on_exit():
        yield


@pytest.fixture
def store(tmp_path):
    """Return the path of a store that does not exist yet, with characters that need quoting."""
    return tmp_path / "ma réserve 100%"


@pytest.fixture
def stub_trainer():
    """Train with tests/stub_backend.py in this test, under every launcher and in subprocesses.

    With `launcher=inline` no process starts at all. A fixture of wider scope uses `support.use_stub_trainer`.
    """
    from tests.support import use_stub_trainer

    with use_stub_trainer():
        yield


def build_shared_sweep(directory, *overrides):
    """Run the sweep `SWEEP_ARGUMENTS` once per session, in `directory`, and return it as a `CompletedSweep`."""
    from pipeline.system.locks import hold_lock
    from tests.support import SWEEP_ARGUMENTS, CompletedSweep, run_cli

    store, result_path = directory / "runs", directory / "result.pickle"
    with hold_lock(directory / "build.lock"):
        if not result_path.exists():
            result_path.write_bytes(pickle.dumps(run_cli(*SWEEP_ARGUMENTS, *overrides, "--json", store=store)))
    return CompletedSweep(store, pickle.loads(result_path.read_bytes()))


@pytest.fixture(scope="session")
def completed_sweep(shared_directory):
    """Return a sweep of digits that TensorFlow trained on one local worker. Do not modify its store."""
    from tests.support import use_stub_trainer

    with use_stub_trainer(False):
        return build_shared_sweep(shared_directory / "completed-sweep")


@pytest.fixture
def copied_store(completed_sweep, store):
    """Return a copy of the store of `completed_sweep`."""
    return shutil.copytree(completed_sweep.store, store)


@pytest.fixture(scope="session")
def stub_sweep(shared_directory):
    """Return the same sweep as `completed_sweep`, trained by the stub trainer. Do not modify its store."""
    from tests.support import use_stub_trainer

    with use_stub_trainer():
        return build_shared_sweep(shared_directory / "stub-sweep", "launcher=inline")


@pytest.fixture
def copied_stub_store(stub_sweep, stub_trainer, store):
    """Return a copy of the store of `stub_sweep`, with the stub trainer active."""
    return shutil.copytree(stub_sweep.store, store)


@pytest.fixture(scope="session")
def nvml_environment(tmp_path_factory):
    """Return the environment variables under which tests/nvml.c replaces NVIDIA's management library."""
    if not shutil.which("cc"):
        pytest.skip("the NVML stub needs a C compiler")
    directory, source_path = tmp_path_factory.mktemp("nvml"), Path(__file__).with_name("nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", directory / "libnvidia-ml.so.1", source_path], check=True)
    return {"LD_LIBRARY_PATH": str(directory)}
