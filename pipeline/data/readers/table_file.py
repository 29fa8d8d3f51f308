"""`TableFile`, the format-independent view of a table as named columns in chunks, and what all formats share."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
from xopen import xopen

from pipeline.config.schema import TableDataConfig
from pipeline.errors import InputError

MAX_HEAD_ROWS = 2000
MAX_CHUNK_CELLS = 2_000_000
_MIN_CHUNK_ROWS = 1000  # pandas has a fixed cost per column and chunk


@dataclass(frozen=True)
class TableFile:
    """An opened table. Its frames are indexed by row number, from 1, as a spreadsheet shows them."""

    column_names: list[str]  # the indices "0", "1", ... if the table has no header
    has_header: bool
    head: pd.DataFrame  # the first rows, from which column types are inferred
    # Takes the names of the columns to parse as numbers and the decimal mark. Yields all rows except blank lines.
    read_chunks: Callable[[set[str], str], Iterator[pd.DataFrame]]
    column_aliases: dict[str, list[str]]  # see `header.find_column_aliases`
    separator: str | None = None  # None unless the format is delimited text
    title_row_count: int = 0
    units: dict[str, str] = field(default_factory=dict)  # the cells of the skipped row of units, by column name
    has_types: bool = False  # whether the format distinguishes text from numbers
    categorical_columns: frozenset[str] = frozenset()  # the columns that pandas saved with the dtype category

    def rename_columns(self, new_names: dict[str, str]) -> TableFile:
        """Return a copy whose `column_names`, `head` and chunks are renamed by the mapping `new_names`."""

        def read_renamed_chunks(numeric_names: set[str], decimal: str) -> Iterator[pd.DataFrame]:
            original_names = {name for name in self.column_names if new_names.get(name, name) in numeric_names}
            return (chunk.rename(columns=new_names) for chunk in self.read_chunks(original_names, decimal))

        return replace(
            self,
            column_names=[new_names.get(name, name) for name in self.column_names],
            head=self.head.rename(columns=new_names),
            read_chunks=read_renamed_chunks,
        )


@contextmanager
def translate_table_errors(path: Path, dialect: TableDataConfig) -> Iterator[None]:
    """Convert the errors of reading a table within the block to an InputError that names `path`.

    A decoding error also names `dialect.encoding`. Built-in exceptions that indicate a bug propagate unchanged.
    """
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"{path} is not text in the encoding {dialect.encoding.removesuffix('-sig')}. Name its encoding, as in "
            "data.encoding=cp1252 or data.encoding=utf-16, or save it as UTF-8."
        ) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:
        # Every decompressor and format has its own exception types for a corrupt file.
        if isinstance(error, MemoryError):
            raise InputError(f"{path} needs more memory than is available. Use fewer rows or columns.") from None
        if not isinstance(error, OSError | EOFError | ValueError) and type(error).__module__ == "builtins":
            raise
        raise InputError(f"Cannot read {path}: {error}") from None


def get_chunk_row_count(column_count: int) -> int:
    return max(_MIN_CHUNK_ROWS, MAX_CHUNK_CELLS // column_count)


def open_decompressed(path: Path) -> IO[bytes]:
    """Open `path` for binary reading, decompressing it if necessary. A .zip archive must hold exactly one file."""
    if path.suffix.lower() != ".zip":
        return xopen(path, "rb", threads=0)
    archive = zipfile.ZipFile(path)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
    if len(names) != 1:
        raise InputError(f"the archive holds {len(names)} files; expected one table.")
    return archive.open(names[0])


def find_empty_rows(frame: pd.DataFrame) -> np.ndarray:
    """Return a boolean mask of the rows of `frame` in which every cell is missing or whitespace."""
    candidate_indices = np.arange(len(frame))
    for _, column in frame.items():
        cells = column.take(candidate_indices)
        is_numeric = pd.api.types.is_numeric_dtype(cells)
        is_blank = cells.isna() if is_numeric else cells.astype("str").fillna("").str.strip() == ""
        if not len(candidate_indices := candidate_indices[is_blank.to_numpy()]):
            break
    return np.isin(np.arange(len(frame)), candidate_indices)
