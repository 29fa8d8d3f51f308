"""Ranking by a custom metric, or by a metric with a tuned decision threshold."""

import numpy as np
import pytest

import pipeline
from pipeline.errors import InputError

pytestmark = pytest.mark.usefixtures("stub_trainer")


def test_editing_a_module_that_the_metric_imports_starts_a_new_sweep(store, tmp_path):
    (tmp_path / "prices.py").write_text("GAIN = 1\n")
    (tmp_path / "profit.py").write_text("import prices\n\ndef compute(y, p):\n    return prices.GAIN\n")
    location = (f"store.dir={store}", "launcher.workers=1")  # not inline, which imports each module only once
    overrides = ("sweep.metric=profit.compute", "sweep.trials=1", "train.stop_epoch=1", "data.folds=1", *location)
    original = pipeline.sweep(*overrides, config_dir=tmp_path, quiet=True)
    (tmp_path / "prices.py").write_text("GAIN = 25\n")
    with pytest.raises(InputError, match="has changed since the sweep started"):
        pipeline.confirm(original.sweep, *location, config_dir=tmp_path, trust_code=True, quiet=True)
    edited = pipeline.sweep(*overrides, config_dir=tmp_path, quiet=True)
    scores = [result.best.metrics["final/val_profit.compute"] for result in (original, edited)]
    assert scores == pytest.approx([1, 25])


def test_refit_without_validation_rows_keeps_the_tuned_threshold(store):
    rng, location = np.random.default_rng(0), (f"store.dir={store}", "launcher=inline")
    x = rng.normal(size=(400, 3))
    y = (x[:, 0] + rng.normal(size=400) > 1).astype(int)
    overrides = ("train.metric=f1", "data.folds=1", "train.stop_epoch=2")
    run = pipeline.train(*overrides, *location, data=x, target=y, quiet=True)
    refit = pipeline.refit(run.run_id, *location, quiet=True)
    assert "final/val_f1" not in refit.metrics
    assert pipeline.load_model(refit.run_id, location[0]).target.threshold == run.metrics["final/threshold"]
