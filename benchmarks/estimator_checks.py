"""Run scikit-learn's estimator checks on both estimators. Each fit is a sweep, which is too slow for the test suite.

usage: python -m benchmarks.estimator_checks [SweepClassifier | SweepRegressor] [CHECK ...]
"""

import collections
import functools
import sys
import tempfile

from sklearn.utils.estimator_checks import estimator_checks_generator

import pipeline

EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "Repeating a row changes the split and the batches.",
    "check_array_api_input": "scikit-learn skips it, unless SCIPY_ARRAY_API is set.",
}


def generate_checks(estimator_name, store_directory):
    """Yield the name of each check on the class `estimator_name`, and a function without arguments that runs it.

    The estimator runs one trial in `store_directory`, which trains long enough to pass the checks on scores.
    """
    overrides = {
        "store.dir": store_directory,
        "data.folds": 2,
        "sweep.ensemble": 1,
        "model.width": 32,
        "train.batch_size": 16,
        "data.allow_leak": True,
    }
    estimator = getattr(pipeline, estimator_name)(1, refit=False, settings=overrides)
    for instance, check in estimator_checks_generator(estimator):
        yield check.func.__name__, functools.partial(check, instance)


def main():
    selected_checks = [argument for argument in sys.argv[1:] if argument.startswith("check")]
    estimator_names = [argument for argument in sys.argv[1:] if argument not in selected_checks]
    outcome_counts = collections.Counter()
    with tempfile.TemporaryDirectory() as store_directory:
        for estimator_name in estimator_names or ["SweepClassifier", "SweepRegressor"]:
            for check_name, run_check in generate_checks(estimator_name, store_directory):
                if selected_checks and check_name not in selected_checks:
                    continue
                try:
                    run_check()
                    outcome_counts["passed"] += 1
                except Exception as error:
                    outcome_counts["xfailed" if check_name in EXPECTED_FAILURES else "failed"] += 1
                    reason = EXPECTED_FAILURES.get(check_name) or f"FAILED {error!r:.300} {error.__cause__!r:.200}"
                    print(estimator_name, check_name, reason, flush=True)
    print(dict(outcome_counts))
    sys.exit(bool(outcome_counts["failed"]))


if __name__ == "__main__":
    main()
