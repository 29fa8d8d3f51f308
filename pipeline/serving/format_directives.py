"""Validation of the strptime formats in `data.formats`. The schema imports this, so it must not import pandas."""

import re

DIRECTIVE_PATTERN = re.compile(r"%(.?)", re.DOTALL)
_TIME_DIRECTIVES = set("HIMSfp")
_DATE_DIRECTIVES = set("YymbBdjaAGVUWuwzZ")
# strptime ignores or misreads each key's directives unless the format also has one of the value's.
_REQUIRED_DIRECTIVES = {"I": "p", "p": "I", "f": "S", "d": "mbB", "UWV": "aAuw", "G": "V", "V": "G"}
_REQUIRED_IN_DATES = {"M": "HI", "S": "M"}


def is_date_format(time_format: str) -> bool:
    """Return whether `time_format` has a date directive, unlike the format of a clock time or a duration."""
    return not _DATE_DIRECTIVES.isdisjoint(DIRECTIVE_PATTERN.findall(time_format))


def find_format_error(time_format: str) -> str | None:
    """Return the requirement that `time_format` violates, or None if it is valid."""
    directives = [letter for letter in DIRECTIVE_PATTERN.findall(time_format) if letter != "%"]
    directive_set = set(directives)
    if unknown := sorted(directive_set - _TIME_DIRECTIVES - _DATE_DIRECTIVES):
        return f"a strptime format without the unsupported directive %{unknown[0]}"
    if not directives or len(directive_set) < len(directives):
        return "a strptime format that has each directive once, such as %m.%Y or %M:%S"
    is_date = is_date_format(time_format)
    if is_date and directive_set.isdisjoint("YyG"):
        return "a date format with a year (%Y or %y), or a time format of %H, %M and %S"
    for dependents, required in (_REQUIRED_DIRECTIVES | (_REQUIRED_IN_DATES if is_date else {})).items():
        if (used := sorted(directive_set.intersection(dependents))) and directive_set.isdisjoint(required):
            return f"a format that has {' or '.join(f'%{letter}' for letter in required)} together with %{used[0]}"
    return None
