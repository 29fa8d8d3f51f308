"""User-facing exceptions. They are defined in this package because an exported model raises them too."""

import difflib
from collections.abc import Iterable


class DensesweepError(Exception):
    """A failure whose message is shown without a traceback. The command line exits with `exit_status`."""

    exit_status = 1


class InputError(DensesweepError):
    """The config or the data is invalid."""

    exit_status = 2


class CorruptFileError(DensesweepError):
    """The stored file `path` is corrupt or missing. `remedy` is a sentence that says how to restore it."""

    def __init__(self, path: object, remedy: str) -> None:
        super().__init__(f"{path} is corrupt or missing. {remedy}")


def suggest_name(name: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean X?" for the one of `candidates` closest to `name`, ignoring case; "" if none is close."""
    candidate_by_key = {candidate.casefold(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.casefold(), candidate_by_key, n=1)
    return f" Did you mean {candidate_by_key[matches[0]]}?" if matches else ""
