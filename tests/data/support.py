"""Reading and fitting a table without a store, and encoding its rows through each prediction interface."""

import functools
import json
import warnings

import numpy as np
import pandas as pd

from pipeline.config.compose import ConfigRequest
from pipeline.config.schema import TableDataConfig
from pipeline.data.readers import table, table_inputs
from pipeline.serving.row_encoder import RowEncoder
from pipeline.serving.table import TableFeatures

ROW_COUNT = 60


@functools.cache
def get_default_table_options():
    """Return the `data` section of `data=table data.target=y` as a shared dict. Do not modify it."""
    return ConfigRequest.from_overrides(["data=table", "data.target=y"]).compose_config().data.model_dump()


def build_table_config(**overrides):
    return TableDataConfig(**get_default_table_options() | overrides)


def build_frame_with_target(**columns):
    """Return a frame of `columns`, each repeated to ROW_COUNT rows, with the feature `size` and the target `y`."""
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({name: pd.Series(cells) for name, cells in columns.items()})
    frame = frame.iloc[np.arange(max(ROW_COUNT, len(frame))) % len(frame)].reset_index(drop=True)
    return frame.assign(size=generator.integers(1, 30, len(frame)), y=generator.integers(1, 900, len(frame)))


def read_table(path, frame=None, **overrides):
    """Write `frame`, unless None, in the format of the suffix of `path`, and return the file's `RawDataset`."""
    if frame is not None and path.suffix == ".parquet":
        frame.to_parquet(path)
    elif frame is not None:
        frame.to_csv(path, index=False, sep={".csv": ",", ".tsv": "\t", ".psv": "|"}[path.suffix])
    return table.read_table_dataset(build_table_config(**overrides), [path])


def fit_features(source):
    """Return the preprocessing fitted on all rows of the `RawDataset` `source`, after a round trip through JSON."""
    features = source.table_features.fit(source.x, np.arange(len(source.x)), "auto")
    return TableFeatures.model_validate_json(features.model_dump_json())


def parse_cells(source, cells):
    """Return `cells` as the first column of `source` parses them at prediction."""
    column = fit_features(source).columns[0]
    return column.parse_cells(pd.Series(cells, name=column.name), source.table_features.decimal)


def convert_to_days(timestamps):
    """Return each of `timestamps` in days since 1970-01-01."""
    return [(pd.Timestamp(timestamp) - pd.Timestamp(0)) / pd.Timedelta(days=1) for timestamp in timestamps]


def encode_frame(features, frame):
    """Return the encoded rows of `frame`, and assert that `RowEncoder` encodes the first three identically."""
    encoded, row_encoder = features.encode_rows(features.parse_rows(frame, features.decimal)), RowEncoder(features)
    for index in range(min(3, len(frame))):
        np.testing.assert_allclose(row_encoder.encode_row(frame[index : index + 1])[0], encoded[index], atol=1e-5)
    return encoded


def encode_file(features, path):
    """Return the encoded rows of the table at `path`, read as `predict` reads it."""
    chunks = table_inputs.read_table_chunks(path, features, ["y"], build_table_config(), lambda _: None, [])
    return np.concatenate([features.encode_rows(parsed) for parsed, _ in chunks])


def round_trip_json(frame, **options):
    """Return the frame that a server builds from the JSON of `frame`. `options` are passed to `to_json`."""
    with warnings.catch_warnings(action="ignore"):  # pandas deprecates its default of epoch milliseconds
        return pd.DataFrame(json.loads(frame.to_json(orient="records", **options)))
