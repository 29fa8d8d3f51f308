"""Baseline methods for tabular data. `split_table` and `compute_error` define the benchmark for every method.

lightgbm   30 Optuna trials, validated on a fifth of the training rows; then the mean of five folds with the best one
catboost   default hyperparameters, on all training rows
realmlp    the defaults of Holzmüller et al. (2024), configured for probabilities, with median imputation
"""

import importlib
import time

import numpy as np
import pandas as pd
from sklearn import metrics, model_selection

MAX_ROW_COUNT = 10_000  # per split, as for the medium-sized tables of Grinsztajn et al. (2022)


def split_table(table, target, task, seed=0):
    """Return training and test rows of `table` in the ratio 2:1, stratified by `target` unless `task` is regression."""
    strata = None if task == "regression" else table[target]
    train_rows, test_rows = model_selection.train_test_split(table, test_size=1 / 3, random_state=seed, stratify=strata)
    return train_rows[:MAX_ROW_COUNT], test_rows[:MAX_ROW_COUNT]


def compute_error(task, y_true, predictions):
    """Return TabArena's metric for `task`: RMSE (regression), 1 - ROC AUC (binary), or else the log loss.

    For classification, `predictions` has one column of probabilities per class, in sorted order.
    """
    if task == "regression":
        return metrics.root_mean_squared_error(y_true, predictions)
    if task == "binary":
        return 1 - metrics.roc_auc_score(y_true, predictions[:, 1])
    return metrics.log_loss(y_true, predictions / predictions.sum(1, keepdims=True), labels=sorted(set(y_true)))


def _compute_predictions(model, x, task):
    return model.predict(x) if task == "regression" else model.predict_proba(x)


def run_lightgbm(x, y, x_test, task, seed, thread_count):
    """Tune LightGBM on `x` and `y`, and return its predictions for `x_test`, averaged over five folds."""
    import lightgbm
    import optuna

    splitter_class = model_selection.KFold if task == "regression" else model_selection.StratifiedKFold
    folds = list(splitter_class(5, shuffle=True, random_state=seed).split(x, y))

    def fit_model(hyperparameters, fold):
        train_indices, val_indices = fold
        model = (lightgbm.LGBMRegressor if task == "regression" else lightgbm.LGBMClassifier)(
            n_estimators=1000, subsample_freq=1, n_jobs=thread_count, random_state=seed, verbose=-1, **hyperparameters
        )
        return model.fit(
            x.iloc[train_indices],
            y.iloc[train_indices],
            eval_set=[(x.iloc[val_indices], y.iloc[val_indices])],
            callbacks=[lightgbm.early_stopping(30, verbose=False)],
        )

    def evaluate_trial(trial):
        trial.suggest_float("learning_rate", 0.02, 0.15, log=True)
        trial.suggest_int("num_leaves", 4, 128, log=True)
        trial.suggest_int("min_child_samples", 2, 64, log=True)
        trial.suggest_float("colsample_bytree", 0.4, 1)
        trial.suggest_float("subsample", 0.7, 1)
        trial.suggest_float("reg_lambda", 1e-3, 10, log=True)
        trial.suggest_float("cat_smooth", 1, 100, log=True)
        trial.suggest_categorical("extra_trees", [False, True])
        model, val_indices = fit_model(trial.params, folds[0]), folds[0][1]
        return compute_error(task, y.iloc[val_indices], _compute_predictions(model, x.iloc[val_indices], task))

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(evaluate_trial, n_trials=30)
    return np.mean([_compute_predictions(fit_model(study.best_params, fold), x_test, task) for fold in folds], 0)


def run_catboost(x, y, x_test, task, seed, thread_count):
    """Fit CatBoost on `x` and `y`, and return its predictions for `x_test`."""
    import catboost

    model = (catboost.CatBoostRegressor if task == "regression" else catboost.CatBoostClassifier)(
        cat_features=list(x.select_dtypes("category")),
        thread_count=thread_count,
        random_seed=seed,
        verbose=0,
        allow_writing_files=False,
    )
    return _compute_predictions(model.fit(x, y), x_test, task)


def run_realmlp(x, y, x_test, task, seed, thread_count):
    """Fit RealMLP on `x` and `y`, and return its predictions for `x_test`."""
    import pytabkit

    options = {"device": "cpu", "n_threads": thread_count, "random_state": seed}
    if task == "regression":
        model = pytabkit.RealMLP_TD_Regressor(**options)
    else:
        model = pytabkit.RealMLP_TD_Classifier(val_metric_name="cross_entropy", use_ls=False, **options)
    float_dtypes = dict.fromkeys(x.select_dtypes(bool), float)  # it rejects Boolean columns mixed with categorical ones
    x, x_test = x.astype(float_dtypes), x_test.astype(float_dtypes)
    medians = x.median(numeric_only=True)
    return _compute_predictions(model.fit(x.fillna(medians), y), x_test.fillna(medians), task)


def evaluate_peer(peer, table, target, task, seed=0, thread_count=2):
    """Return the test error of the method named `peer` on `table`, and its CPU seconds excluding its import."""
    text_columns = [name for name in table if name != target and not pd.api.types.is_numeric_dtype(table[name])]
    table = table.assign(
        **{name: table[name].fillna("missing").astype(str).astype("category") for name in text_columns}
    )
    table.columns = ["y" if name == target else f"x{index}" for index, name in enumerate(table)]
    train_rows, test_rows = split_table(table, "y", task, seed)
    importlib.import_module({"realmlp": "pytabkit"}.get(peer, peer))
    run_peer = {"lightgbm": run_lightgbm, "catboost": run_catboost, "realmlp": run_realmlp}[peer]
    start_time = time.process_time()
    predictions = run_peer(
        train_rows.drop(columns="y"), train_rows["y"], test_rows.drop(columns="y"), task, seed, thread_count
    )
    error = compute_error(task, test_rows["y"], predictions)
    return {"error": error, "processor_seconds": time.process_time() - start_time}
