"""User-facing exceptions, and the formatting and redaction of error messages."""

import errno
import re
from collections.abc import Sequence

from pipeline.serving.errors import CorruptFileError, DensesweepError, InputError, suggest_name

__all__ = ["CorruptFileError", "DensesweepError", "InputError", "suggest_name"]


def format_truncated_list(names: Sequence[str], max_count: int) -> str:
    """Return the first `max_count` of `names` and a count of the rest, as in "a, b and 3 more"."""
    joined = ", ".join(names[:max_count])
    return f"{joined} and {len(names) - max_count} more" if len(names) > max_count else joined


def redact_credentials(text: str) -> str:
    """Return `text` with the user information and query string of each URL replaced by ***, as they hold secrets."""
    text = re.sub(r"(?<=://)[^/\s]+@", "***@", text)
    # An unescaped password may contain any character, and the scheme before it may be mistyped or missing.
    text = re.sub(r"(?<=\w:/)(/*)[^/\s:]+:(?!\d+/)[^\n]*@", r"\1***@", text)
    text = re.sub(r"(?<![^\s='\"/])[\w.+-]+:(?!/|\d+/)\S+@(?=[\w\[])", "***@", text)
    return re.sub(r"(://[^\s?]*|url: [^\s?]*)\?[^\s'\"]+", r"\1?***", text)


def get_user_message(error: BaseException) -> str | None:
    """Return the message to show for `error` if the user can fix its cause, or None if it indicates a bug."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"The disk is full ({error.strerror}). Finished work is safe: free some disk space, and run the same "
            "command again."
        )
    if isinstance(error, MemoryError):
        return "There is not enough memory for this input. Use a smaller input, or a machine with more memory."
    is_permission_error = isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
    return str(error) if is_permission_error or isinstance(error, DensesweepError) else None
