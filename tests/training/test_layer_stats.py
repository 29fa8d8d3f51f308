"""The diagnosis of vanishing gradients, dead units and saturated units from a trained network's layer statistics."""

import pytest

from tests.training.support import execute_test_run


@pytest.mark.parametrize(
    ("overrides", "expected_problems"),
    [
        (["model.activation=sigmoid", "model.depth=8", "model.width=32", "optimizer=sgd"], {"vanishing"}),
        (["model.depth=2", "optimizer.learning_rate=0.3"], {"dead"}),
        (["model.activation=tanh", "optimizer.learning_rate=1"], {"saturated"}),
        (["model.depth=3"], set()),
    ],
)
def test_findings_name_exactly_the_layer_problem(module_store, overrides, expected_problems):
    findings = " ".join(execute_test_run(module_store, *overrides, "train.stop_epoch=5").record.findings)
    assert {problem for problem in ("vanishing", "dead", "saturated") if problem in findings} == expected_problems


def test_summary_lists_the_layers_of_stacked_folds(module_store):
    run_directory = execute_test_run(module_store, "data.folds=2", "train.stop_epoch=1").directory
    assert "hidden_1" in (run_directory / "summary.txt").read_text()
