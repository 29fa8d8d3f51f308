"""Stream a table to stdout as CSV, or to a CSV or Parquet file."""

import itertools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from pipeline.errors import InputError
from pipeline.system.escaping import escape_spreadsheet_cell
from pipeline.system.files import write_atomically


def is_parquet_path(output_path: str | None) -> bool:
    return str(output_path).lower().endswith(".parquet")


def write_table_chunks(chunks: Iterable[pd.DataFrame], output_path: str | None) -> None:
    """Write the table whose rows are in `chunks` to `output_path`, atomically, or as CSV to stdout if it is None.

    Raise InputError unless `output_path` names a .csv or .parquet file.
    """
    if output_path is None:
        _write_csv(chunks, sys.stdout.buffer)
        return
    path = Path(output_path).expanduser()
    if not (is_parquet_path(output_path) or path.suffix.lower() == ".csv") or path.is_dir():
        raise InputError(f"--to {output_path}: name a .csv or a .parquet file.")
    with write_atomically(path, durable=True) as temporary_path, temporary_path.open("wb") as file:
        (_write_parquet if is_parquet_path(output_path) else _write_csv)(chunks, file)


def _write_parquet(chunks: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    import pyarrow.parquet

    tables = (pa.Table.from_pandas(chunk, preserve_index=False) for chunk in chunks)
    first_table = next(tables)
    with pyarrow.parquet.ParquetWriter(file, first_table.schema) as writer:
        for table in itertools.chain([first_table], tables):
            writer.write_table(table.cast(first_table.schema))


def _write_csv(chunks: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    """Write `chunks` to `file` as CSV, escaping text that a spreadsheet would run as a formula.

    Arrow formats numbers ten times as fast as pandas, but quotes either all text or none.
    """
    for index, chunk in enumerate(chunks):
        if index == 0:
            file.write(chunk.iloc[:0].rename(columns=escape_spreadsheet_cell).to_csv(index=False).encode())
        quoting = "none"
        for name in [name for name, dtype in chunk.dtypes.items() if dtype.kind not in "iuf"]:
            labels = chunk[name].astype("str")
            escaped_labels = {label: escape_spreadsheet_cell(label) for label in labels.dropna().unique()}
            chunk[name] = labels.map(escaped_labels).astype("str")
            if any(character in label for label in escaped_labels for character in ',"\r\n'):
                quoting = "needed"
        options = pyarrow.csv.WriteOptions(include_header=False, quoting_style=quoting)
        pyarrow.csv.write_csv(pa.Table.from_pandas(chunk, preserve_index=False), file, options)
