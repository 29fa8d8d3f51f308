"""A small table with numeric, categorical and date columns, and preparing variants of it for training."""

import functools

import numpy as np
import pandas as pd

from pipeline.config.compose import ConfigRequest
from pipeline.config.schema import TableDataConfig
from pipeline.run import load_data
from pipeline.store.store import Store
from tests.support import load_split_array

ROW_COUNT = 120
SPLITS = ("train", "val", "test")


def _build_customers():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "income": generator.normal(3000, 900, ROW_COUNT).round(2),
            "visits": generator.integers(0, 9, ROW_COUNT),
            "région": generator.choice(["Nord", "Süd", "East, far"], ROW_COUNT),
            "joined": pd.Timestamp("2023-01-01") + pd.to_timedelta(generator.integers(0, 700, ROW_COUNT), "D"),
            "churned": generator.choice(["Yes", "No"], ROW_COUNT),
        }
    )
    frame.loc[[3, 50, 51, 90], "income"] = np.nan
    return frame


CUSTOMERS = _build_customers()
CLEAN = CUSTOMERS.to_csv(index=False)
NARROW_CUSTOMERS = CUSTOMERS.drop(columns=["région", "joined"])  # numeric features only, which are faster to parse


@functools.cache
def _compose_default_options():
    request = ConfigRequest.from_overrides(["data=table", "data.folds=1", "model=dense"])
    return request.compose_config().data.model_dump()


def prepare_table(directory, content, *, filename="table.csv", target="churned", **overrides):
    """Write `content` to `filename` in `directory`, and return its prepared `Dataset`, with one validation split.

    `content` is text, bytes, a frame to save as CSV, or a function that writes a path. `overrides` are `data` keys.
    """
    path = directory / filename
    if isinstance(content, pd.DataFrame):
        content.to_csv(path, index=False)
    elif callable(content):
        content(path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    data = TableDataConfig(**_compose_default_options() | {"path": str(path), "target": target} | overrides)
    return load_data(data, Store.open(directory, create_missing=True)).dataset


def assert_datasets_equal(actual, expected):
    """Assert that two prepared data sets have the same classes, and the same inputs and targets in every split."""
    assert actual.info.target.classes == expected.info.target.classes
    for name in "xy":
        for split in SPLITS:
            np.testing.assert_allclose(
                load_split_array(actual, name, split), load_split_array(expected, name, split), atol=1e-6
            )
