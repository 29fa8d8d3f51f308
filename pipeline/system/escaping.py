"""Escaping user-supplied text for a shell, Markdown, a terminal or a spreadsheet, and validating URLs."""

import re
import shlex
import shutil
import sys
from pathlib import Path
from urllib.parse import urlsplit

from pipeline.errors import redact_credentials

URL_ESCAPING_HINT = (
    "It is not shown, since it may contain a password. In a password, write @ as %40, / as %2F, # as %23 and ? as %3F."
)


def format_command(*arguments: object) -> str:
    """Return the shell-quoted densesweep command with `arguments`, with the credentials in URLs redacted."""
    return shlex.join([_find_executable(), *(redact_credentials(str(argument)) for argument in arguments)])


def _find_executable() -> str:
    """Return `densesweep` if PATH resolves to this installation, or else its path, as when .venv is not activated."""
    path = Path(sys.executable).with_name("densesweep")
    if not path.exists() or shutil.which("densesweep") == str(path):
        return "densesweep"
    working_directory = Path.cwd()
    is_in_subdirectory = path.parent.is_relative_to(working_directory) and path.parent != working_directory
    return str(path.relative_to(working_directory) if is_in_subdirectory else path)


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with a backslash before each character that Markdown could interpret."""
    return re.sub(r"([\\`*_{}\[\]<>()#+!|~&$@:=-])", r"\\\1", " ".join(text.split()))


def format_markdown_code(text: str) -> str:
    """Return `text` as an indented Markdown code block."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def replace_control_characters(text: str) -> str:
    """Return `text` with U+FFFD for each control character but tab and newline, to disable terminal escape codes."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def escape_spreadsheet_cell(cell: object) -> object:
    """Return `cell`, after an apostrophe if a spreadsheet would run it as a formula. Signed numbers are unchanged."""
    is_formula = isinstance(cell, str) and re.match(r"[=@\t\r]|[+-](?!([\d.,]*)$)", cell)
    return f"'{cell}" if is_formula else cell


def is_valid_url(text: str) -> bool:
    """Return whether `text` is a URL with a host, and without signs of an unescaped password.

    A password with an unescaped / or # is parsed as a port and a path, which libraries then quote in their errors.
    """
    try:
        url = urlsplit(text)
        has_misplaced_at = "@" in url.query + url.fragment or ("@" in url.path and url.port is not None)
        return bool(url.hostname) and url.port != 0 and not has_misplaced_at and not re.search(r"\s", url.netloc)
    except ValueError:
        return False
