"""Findings on learning curves, layers and confusion matrices."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support

from pipeline.config.compose import ConfigRequest
from pipeline.config.schema import CustomModelConfig, ModelConfig
from pipeline.evaluation.diagnosis import diagnose_fit, get_confusion_findings, get_fit_findings, get_layer_findings
from pipeline.evaluation.result import ConfusionMatrix, LayerStats

EPOCHS = np.arange(21)
OVERFITTING_LOSSES = 0.3 + 0.002 * (EPOCHS - 7) ** 2
FALLING_LOSSES = 2 * 0.9**EPOCHS


@pytest.fixture(scope="module")
def config():
    return ConfigRequest.from_overrides([]).compose_config().to_run_config()


def build_curves(held_out_losses, split="val"):
    return {"train/loss": (2 * 0.7**EPOCHS).tolist(), f"{split}/loss": list(held_out_losses)}


def test_overfit_epoch_is_validation_loss_minimum(config):
    curves = build_curves(OVERFITTING_LOSSES)
    assert diagnose_fit(curves).overfit_epoch == 7
    assert "train.stop_epoch=7" in get_fit_findings(config, curves)[0]


@given(st.integers(0, 10_000))
def test_noise_on_falling_or_flat_loss_is_not_overfitting(seed):
    noise = np.random.default_rng(seed).normal(1, 0.02, 21)
    assert diagnose_fit(build_curves((0.3 + 0.6**EPOCHS) * noise)).overfit_epoch is None


def test_falling_loss_suggests_twice_the_epochs(config):
    assert "train.stop_epoch=40" in get_fit_findings(config, build_curves(FALLING_LOSSES))[0]


@pytest.mark.parametrize(("stop_epoch", "is_suggested"), [(20, True), (50, False)])
def test_more_epochs_are_not_suggested_for_truncated_schedule(config, stop_epoch, is_suggested):
    config = config.replace_keys(train={"stop_epoch": stop_epoch, "shortened": [[2, 10], [5, 20]]})
    findings = get_fit_findings(config, build_curves(FALLING_LOSSES))
    assert any("still falling" in finding for finding in findings) == is_suggested


def test_stop_epoch_is_never_suggested_from_test_loss(config):
    (finding,) = get_fit_findings(config, build_curves(OVERFITTING_LOSSES, "test"))
    assert "test loss" in finding
    assert "stop_epoch" not in finding


@pytest.mark.parametrize("is_custom", [False, True])
def test_dropout_and_batch_norm_are_suggested_only_for_builtin_model(config, is_custom):
    if is_custom:
        common_values = config.model.model_dump(include=set(ModelConfig.model_fields))
        model = CustomModelConfig(**common_values, _target_="models.build", source_sha256="", depth=2, dropout=0)
        config = config.model_copy(update={"model": model})
    (fit_finding,) = get_fit_findings(config, build_curves(OVERFITTING_LOSSES))
    (layer_finding,) = get_layer_findings(config, [LayerStats(name="hidden", gradient_norm=1, saturated_fraction=0.9)])
    assert ("model.dropout=" in fit_finding) == ("model.batch_norm=true" in layer_finding) == (not is_custom)


def test_confusion_matrix_summarizes_known_errors():
    errors = [divmod(pair, 10) for pair in (19, 32, 35, 38, 38, 40, 41, 59, 68, 78, 81, 82, 85, 86, 94, 95, 98)]
    y_true, y_pred = np.array(errors + [(index % 10, index % 10) for index in range(359 - 17)]).T
    matrix = ConfusionMatrix.from_predictions(y_true, y_pred, list("0123456789"))
    assert get_confusion_findings(matrix, "test") == [
        "17 of 359 test rows are misclassified (accuracy 95.26%). Most misclassified class: 3, 8 (4 rows each). "
        "Class with the most false positives: 8 (5 rows). Most frequent confusion, true→predicted: 3→8 (2 rows)."
    ]
    precision, recall, *_ = precision_recall_fscore_support(y_true, y_pred, average=None)
    assert [stats.precision for stats in matrix.classes] == pytest.approx(precision)
    assert [stats.recall for stats in matrix.classes] == pytest.approx(recall)
