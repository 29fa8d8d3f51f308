"""The `train` keys with which a refit repeats what a run selected on its validation rows."""

import pytest

from pipeline.config.compose import ConfigRequest
from pipeline.models.refit import get_refit_overrides


@pytest.mark.parametrize("selection_override", ["train.patience=3", "train.keep=best"])
def test_refit_stops_at_the_selected_epoch(selection_override):
    config = ConfigRequest.from_overrides(["train.stop_epoch=200", selection_override]).compose_config()
    overrides = get_refit_overrides(config.to_run_config(), {"final/epoch": 7.0})
    assert (overrides["stop_epoch"], overrides["patience"], overrides["keep"]) == (7, None, "last")
