"""Python calls share one supervisor, and so one import of TensorFlow, but no other state."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import pipeline
from pipeline.execution.launchers.supervisor_process import stop_idle_supervisor
from tests.support import (
    SWEEP_ARGUMENTS,
    is_process_alive,
    list_child_pids,
    list_worker_pids,
    load_trial_records,
    start_cli_process,
    wait_until,
)

MODEL_TEMPLATE = """
import keras

def build(input_shape, outputs):
    return keras.Sequential([keras.Input(input_shape), keras.layers.Flatten(), {}keras.layers.Dense(outputs)])
"""


def list_supervisors():
    children = [child for child in psutil.Process().children() if is_process_alive(child.pid)]
    return [child for child in children if "pipeline.execution.supervisor" in child.cmdline()]


def train_and_hash_weights(store, *overrides, **options):
    overrides = ("train.stop_epoch=1", "data.folds=1", *overrides, f"store.dir={store}")
    return pipeline.train(*overrides, quiet=True, **options).weights_sha256


@pytest.mark.slow
def test_idle_supervisor_is_reused_without_its_workers_and_replaced_after_its_timeout(stub_trainer, store):
    stop_idle_supervisor()
    expected_hash = train_and_hash_weights(store)
    (supervisor,) = list_supervisors()
    wait_until(lambda: not supervisor.children())
    assert train_and_hash_weights(store) == expected_hash
    assert list_supervisors() == [supervisor]
    supervisor.send_signal(signal.SIGALRM)
    wait_until(lambda: not is_process_alive(supervisor.pid))
    assert train_and_hash_weights(store) == expected_hash


@pytest.mark.slow
def test_supervisor_is_replaced_for_another_environment_and_ends_with_its_thread(stub_trainer, store, monkeypatch):
    train_and_hash_weights(store)
    (first_supervisor,) = list_supervisors()
    monkeypatch.setenv("MY_VARIABLE", "1")
    train_and_hash_weights(store)
    (second_supervisor,) = list_supervisors()
    assert (second_supervisor != first_supervisor, second_supervisor.environ()["MY_VARIABLE"]) == (True, "1")
    with ThreadPoolExecutor(1) as executor:
        executor.submit(train_and_hash_weights, store).result()
    wait_until(lambda: list_supervisors() == [second_supervisor])


def test_no_process_outlives_a_killed_command_even_if_suspended(stub_trainer, store):
    process = start_cli_process(*SWEEP_ARGUMENTS, "sweep.trials=5000", store=store)
    wait_until(lambda: load_trial_records(store))
    descendant_pids = list_worker_pids(process) + list_child_pids(process.pid)
    for pid in descendant_pids:
        os.kill(pid, signal.SIGSTOP)
    process.kill()
    process.wait()
    try:
        wait_until(lambda: not any(map(is_process_alive, descendant_pids)))
    finally:
        for pid in filter(is_process_alive, descendant_pids):
            os.kill(pid, signal.SIGKILL)


def test_user_code_is_imported_again_by_each_call(store, tmp_path):
    weight_hashes = []
    for hidden_layer in ("", "keras.layers.Dense(3), "):
        (tmp_path / "edited.py").write_text(MODEL_TEMPLATE.format(hidden_layer))
        weight_hashes.append(train_and_hash_weights(store, "model._target_=edited.build", config_dir=tmp_path))
    assert weight_hashes[0] != weight_hashes[1]


def test_supervisor_has_one_thread_after_importing_tensorflow(store):
    """A lock that another thread held at the fork would never be released in the worker."""
    train_and_hash_weights(store)
    (supervisor,) = list_supervisors()
    assert supervisor.num_threads() == 1


@pytest.mark.slow
def test_environment_outside_the_config_does_not_change_the_weights(store, tmp_path, monkeypatch):
    expected_hash = train_and_hash_weights(store, "runtime.xla=true", "data.folds=5")
    (tmp_path / "keras.json").write_text(json.dumps({"floatx": "float16", "epsilon": 0.1, "backend": "jax"}))
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true --xla_cpu_max_isa=SSE4_2")
    assert train_and_hash_weights(store, "runtime.xla=true", "data.folds=5") == expected_hash
