"""Typed cells (lists, decimals, timestamps, ...) are encoded identically from a DataFrame, Parquet and JSON."""

import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pipeline.errors import InputError
from tests.data.support import (
    build_frame_with_target,
    encode_file,
    encode_frame,
    fit_features,
    read_table,
    round_trip_json,
)
from tests.support import build_data_request

TIMESTAMPS = pd.date_range("2024-01-01", periods=8, freq="756h")
# Each case's expected column kind, and its cells.
TYPED_COLUMNS = {
    "lists": ("category", [["a", "b c"], ["b c", "a"], ["it's"], [], None]),
    "numeric lists": ("category", [[1, 2], [3, None], [0.1234567890123]]),
    "date lists": ("category", [[datetime.date(2024, 1, day)] for day in (1, 2)]),
    "tuples": ("category", [(1, 2), (2, 1)]),
    "dicts": ("category", [{"b": 1, "a": "x"}, {"a": "y"}, {"a": "x", "b": 2}]),
    "decimals": ("number", [Decimal("1.500"), Decimal("1E+3"), None]),
    "integer decimals": ("number", [Decimal(3), Decimal(40)]),
    "dates": ("date", [*TIMESTAMPS.date, None]),
    "timezone-aware timestamps": ("date", TIMESTAMPS.tz_localize("Asia/Tokyo")),
    "categorical timestamps": ("category", pd.Categorical(TIMESTAMPS)),
    "times": ("clock", [datetime.time(hour, 5, 7) for hour in range(8)]),
    "timedeltas": ("duration", pd.to_timedelta([8507, 0, -5.5, 90_000, None], "s")),
    "integer days": ("duration", [datetime.timedelta(days) for days in (1, 2, -3)]),
    "categorical integers": ("category", pd.Categorical([3, 1, 2])),
    "digit strings": ("category", ["01234", "99999"]),
}


def read_frame(frame, directory):
    """Return the `RawDataset` of `frame` passed as `data=` to the Python API, with a store below `directory`."""
    data = build_data_request([{"store.dir": directory / "runs"}], frame, "y").compose_config().data
    return read_table(Path(data.path), types=data.types)


@pytest.mark.parametrize("name", TYPED_COLUMNS)
def test_typed_column_is_encoded_identically_from_every_input_format(tmp_path, name):
    (kind, cells), path = TYPED_COLUMNS[name], tmp_path / "table.parquet"
    frame = build_frame_with_target(cell=cells)
    raw_dataset = read_table(path, frame)
    features = fit_features(raw_dataset)
    assert features == fit_features(read_frame(frame, tmp_path))
    assert features.columns[0].kind == kind
    assert raw_dataset.x["cell"].nunique() == pd.Series(cells).notna().sum()

    expected = features.encode_rows(raw_dataset.x)
    np.testing.assert_allclose(encode_file(features, path), expected, atol=1e-5)
    for input_frame in (
        frame,
        pd.read_parquet(path),
        round_trip_json(frame),
        round_trip_json(frame, date_format="iso"),
    ):
        np.testing.assert_allclose(encode_frame(features, input_frame), expected, atol=1e-5)
    encode_frame(features, features.build_example())


@pytest.mark.parametrize("name", ["lists", "tuples", "dicts"])
def test_container_reprs_in_csv_are_encoded_like_the_containers(tmp_path, name):
    frame, csv_path = build_frame_with_target(cell=TYPED_COLUMNS[name][1]), tmp_path / "table.csv"
    frame.to_parquet(tmp_path / "table.parquet")
    raw_dataset = read_table(csv_path, frame)
    features = fit_features(raw_dataset)
    pd.read_parquet(tmp_path / "table.parquet").to_csv(csv_path, index=False)  # as NumPy prints arrays
    for path in (csv_path, tmp_path / "table.parquet"):
        np.testing.assert_array_equal(encode_file(features, path), features.encode_rows(raw_dataset.x))


@pytest.mark.parametrize("cells", [pd.cut([1, 2, 3], 3), pd.Categorical(pd.to_timedelta([24, 1], "h"))])
def test_categorical_intervals_and_timedeltas_match_their_json(tmp_path, cells):
    frame = build_frame_with_target(band=cells)
    raw_dataset = read_frame(frame, tmp_path)
    features = fit_features(raw_dataset)
    np.testing.assert_array_equal(encode_frame(features, round_trip_json(frame)), features.encode_rows(raw_dataset.x))


def test_set_cell_is_rejected_with_its_row_and_column(tmp_path):
    with pytest.raises(InputError, match=r"row 1, column tags: .* is a set"):
        read_frame(build_frame_with_target(tags=[{"a"}, {"b"}]), tmp_path)


def test_reader_2_encodes_parquet_lists_identically_in_training_and_prediction(tmp_path):
    path = tmp_path / "table.parquet"
    raw_dataset = read_table(path, build_frame_with_target(tags=[["a", "b"], ["c"]]), reader=2)
    features = fit_features(raw_dataset)
    np.testing.assert_array_equal(encode_file(features, path), features.encode_rows(raw_dataset.x))
