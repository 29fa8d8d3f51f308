"""The evaluation stage selects nothing on the test split."""

import numpy as np

from tests.training.support import execute_test_run


def test_tuned_threshold_is_independent_of_the_test_labels(stub_trainer, store, tmp_path):
    generator, thresholds = np.random.default_rng(0), []
    x = generator.normal(size=(400, 3))
    y = (x[:, 0] + generator.normal(size=400) > 0.5).astype(int)
    for name, y_test in {"original": y[300:], "inverted": 1 - y[300:]}.items():
        np.savez(path := tmp_path / f"{name}.npz", x_train=x[:300], y_train=y[:300], x_test=x[300:], y_test=y_test)
        run = execute_test_run(store, "data=npz", f"data.path={path}", "train.metric=f1", "train.stop_epoch=2")
        thresholds.append(run.record.metrics["final/threshold"])
    assert thresholds[0] == thresholds[1]
