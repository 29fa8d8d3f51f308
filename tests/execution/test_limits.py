"""Workers that hang or time out, and input that exceeds the memory limit."""

import gzip
import io
import struct
import subprocess
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image

import pipeline
from pipeline.errors import DensesweepError
from pipeline.execution.watchdog import TRIAL_TIMEOUT_REASON, Watchdog
from pipeline.system import machine
from tests.support import USER_CONF_DIRECTORY, build_argv, load_trial_records


def find_first_kill(watchdog, cpu_fraction, epoch_durations):
    """Return the second and the reason of the first kill of a worker whose epochs take `epoch_durations`, if any."""
    end_times = np.cumsum(epoch_durations)
    for second in range(1, 20_000):
        if reason := watchdog.check_progress(1, cpu_fraction, 1 + int((second >= end_times).sum())):
            return second, reason
    return None


def test_watchdog_spares_slow_workers_and_kills_hung_ones():
    assert find_first_kill(Watchdog(60), 1, []) is None  # one very long epoch
    assert find_first_kill(Watchdog(60), 0, [50, *[900] * 30]) is None  # mostly blocked, as on a GPU
    assert find_first_kill(Watchdog(60), 0, [1, 1]) == (63, "no progress for 61 s")
    assert find_first_kill(Watchdog(60), 1, [2, 2]) == (605, "no progress for 601 s")
    assert find_first_kill(Watchdog(60, timeout_seconds=5), 1, [1] * 9) == (6, TRIAL_TIMEOUT_REASON)


def run_faulty_sweep(store, *overrides):
    grid = ("model._target_=user_models.build_faulty", "sweep.sampler=grid", "data.folds=1", "train.stop_epoch=2")
    pipeline.sweep(*grid, *overrides, f"store.dir={store}", config_dir=USER_CONF_DIRECTORY, quiet=True)


@pytest.mark.slow
def test_hung_trial_fails_and_the_sweep_continues(store):
    run_faulty_sweep(store, "model.fault=hang,none", "optimizer.learning_rate=0.01", "sweep.stall_seconds=2")
    hung_trial, healthy_trial = load_trial_records(store)
    assert "no progress for" in hung_trial.error
    assert healthy_trial.state == "complete"


@pytest.mark.slow
def test_trial_timeout_fails_each_busy_trial_in_turn(store):
    overrides = (
        "model.fault=spin",
        "optimizer.learning_rate=0.01,0.1",
        "sweep.trial_timeout=1",
        "launcher.workers=1",
    )
    with pytest.raises(DensesweepError, match="2 failed"):
        run_faulty_sweep(store, *overrides)
    assert all("longer than sweep.trial_timeout" in trial.error for trial in load_trial_records(store))


def test_memory_limit_includes_every_enclosing_control_group(tmp_path, monkeypatch):
    entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    controllers = next(controllers for _, controllers, _ in entries if controllers in ("", "memory"))
    (tmp_path / controllers).mkdir(exist_ok=True)
    (tmp_path / controllers / "memory.max").write_text("50000000000\n")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10**12))
    assert 40e9 < machine.get_memory_limit.__wrapped__() < 50e9


def write_sparse_workbook(path):
    import openpyxl

    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["ZZZ900000"] = "y", 1
    workbook.save(path)


def write_archive_of_zeros(path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": True, "shape": (2_500_000, 64)})
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("x.npy", "w") as file,
    ):
        file.write(header.getvalue())
        for _ in range(128):
            file.write(bytes(10_000_000))


def write_idx_headers(path):
    path.mkdir()
    for name in ("train-images", "train-labels", "t10k-images", "t10k-labels"):
        (path / f"{name}.gz").write_bytes(gzip.compress(b"\0\0\x08\x03" + struct.pack(">III", 10**7, 28, 28)))


def write_huge_image(path):
    (path / "cat").mkdir(parents=True)
    Image.new("1", (9000, 9000)).save(path / "cat/1.png")


def write_long_texts(path):
    with gzip.open(path, "wt", compresslevel=1) as file:
        file.write("note,y\n")
        for row_index in range(30_000):
            file.write(f"{'word ' * 4000},{row_index % 2}\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("filename", "write_input", "arguments"),
    [
        ("t.xlsx", write_sparse_workbook, ["inspect", "data=table", "data.target=y"]),
        ("t.csv.gz", write_long_texts, ["inspect", "data=table", "data.target=y"]),
        ("t.npz", write_archive_of_zeros, ["inspect", "data=npz"]),
        ("t.npz", write_archive_of_zeros, ["predict", "best"]),
        ("idx", write_idx_headers, ["inspect", "data=mnist"]),
        ("pets", write_huge_image, ["inspect", "data=images"]),
    ],
)
def test_input_above_the_memory_limit_is_refused_before_allocation(
    stub_sweep, tmp_path, filename, write_input, arguments
):
    write_input(path := tmp_path / filename)
    argv = build_argv(*arguments, path if "best" in arguments else f"data.path={path}", store=stub_sweep.store)
    process = subprocess.run(["prlimit", "--data=1200000000", *argv], capture_output=True, text=True, check=False)
    assert (process.returncode, "and this machine has" in process.stderr) == (2, True), process.stderr
