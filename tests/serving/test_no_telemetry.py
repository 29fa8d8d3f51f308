"""No telemetry. The commands run under strace, in a network namespace that has only loopback."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support import REPOSITORY_ROOT

UNSHARE_ARGV = ("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
STRACE_ARGV = ("strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-s", "0", "-o", "trace")
SCRIPT = """
import os, subprocess, sys, time
from pathlib import Path

def run_command(command_line):
    subprocess.run([sys.executable, "-m", "pipeline", *command_line.split()], check=True, timeout=300)

subprocess.run(["ip", "link", "set", "lo", "up"], check=True, timeout=30)
run_command("sweep sweep.trials=1 train.stop_epoch=1 data.folds=1 launcher.workers=1 model.width=8")
run_command("predict best rows.npy")
run_command("export best --to model")

environment = dict(os.environ)
from tests.serving.support import serve_model
os.environ.clear()  # otherwise the server would inherit the variables that importing `pipeline` sets
os.environ.update(environment, XDG_CONFIG_HOME=os.path.abspath("server"))
with serve_model("model", Path.cwd()) as post_request:
    body = Path("model/serving_input_example.json").read_bytes()
    assert len(post_request(data=body, headers={"Content-Type": "application/json"})) == 1
    time.sleep(12)  # MLflow and ONNX Runtime would send their events in periodic batches
"""


@pytest.mark.slow
def test_sweep_predict_and_serving_connect_only_to_loopback_and_write_no_device_id(tmp_path):
    if not all(map(shutil.which, ("unshare", "strace", "ip"))):
        pytest.skip("requires unshare, strace and ip")
    probe = subprocess.run(
        [*UNSHARE_ARGV, *STRACE_ARGV, "true"], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    if probe.returncode:
        pytest.skip(f"requires strace in a network namespace: {probe.stderr.strip()}")
    (home_directory := tmp_path / "home").mkdir()
    np.save(tmp_path / "rows.npy", np.zeros((2, 8, 8)))
    # No other variable is inherited, since some, such as CI, disable telemetry.
    environment = {"PATH": os.environ["PATH"], "HOME": str(home_directory), "PYTHONPATH": str(REPOSITORY_ROOT)}
    argv = [*UNSHARE_ARGV, *STRACE_ARGV, sys.executable, "-c", SCRIPT]
    subprocess.run(argv, cwd=tmp_path, env=environment, check=True, timeout=900)

    destinations = re.findall(r'sin6?_port=htons\((\d+)\).*?"([^"]+)"', (tmp_path / "trace").read_text())
    assert {address for _, address in destinations} - {"::1"} == {"127.0.0.1"}
    assert "53" not in {port for port, _ in destinations}  # a DNS resolver may listen on loopback
    assert [path for path in home_directory.rglob("*") if re.search("onnxruntime|deviceid|telemetry", path.name)] == []
    # `mlflow models serve` writes MLflow's installation id before it reads any model.
    assert {path.name for path in (tmp_path / "server").rglob("*")} <= {"mlflow", "telemetry.json"}
