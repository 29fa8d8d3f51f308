"""`densesweep predict`: write a run's predictions for a file of raw rows or images."""

import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

from pipeline.cli.table_writer import is_parquet_path, write_table_chunks
from pipeline.errors import InputError
from pipeline.system.escaping import replace_control_characters
from pipeline.system.imports import KERAS_OPTIONAL_MODULES, hide_modules
from pipeline.workflows.predict import predict_file


def run_command(args: Namespace) -> None:
    path = Path(args.file).expanduser()
    if args.to and Path(args.to).expanduser().resolve() == path.resolve():
        raise InputError(f"--to {args.to} is the input file, which would be overwritten. Choose another path.")
    options = {name: getattr(args, name) for name in ("array", "trust_code", "keep", "interval")}
    hidden_modules = () if args.trust_code else KERAS_OPTIONAL_MODULES  # custom code may import any module
    with _suppress_native_stderr(), hide_modules(*hidden_modules):
        chunks = predict_file(
            args.run,
            path,
            *args.overrides,
            log_message=_log_message,
            use_label_spellings=not is_parquet_path(args.to),
            **options,
        )
        write_table_chunks(chunks, args.to)


def _log_message(message: str) -> None:
    print(replace_control_characters(message), file=sys.stderr)


@contextmanager
def _suppress_native_stderr() -> Iterator[None]:
    """Discard warnings and TensorFlow's C++ startup messages, which ignore its log level. `sys.stderr` still works."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    with os.fdopen(os.dup(2), "w", errors="backslashreplace") as stderr, Path(os.devnull).open("w") as null_file:
        os.dup2(null_file.fileno(), 2)
        try:
            with redirect_stderr(stderr), warnings.catch_warnings(action="ignore"):
                yield
        finally:
            os.dup2(stderr.fileno(), 2)
