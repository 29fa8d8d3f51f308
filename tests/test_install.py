"""The product outside its checkout."""

import shutil
import site
import subprocess
import sys

import pytest

from tests.support import REPOSITORY_ROOT, USER_CONF_DIRECTORY


@pytest.mark.slow
def test_installed_wheel_sweeps_from_any_directory_with_a_user_config(tmp_path):
    """The new environment has its own copy of the wheel, and borrows only the libraries from this one."""
    venv_directory, work_directory = tmp_path / "new env", tmp_path / "elsewhere"
    python_path = venv_directory / "bin/python"
    for argv in (
        ["hatchling", "build", "-t", "wheel", "-d", tmp_path],
        ["venv", "--without-pip", venv_directory],
        ["uv", "pip", "install", "--offline", "--no-deps", "--python", python_path, "-f", tmp_path, "densesweep"],
    ):
        subprocess.run([sys.executable, "-m", *argv], cwd=REPOSITORY_ROOT, check=True)
    next(venv_directory.glob("lib/*/site-packages")).joinpath("libraries.pth").write_text(site.getsitepackages()[0])
    shutil.copytree(USER_CONF_DIRECTORY, work_directory / "l'été (1)")

    arguments = ["sweep", "sweep.trials=2", "data.folds=1", "model=conv", "--config-dir", "l'été (1)"]
    stdout = subprocess.check_output([venv_directory / "bin/densesweep", *arguments], cwd=work_directory, text=True)
    assert "2 complete" in stdout or "1 complete, 1 pruned" in stdout
    script = "from pipeline.config.compose import CONF_DIRECTORY; print(CONF_DIRECTORY)"
    conf_directory = subprocess.check_output([python_path, "-c", script], cwd=work_directory, text=True)
    assert conf_directory.startswith(str(venv_directory))


def test_lock_file_contains_no_url():
    assert "://" not in (REPOSITORY_ROOT / "requirements.lock").read_text()
