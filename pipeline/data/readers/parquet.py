"""Reading a Parquet file as a `TableFile`."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from pipeline.data.readers import header, table_file
from pipeline.data.readers.table_file import TableFile
from pipeline.errors import InputError
from pipeline.serving.object_cells import normalize_column
from pipeline.system import machine


def open_parquet(path: Path, reader: int) -> TableFile:
    """Open `path`. Object cells such as lists are normalized if `reader` (data.reader) exceeds 2, else cast to str."""
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(table_file.open_decompressed(path))
    schema = file.schema_arrow
    names = header.normalize_column_names(schema.names)
    if not file.metadata.num_rows:
        raise InputError("the table has no rows.")
    max_group_bytes = max(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
    machine.require_memory(max_group_bytes, "Its largest row group", "Use smaller row groups.")
    # Without these, a column with a missing cell would become floats, or text.
    nullable_dtypes = {
        pyarrow.int64(): pd.Int64Dtype(),
        pyarrow.int32(): pd.Int32Dtype(),
        pyarrow.bool_(): pd.BooleanDtype(),
    }

    def read_chunks(_numeric_names: set[str], _decimal: str) -> Iterator[pd.DataFrame]:
        row_number = 1
        for batch in file.iter_batches(table_file.get_chunk_row_count(len(names))):
            chunk = batch.to_pandas(ignore_metadata=True, types_mapper=nullable_dtypes.get).set_axis(names, axis=1)
            chunk = chunk.set_axis(pd.RangeIndex(row_number, row_number + len(chunk)))
            row_number += len(chunk)
            for name in [name for name, dtype in chunk.dtypes.items() if dtype.kind == "O" and dtype != "category"]:
                chunk[name] = normalize_column(chunk[name]) if reader > 2 else chunk[name].astype("str")
            yield chunk

    head_row_count = min(table_file.MAX_HEAD_ROWS, table_file.MAX_CHUNK_CELLS // len(names))
    head = next(read_chunks(set(), "")).iloc[:head_row_count]
    pandas_types = {
        entry.get("field_name"): entry["pandas_type"] for entry in (schema.pandas_metadata or {}).get("columns", [])
    }
    return TableFile(
        column_names=names,
        has_header=True,
        head=head,
        read_chunks=read_chunks,
        column_aliases=header.find_column_aliases(names, schema.names),
        has_types=True,
        categorical_columns=frozenset(
            name
            for name, field_name in zip(names, schema.names, strict=True)
            if pandas_types.get(field_name) == "categorical"
        ),
    )
