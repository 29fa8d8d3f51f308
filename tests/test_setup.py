"""What make does before any command: finding Python, and building the environment.

The project under test is the real Makefile and script around a package without dependencies, so it needs no network.
"""

import hashlib
import http.server
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import threading
import tomllib
import zipfile
from functools import partial
from pathlib import Path

import pytest
import uv

from tests.support import REPOSITORY_ROOT

PYTHON_VERSION = (REPOSITORY_ROOT / ".python-version").read_text().strip()
INTERPRETER_PATH = Path(sys.executable).resolve()
TOOLS = "sh make cat cksum grep mktemp rm ls mkdir touch tee flock uname"
BUILD_BACKEND_SOURCE = """
import shutil
def build_editable(directory, *_, **__):
    return shutil.copy("sample-1-py3-none-any.whl", directory).rpartition("/")[2]
"""


def write_wheel(directory, name, version, files):
    metadata_directory = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{metadata_directory}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        archive.writestr(
            f"{metadata_directory}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr(f"{metadata_directory}/RECORD", "")
        for archive_name, path in files.items():
            archive.write(path, archive_name)


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


class FreshMachine:
    """A checkout, an empty home, and a PATH with no matching Python and no uv. pip can install uv from a directory."""

    def __init__(self, root):
        self.clone_directory, self.bin_directory, self.wheels_directory = (
            root / "my clone",
            root / "bin",
            root / "wheels",
        )
        self.venv_directory = self.clone_directory / ".venv"
        for directory in (self.clone_directory / "scripts", self.bin_directory, self.wheels_directory):
            directory.mkdir(parents=True)
        for name in ("Makefile", ".python-version", "scripts/install.sh", "requirements.lock"):
            shutil.copy(REPOSITORY_ROOT / name, self.clone_directory / name)
        (self.clone_directory / "backend.py").write_text(BUILD_BACKEND_SOURCE)
        (self.clone_directory / "pyproject.toml").write_text(
            '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
            '[project]\nname = "sample"\nversion = "1"\n'
        )
        write_wheel(self.clone_directory, "sample", "1", {"sample.py": self.clone_directory / "backend.py"})
        for tool in TOOLS.split():
            (self.bin_directory / tool).symlink_to(shutil.which(tool))
        # As pyenv's does, this python3 fails in a directory that asks for a version which is not installed.
        write_script(
            self.bin_directory / "python3", f'test -e .python-version && exit 1\nexec "{INTERPRETER_PATH}" "$@"'
        )
        self.env = {
            "PATH": str(self.bin_directory),
            "HOME": str(root / "home"),
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(self.wheels_directory),
            "UV_PYTHON_INSTALL_MIRROR": "http://127.0.0.1:1",
            "UV_HTTP_RETRIES": "0",
        }

    def add_uv(self):
        (self.bin_directory / "uv").symlink_to(uv.find_uv_bin())
        return self

    def add_python(self):
        (self.bin_directory / f"python{PYTHON_VERSION}").symlink_to(INTERPRETER_PATH)
        return self

    def run_make(self, *arguments, should_succeed=True):
        """Run `make install`, and return its stderr lines without make's own."""
        process = subprocess.run(
            ["make", "-s", "install", *arguments],
            cwd=self.clone_directory,
            env=self.env,
            capture_output=True,
            text=True,
            check=False,
        )
        assert (process.returncode == 0) == should_succeed, process.stderr
        return [line for line in process.stderr.splitlines() if not line.startswith("make:")]

    def get_installed_interpreter(self, venv=None):
        script = "import os, sys, sample; print(os.path.realpath(sys.executable))"
        return Path(
            subprocess.check_output([(venv or self.venv_directory) / "bin/python", "-c", script], text=True).strip()
        )


@pytest.fixture
def machine(tmp_path):
    return FreshMachine(tmp_path)


def test_python_version_agrees_in_every_file():
    required = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    major, minor = map(int, PYTHON_VERSION.split("."))
    assert required == f">={PYTHON_VERSION},<{major}.{minor + 1}"
    assert f"Python {PYTHON_VERSION}" in (REPOSITORY_ROOT / "README.md").read_text()


def test_system_python_and_pip_install_once_if_uv_is_unavailable(machine):
    machine.add_python().run_make()
    assert machine.get_installed_interpreter() == INTERPRETER_PATH
    assert machine.run_make() == []


@pytest.mark.slow
def test_missing_python_is_downloaded_into_the_environment_by_a_fetched_uv(machine, tmp_path):
    uv_version = next(
        line for line in (REPOSITORY_ROOT / "requirements.lock").read_text().splitlines() if line.startswith("uv==")
    )[4:]
    write_wheel(machine.wheels_directory, "uv", uv_version, {f"uv-{uv_version}.data/scripts/uv": uv.find_uv_bin()})
    server_root, library = tmp_path / "site", Path(sys.base_prefix, "lib")
    server_root.mkdir()
    with tarfile.open(server_root / "python.tar.gz", "w:gz", compresslevel=0) as archive:
        excluded_names = {"site-packages", "test", "__pycache__"}
        archive.add(INTERPRETER_PATH, f"python/bin/python{PYTHON_VERSION}")
        archive.add(
            library / f"python{PYTHON_VERSION}",
            f"python/lib/python{PYTHON_VERSION}",
            filter=lambda entry: None if excluded_names & set(entry.name.split("/")) else entry,
        )
        for path in library.glob("*.so*"):
            archive.add(path, f"python/lib/{path.name}")

    handler = partial(http.server.SimpleHTTPRequestHandler, directory=server_root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        download = {
            "name": "cpython",
            "arch": {"family": platform.machine(), "variant": None},
            "os": "linux",
            "libc": "gnu",
            **dict(zip(("major", "minor", "patch"), sys.version_info[:3], strict=True)),
            "url": f"http://127.0.0.1:{server.server_port}/python.tar.gz",
            "sha256": hashlib.sha256((server_root / "python.tar.gz").read_bytes()).hexdigest(),
        }
        (server_root / "downloads.json").write_text(json.dumps({"only": download}))
        del machine.env["UV_PYTHON_INSTALL_MIRROR"]
        machine.env["UV_PYTHON_DOWNLOADS_JSON_URL"] = str(server_root / "downloads.json")
        machine.run_make()
        server.shutdown()
    assert machine.get_installed_interpreter().is_relative_to(machine.venv_directory / ".python")
    assert not (tmp_path / "home/.local/bin").exists()
    assert machine.run_make() == []

    # A Python that uv has already is on no PATH, and is found without a download.
    machine.env["UV_PYTHON_INSTALL_DIR"] = str(machine.venv_directory / ".python")
    machine.run_make("VENV=second")
    assert machine.get_installed_interpreter(machine.clone_directory / "second") == machine.get_installed_interpreter()


@pytest.mark.parametrize("has_uv", [True, False])
def test_unavailable_python_is_an_error_that_names_what_to_install(machine, has_uv):
    if has_uv:
        machine.add_uv()
    *_, first, second = machine.run_make(should_succeed=False)
    assert first.startswith(f"densesweep needs Python {PYTHON_VERSION}")
    assert second.startswith(f"Install python{PYTHON_VERSION}")


def test_explicit_python_of_another_version_is_refused_before_any_deletion(machine):
    machine.venv_directory.mkdir()
    (line,) = machine.add_python().run_make("PYTHON=python3", should_succeed=False)
    assert f"needs Python {PYTHON_VERSION}, and PYTHON=python3 is not" in line
    assert machine.venv_directory.exists()


def test_environment_of_another_python_or_a_failed_install_is_rebuilt(machine):
    (machine.venv_directory / "bin").mkdir(parents=True)
    (machine.venv_directory / "pyvenv.cfg").write_text("version = 3.11.2\n")
    write_script(machine.venv_directory / "bin/python", "exit 1")
    (machine.clone_directory / "backend.py").write_text("raise SystemExit('no network')")
    machine.add_uv().add_python().run_make(should_succeed=False)
    assert "3.11" not in (machine.venv_directory / "pyvenv.cfg").read_text()

    (machine.venv_directory / "half-written").touch()
    (machine.clone_directory / "backend.py").write_text(BUILD_BACKEND_SOURCE)
    machine.run_make()
    assert machine.get_installed_interpreter() == INTERPRETER_PATH
    assert not (machine.venv_directory / "half-written").exists()


def test_directory_that_make_did_not_create_is_never_deleted(machine, tmp_path):
    user_directory = tmp_path / "my things"
    user_directory.mkdir()
    (user_directory / "thesis.tex").touch()
    machine.add_uv().add_python()
    assert "make did not create it" in "".join(machine.run_make(f"VENV={user_directory}", should_succeed=False))
    machine.venv_directory.symlink_to(user_directory)
    machine.run_make(should_succeed=False)
    assert os.listdir(user_directory) == ["thesis.tex"]  # noqa: PTH208

    subprocess.run([INTERPRETER_PATH, "-m", "venv", "--without-pip", user_directory], check=True)
    machine.run_make(f"VENV={user_directory}")
    assert machine.get_installed_interpreter(user_directory) == INTERPRETER_PATH
    assert (user_directory / "thesis.tex").exists()


def test_changed_lock_updates_the_environment_and_keeps_added_packages(machine):
    machine.add_uv().add_python().run_make()
    (machine.venv_directory / "added").touch()
    with (machine.clone_directory / "requirements.lock").open("a") as lock:
        lock.write("another==1\n")
    assert "Installing" in machine.run_make()[0]
    assert (machine.venv_directory / "added").exists()
