"""The rules for `auto`, and the rejection of configs that cannot work on the data."""

import numpy as np
import pandas as pd
import pytest

from pipeline.errors import InputError
from tests.support import USER_CONF_DIRECTORY, prepare_config_and_dataset
from tests.training.support import execute_test_run, write_synthetic_arrays, write_table


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["data.folds=3"], (True, 0.1)),
        (["data.folds=1"], (False, 0)),
        (["data.folds=3", "train.calibrate=false"], (False, 0)),
        (["data.folds=3", "data.class_weights=true"], (False, 0)),
        (["data.folds=3", "model.loss=mse"], (False, 0)),
        (["data.val_fraction=0", "train.calibrate=true"], (False, 0)),
    ],
)
def test_label_smoothing_is_enabled_only_with_calibration(module_store, overrides, expected):
    config, _ = prepare_config_and_dataset(module_store, *overrides)
    assert (config.train.calibrate, config.model.label_smoothing) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.head=softmax", "predicts one class"),
        ("model.loss=cross_entropy", "needs probabilities"),
        ("model.head=sigmoid", r"within \[0, 1\]"),
        ("model.head=tanh", r"within \[-1, 1\]"),
        ("model.label_smoothing=0.1", "needs classes"),
    ],
)
def test_head_or_loss_that_cannot_fit_a_regression_target_is_rejected(module_store, override, message):
    with pytest.raises(InputError, match=message):
        prepare_config_and_dataset(module_store, *write_synthetic_arrays(module_store, lambda x: x[:, 0]), override)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.weight=w", "row 9, column w: '-1.0'.* weight"),
        ("model.loss=poisson", "Set data.task=regression"),
        ("data.transform=log", "data.task=regression"),
        ("data.val_fraction=0.4", "data.val_fraction=auto"),
        ("train.metric=user_models.not_a_number", "not_a_number returned nan"),
    ],
)
def test_invalid_config_error_names_its_cause(tmp_path, monkeypatch, stub_trainer, override, message):
    monkeypatch.syspath_prepend(USER_CONF_DIRECTORY)
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"x": generator.normal(size=200), "w": generator.random(200), "y": generator.integers(0, 3, 200)}
    )
    frame.loc[7, "w"] = -1
    with pytest.raises(InputError, match=message):
        execute_test_run(tmp_path, *write_table(tmp_path, frame), override)
