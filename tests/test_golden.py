"""Hashes and keys that stored sweeps and prepared data depend on. A change to one needs a migration."""

import json

import numpy as np
import pandas as pd
import pytest

from pipeline.config.compose import ConfigRequest
from pipeline.config.search_space import compose_sweep
from pipeline.run import load_data
from pipeline.search.sweep_spec import SweepSpec
from pipeline.store.store import Store
from pipeline.system.files import hash_json

TABLE = ("data=table", "data.path=table.csv")
# Overrides, sweep name, prepared directory, and the hash of the structure of its data.json.
CASES = [
    ((), "digits-ebd80aae", "digits-d8b337c02379bae8", "36ed3dc0365e2736"),
    (
        ("data.folds=1", "optimizer=sgd", "sweep.sampler=random"),
        "digits-639c8f0f",
        "digits-e6a28d21469043db",
        "52327b0e26430731",
    ),
    (("sweep=wide", "augment=digits"), "digits-f2ea24cb", "digits-d8b337c02379bae8", "36ed3dc0365e2736"),
    ((*TABLE, "data.target=label"), "table-b0c46cd1", "table-641bb8ab6bceaa14", "a8bcfbc15d454816"),
    (
        (*TABLE, "data.target=price", "model=dense", "sweep.metric=mae"),
        "table-76ef6076",
        "table-5b38a02e831ab845",
        "9d972d93433b9faf",
    ),
]


@pytest.fixture(autouse=True)
def table_file(tmp_path, monkeypatch):
    """A table of integer formulas, so that its bytes do not depend on a random generator."""
    monkeypatch.chdir(tmp_path)
    index = np.arange(400)
    columns = {
        "weight": [f"{value} kg" if value % 9 else "" for value in index * 37 % 101],
        "color": np.array(["red", "green", "blue"])[index * index % 7 % 3],
        "day": (pd.Timestamp("2024-01-01") + pd.to_timedelta(index * 53 % 700, "D")).strftime("%Y-%m-%d"),
        "price": index**3 % 499 / 4,
        "label": np.where(index**3 % 11 < 3, "yes", "no"),
    }
    pd.DataFrame(columns).to_csv("table.csv", index=False)


@pytest.mark.parametrize(("overrides", "sweep_name", "directory_name", "structure_hash"), CASES)
def test_sweep_names_and_prepared_data_keep_their_hashes(
    tmp_path, overrides, sweep_name, directory_name, structure_hash
):
    config, space = compose_sweep(ConfigRequest.from_overrides(list(overrides)))
    prepared = load_data(config.data, Store.open(tmp_path / "runs", create_missing=True))
    spec = SweepSpec.from_config(
        config.model_copy(update={"data": prepared.data_config}), space, prepared.dataset.info, []
    )
    # Floats are dropped, since their last bits depend on the processor.
    structure = json.loads((prepared.dataset.directory / "data.json").read_text(), parse_float=lambda _: None)
    actual = spec.name, prepared.dataset.directory.name, hash_json(structure)[:16]
    assert actual == (sweep_name, directory_name, structure_hash)
