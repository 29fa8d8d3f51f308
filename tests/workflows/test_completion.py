"""`--version` and shell completion."""

import subprocess
from importlib.metadata import version

from tests.support import run_cli, run_cli_subprocess


def test_version_flag_prints_the_installed_version():
    assert run_cli("--version").stdout == f"densesweep {version('densesweep')}\n"


def test_bash_completes_commands_and_flags():
    script = run_cli_subprocess("completion", "bash").stdout
    for words, expected in (("tri", "trials"), ("trials --ov", "--over-seeds")):
        query = f"COMP_WORDS=(densesweep {words}); COMP_CWORD={len(words.split())}; _shtab_densesweep; echo $COMPREPLY"
        assert subprocess.check_output(["bash"], input=f"{script}\n{query}", text=True).strip() == expected
