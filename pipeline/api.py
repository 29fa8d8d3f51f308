"""The public API. Each function takes config overrides as strings, `"sweep.trials=30"`, or as `{"sweep.trials": 30}`.

Unless `launcher=inline`, training runs in worker processes, so the caller's TensorFlow and random state are unchanged.
Every function raises `pipeline.errors.InputError` for an invalid override or invalid data, before any work, and its
base class `DensesweepError` if the work fails.
"""

from __future__ import annotations  # or inspect.signature would look for Predictor, which is imported late

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.orchestration.in_memory_inputs import OverrideArgument, build_request, open_request
from pipeline.orchestration.results import RerunResult, RunResult, SweepResult
from pipeline.workflows.confirm import confirm_sweep
from pipeline.workflows.export import export_model
from pipeline.workflows.predict import load_predictor
from pipeline.workflows.refit import refit_run
from pipeline.workflows.rerun import rerun_from_manifest
from pipeline.workflows.sweep import launch_sweep, load_sweep_result
from pipeline.workflows.train import train_single_run

if TYPE_CHECKING:
    from pipeline.serving.predictor import Predictor


def sweep(
    *overrides: OverrideArgument,
    data: Any = None,
    target: Any = None,
    config: str | Path | None = None,
    config_dir: str | Path | None = None,
    quiet: bool = False,
) -> SweepResult:
    """Run a hyperparameter search. Repeating the call resumes the sweep, and a larger `sweep.trials` extends it.

    Args:
        overrides: Config overrides: fixed values, and the choices or ranges of the search space.
        data: A pandas DataFrame, or an array with a row for each sample. It is copied into the store.
        target: A column's name, a list of names, or an array with a value for each row.
        config: A YAML config file. The overrides take precedence over it.
        config_dir: A directory with your config groups and custom model code.
        quiet: Show no progress on stderr.

    Returns:
        The winner, and a table of all trials.

    Raises:
        InputError: An override or the data is invalid.
        DensesweepError: No trial completed, or the ensemble failed. The same call retries the ensemble.

    Example:
        >>> result = pipeline.sweep({"sweep.trials": 3, "model.width": [16, 32]}, "data.folds=1", quiet=True)
        >>> len(result.trials), result.best.params["model.width"] in (16, 32)
        (3, True)
    """
    with open_request(overrides, data, target, config, config_dir) as request:
        return launch_sweep(request, quiet)


def train(
    *overrides: OverrideArgument,
    data: Any = None,
    target: Any = None,
    config: str | Path | None = None,
    config_dir: str | Path | None = None,
    quiet: bool = False,
) -> RunResult:
    """Train one network with fixed hyperparameters. If the same run was interrupted, it resumes from its checkpoint.

    Args:
        overrides: Config overrides, each with one value.
        data: A pandas DataFrame, or an array with a row for each sample. It is copied into the store.
        target: A column's name, a list of names, or an array with a value for each row.
        config: A YAML config file. The overrides take precedence over it.
        config_dir: A directory with your config groups and custom model code.
        quiet: Show no progress on stderr.

    Returns:
        The run's id, final metrics and diagnostic findings.

    Raises:
        InputError: An override or the data is invalid.
        DensesweepError: Training failed or diverged.

    Example:
        >>> pipeline.train("train.stop_epoch=10", quiet=True).metrics["final/test_accuracy"] > 0.9
        True
    """
    with open_request(overrides, data, target, config, config_dir) as request:
        return train_single_run(request, quiet)


def rerun(
    run: str | Path,
    *overrides: OverrideArgument,
    config_dir: str | Path | None = None,
    trust_code: bool = False,
    quiet: bool = False,
) -> RerunResult:
    """Reproduce a run or a sweep from its logged config alone, and compare the results with the original.

    Args:
        run: A run id or its prefix, a sweep's name, `"best"`, or the path of a logged config.yaml. The path of a
            sweep.yaml reruns that whole sweep.
        overrides: The location of the store or the data, or hyperparameters to change for a new run.
        config_dir: The directory with your custom model code.
        trust_code: Allow the custom model or metric that the logged config names to run.
        quiet: Show no progress on stderr.

    Returns:
        The new run, and how it differs from the original.

    Raises:
        InputError: There is no such run, it has not finished, or its data has changed.

    Example:
        >>> pipeline.rerun("best", quiet=True).identical
        True
    """
    with open_request(overrides, config_dir=config_dir) as request:
        return rerun_from_manifest(run, request, trust_code, quiet)


def refit(
    run: str = "best",
    *overrides: OverrideArgument,
    config_dir: str | Path | None = None,
    trust_code: bool = False,
    quiet: bool = False,
) -> RunResult:
    """Retrain a run on all rows, including the test rows. The new run therefore has no test score.

    Args:
        run: A run id or its prefix, a sweep's name, or `"best"` for the latest sweep's winner.
        overrides: The location of the store or the data.
        config_dir: The directory with your custom model code.
        trust_code: Allow the custom model or metric that the logged config names to run.
        quiet: Show no progress on stderr.

    Returns:
        The new run, whose id `load_model` and `export` take.

    Raises:
        InputError: There is no such run, it has not finished, or its data is missing.

    Example:
        >>> "final/test_loss" in pipeline.refit("best", quiet=True).metrics
        False
    """
    with open_request(overrides, config_dir=config_dir) as request:
        return refit_run(run, request, trust_code, quiet)


def load_sweep(name: str = "best", *overrides: OverrideArgument) -> SweepResult:
    """Return the result of a stored sweep. Nothing is trained.

    Args:
        name: A sweep's name, the id of the sweep or of one of its trials, or `"best"` for the latest sweep.
        overrides: The location of the store, such as `store.dir=runs`.

    Returns:
        What `sweep` returned.

    Raises:
        InputError: There is no such sweep, or it has not finished with a winner.

    Example:
        >>> len(pipeline.load_sweep("best").trials)
        3
    """
    return load_sweep_result(name, build_request(overrides))


def confirm(
    run: str = "best",
    *overrides: OverrideArgument,
    top: int = 5,
    repeats: int = 5,
    config_dir: str | Path | None = None,
    trust_code: bool = False,
    quiet: bool = False,
) -> SweepResult:
    """Retrain a sweep's best trials on new seeds and validation splits, to test if the winner's lead is significant.

    With `data.time`, only the seeds vary, since an earlier validation period would leave fewer rows to train on.

    Args:
        run: A sweep's name, the id of the sweep or of one of its trials, or `"best"` for the latest sweep.
        overrides: The launcher, or the location of the store or the data.
        top: The number of trials to retrain, starting with the best.
        repeats: The number of runs per trial, each with its own seed and validation split.
        config_dir: The directory with your custom model code.
        trust_code: Allow the custom model or metric that the sweep's config names to run.
        quiet: Show no progress on stderr.

    Returns:
        The sweep's result, whose `confirmation` holds the finalists' scores and the verdict.

    Raises:
        InputError: There is no such sweep, `top` is less than 1, or `repeats` is less than 2.
        DensesweepError: The sweep has no complete trial, or a run failed. The same call retries it.

    Example:
        >>> len(pipeline.confirm("best", top=1, repeats=2, quiet=True).confirmation.winner.scores)
        2
    """
    return confirm_sweep(run, build_request(overrides, config_dir=config_dir), top, repeats, trust_code, quiet)


def load_model(run: str = "best", *overrides: OverrideArgument, trust_code: bool = False) -> Predictor:
    """Load a run's network with its fitted preprocessing, for inference.

    Args:
        run: A run id or its prefix, a sweep's name, or `"best"` for the latest sweep's winner.
        overrides: The location of the store, such as `store.dir=runs`.
        trust_code: Allow the custom model code that is stored with the run to execute.

    Returns:
        A model whose `predict` takes raw rows, or arrays of any numeric type.

    Raises:
        InputError: There is no such run, or it has no model.

    Example:
        >>> list(pipeline.load_model("best").predict(numpy.zeros((2, 8, 8))))[:2]
        ['prediction', 'probability_0']
    """
    return load_predictor(run, build_request(overrides), trust_code)


def export(
    run: str = "best",
    *overrides: OverrideArgument,
    to: str | Path | None = None,
    register: str | None = None,
    trust_code: bool = False,
) -> str:
    """Export a run as an MLflow model that takes raw input. Give either `to` or `register`.

    Args:
        run: A run id or its prefix, a sweep's name, or `"best"` for the latest sweep's winner.
        overrides: The location of the store, such as `store.dir=runs`.
        to: A new or empty directory to write the model to.
        register: A name in MLflow's model registry.
        trust_code: Allow the custom model code that is stored with the run to execute, if ONNX conversion needs it.

    Returns:
        The model's URI, for `mlflow.pyfunc.load_model` or `mlflow models serve`.

    Raises:
        InputError: There is no such run, it has no model, or the directory is not empty.

    Example:
        >>> pipeline.export("best", register="digits")
        'models:/digits/1'
    """
    return export_model(run, build_request(overrides), to, register, trust_code)
