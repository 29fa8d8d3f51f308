"""scikit-learn estimators whose `fit` runs a hyperparameter sweep.

Pickles store the names `_PackedModel`, `archive`, `model_`, `_more` and `_uses_tuned_decision`, so those are fixed.
"""

import functools
import tempfile
import warnings
import zipfile
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from pipeline import api
from pipeline.config.overrides import to_override_arguments
from pipeline.config.tree import flatten_tree
from pipeline.errors import InputError
from pipeline.evaluation.result import Evaluation
from pipeline.pickle_migrations import register_moved_classes
from pipeline.serving.predictor import Predictor, list_model_files
from pipeline.serving.table import TableFeatures

_TARGET_COLUMN, _WEIGHT_COLUMN = "target", "sample_weight"
_DECISION_METRICS = ("f1", "balanced_accuracy")  # their optimal prediction is not always the most probable class

register_moved_classes()


class _PackedModel:
    """The model files of `run_directory` as an in-memory ZIP archive, so that a pickled estimator needs no store."""

    def __init__(self, run_directory: Path) -> None:
        with zipfile.ZipFile(buffer := BytesIO(), "w") as archive:
            for path in list_model_files(run_directory):
                archive.write(path, path.relative_to(run_directory))
        self.archive = buffer.getvalue()

    @functools.cached_property
    def predictor(self) -> Predictor:
        """Extract the archive to a temporary directory that lives as long as this object, and load the model."""
        self._directory = tempfile.TemporaryDirectory()
        zipfile.ZipFile(BytesIO(self.archive)).extractall(self._directory.name)
        return Predictor(Path(self._directory.name))

    def __getstate__(self) -> dict[str, bytes]:
        return {"archive": self.archive}


class _SweepEstimator(BaseEstimator):
    """The parameters, fitting and prediction that `SweepClassifier` and `SweepRegressor` have in common."""

    _task: str  # the value of data.task

    def __init__(
        self,
        trials: int | None = None,
        *,
        refit: bool = True,
        settings: Mapping[str, Any] | None = None,
        **overrides: Any,
    ) -> None:
        self.trials, self.refit, self.settings = trials, refit, settings
        self._more = overrides

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments, including keyword overrides. `deep` has no effect."""
        return {"trials": self.trials, "refit": self.refit, "settings": self.settings, **self._more}

    def set_params(self, **params: Any) -> Self:
        """Set constructor arguments. Any other name in `params`, such as `model__width`, is a config override."""
        for name, value in params.items():
            if name in ("trials", "refit", "settings"):
                setattr(self, name, value)
            else:
                self._more = self._more | {name: value}
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _collect_overrides(self) -> dict[str, Any]:
        """Return `settings` and the keyword overrides, which take precedence, by dotted config key."""
        keyword_overrides = {name.replace("__", "."): value for name, value in self._more.items()}
        return flatten_tree(dict(self.settings or {})) | keyword_overrides

    def _fit_sweep(self, X: Any, y: np.ndarray, sample_weight: Any) -> None:
        """Run the sweep and any refit, and set `result_`, `run_id_` and `model_`. Invalid input raises `ValueError`."""
        frame = self._validate_features(X, reset=True)
        check_consistent_length(frame, y)
        if len(frame) < 2:
            raise ValueError(f"A sweep needs more than {len(frame)} sample(s).")
        if reserved_names := {_TARGET_COLUMN, _WEIGHT_COLUMN} & set(frame.columns):
            raise ValueError(f"X has a column named {reserved_names.pop()}, which is reserved. Rename it.")
        defaults: dict[str, Any] = {"data.task": self._task, **({"sweep.trials": self.trials} if self.trials else {})}
        if sample_weight is not None:
            weights = column_or_1d(check_array(sample_weight, ensure_2d=False, input_name=_WEIGHT_COLUMN))
            check_consistent_length(frame, weights)
            if not weights.any():
                raise ValueError("Sample weights must not all be zero.")
            frame, defaults = frame.assign(**{_WEIGHT_COLUMN: weights}), defaults | {"data.weight": _WEIGHT_COLUMN}
        user_overrides = self._collect_overrides()
        input_names = [name for name in frame.columns if name != _WEIGHT_COLUMN]
        feature_names = _exclude_configured_columns(input_names, user_overrides)
        if not isinstance(X, pd.DataFrame):
            weighted_rows = frame if sample_weight is None else frame[frame[_WEIGHT_COLUMN] > 0]
            index_like_names = [name for name in feature_names if _resembles_index(weighted_rows[name])]
            defaults |= {f"data.types.{name}": "number" for name in index_like_names}
            defaults["data.allow_leak"] = True  # data leakage in an array is only a warning, as for data=npz
        overrides = defaults | user_overrides
        store_arguments = _select_override_arguments(overrides, "store.")
        launcher_arguments = _select_override_arguments(overrides, "launcher")
        try:
            data = frame.assign(**{_TARGET_COLUMN: y})
            self.result_ = api.sweep(overrides, data=data, target=_TARGET_COLUMN, quiet=True)
            self.run_id_ = self.result_.best.run_id
            if self.refit:
                refit_run = api.refit(self.run_id_, *store_arguments, *launcher_arguments, trust_code=True, quiet=True)
                self.run_id_ = refit_run.run_id
            run_directory = api.load_model(self.run_id_, *store_arguments, trust_code=True).directory
        except InputError as error:
            raise ValueError(str(error)) from error
        self.model_ = _PackedModel(run_directory)
        _warn_about_unused_columns(feature_names, self.model_.predictor)
        for message in Evaluation.from_directory(self.result_.best.folder).leakage_warnings:
            warnings.warn(message, stacklevel=3)

    def _validate_features(self, X: Any, reset: bool) -> pd.DataFrame:
        """Return `X` as a DataFrame with named columns. If `reset`, record its features; otherwise check them.

        A DataFrame keeps its dtypes, so it may contain text and dates. Any other input is converted to float64.
        """
        if isinstance(X, pd.DataFrame):
            validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            X = pd.DataFrame(validate_data(self, X, reset=reset, dtype=np.float64, ensure_all_finite="allow-nan"))
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(self.n_features_in_)])
        return X.set_axis(names, axis=1).reset_index(drop=True)

    def _predict_frame(self, X: Any) -> pd.DataFrame:
        """Return the result of `Predictor.predict` for `X`. Invalid input raises `ValueError`."""
        check_is_fitted(self)
        frame = self._validate_features(X, reset=False)
        try:
            return self.model_.predictor.predict(frame)
        except InputError as error:
            raise ValueError(str(error)) from error


class SweepClassifier(ClassifierMixin, _SweepEstimator):
    """A classifier that runs a hyperparameter sweep in `fit`, and predicts with the winning model.

    Args:
        trials: The number of trials. None uses the default for tables.
        refit: Retrain the winner on all rows, since the sweep holds out a fifth of them as its test split.
        settings: A mapping of config overrides, as `pipeline.sweep` accepts.
        overrides: Config overrides as keywords, with two underscores for a dot: `model__width=64`.

    Attributes:
        classes_: The class labels, in the order of `predict_proba`'s columns.
        result_: The result of `pipeline.sweep`. Its test scores are from before the refit.
        run_id_: The id of the run whose model makes the predictions.

    Example:
        >>> X, y = sklearn.datasets.load_iris(return_X_y=True)
        >>> pipeline.SweepClassifier(trials=1, refit=False).fit(X, y).score(X, y) > 0.9
        True
    """

    _task = "classification"
    _uses_tuned_decision = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Run the sweep on `X`, a DataFrame or a numeric array, and the labels `y`. `sample_weight` is per row."""
        y = _validate_target(self, y, dtype=None)
        check_classification_targets(y)
        # Train on class indices, so that the table reader cannot merge two similar labels.
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        self._fit_sweep(X, class_indices, sample_weight)
        self._uses_tuned_decision = self._collect_overrides().get("sweep.metric") in _DECISION_METRICS
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the class probabilities for `X`, with shape (rows, classes) in the order of `classes_`."""
        predictions = self._predict_frame(X)  # a class whose rows all had a weight of 0 has no column
        names = [f"probability_{index}" for index in range(len(self.classes_))]
        probabilities = predictions.reindex(columns=names, fill_value=0).to_numpy(np.float64)
        return probabilities / probabilities.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class for each row of `X`, as scikit-learn expects.

        If `sweep.metric` was set to `f1` or `balanced_accuracy`, apply the decision rule that the sweep scored instead.
        """
        if self._uses_tuned_decision:
            return self.classes_[self._predict_frame(X)["prediction"].to_numpy(int)]
        class_indices = self.predict_proba(X).argmax(1)  # first, so that an unfitted estimator raises NotFittedError
        return self.classes_[class_indices]


class SweepRegressor(RegressorMixin, _SweepEstimator):
    """A regressor for one numeric target, with the arguments of `SweepClassifier`, and its `result_` and `run_id_`.

    Example:
        >>> X, y = sklearn.datasets.load_diabetes(return_X_y=True)
        >>> pipeline.SweepRegressor(trials=1, refit=False).fit(X, y).predict(X).shape
        (442,)
    """

    _task = "regression"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Run the sweep on `X`, a DataFrame or a numeric array, and the targets `y`. `sample_weight` is per row."""
        self._fit_sweep(X, _validate_target(self, y, dtype=np.float64), sample_weight)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted target for each row of `X`."""
        return self._predict_frame(X)["prediction"].to_numpy()


def _validate_target(estimator: _SweepEstimator, y: Any, dtype: Any) -> np.ndarray:
    """Return `y` as a 1-D array of `dtype`, or of its current dtype if None. Raises `ValueError` if it is invalid."""
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    return column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)


def _select_override_arguments(overrides: dict[str, Any], prefix: str) -> list[str]:
    """Return the `overrides` whose key starts with `prefix`, as `key=value` arguments."""
    return to_override_arguments({key: value for key, value in overrides.items() if key.startswith(prefix)})


def _exclude_configured_columns(names: list[str], overrides: dict[str, Any]) -> list[str]:
    """Return `names` without the columns that `overrides` drop or assign another role, by name or by index."""
    values = (overrides.get(f"data.{key}") for key in ("drop", "group", "time", "weight"))
    configured = {str(name) for value in values if value is not None for name in np.ravel(value)}
    return [name for index, name in enumerate(names) if not {name, str(index)} & configured]


def _resembles_index(values: pd.Series) -> bool:
    """Return whether the table reader could mistake `values` for row numbers: integers, most of them distinct."""
    return bool((values.dropna() % 1 == 0).all()) and values.nunique() > len(values) / 2


def _warn_about_unused_columns(names: list[str], predictor: Predictor) -> None:
    """Warn, at the caller of `fit`, about the columns in `names` that are not inputs of `predictor`."""
    assert isinstance(predictor.features, TableFeatures)
    used_names = {alias for column in predictor.features.columns for alias in (column.name, *column.aliases)}
    if unused_names := [name for name in names if name not in used_names]:
        warnings.warn(
            f"The model does not use the column(s) {', '.join(unused_names)} of X: constants, ids, row numbers and "
            f"free text are excluded. To use one, set data.types.{unused_names[0]} to number or category.",
            stacklevel=4,
        )
