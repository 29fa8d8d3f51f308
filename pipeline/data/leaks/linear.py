"""Detect a target that is an exact linear combination of any number of columns, such as a total."""

import numpy as np
import pandas as pd

from pipeline.data.leaks.rules import MIN_EVIDENCE_ROWS, is_quantitative_column

_MAX_INPUT_COUNT = 1000  # columns of the design matrix, after one-hot encoding
_TOLERANCE = 1e-5  # relative to the target's standard deviation; a file may hold float32 values


def find_linear_combination(frame: pd.DataFrame, y: np.ndarray) -> list[str]:
    """Return a minimal set of columns of `frame` of which `y` is a linear combination, or [] if there is none.

    A set of only categorical and binary columns does not count.
    """
    frame = frame.loc[:, frame.notna().mean() > 0.5]
    numeric_frame = frame.select_dtypes("number").iloc[:, :_MAX_INPUT_COUNT]
    categorical_frame = frame.select_dtypes("category")
    if numeric_frame.shape[1] + categorical_frame.nunique().sum() > min(_MAX_INPUT_COUNT, len(frame) / 2):
        categorical_frame = categorical_frame.iloc[:, :0]
    blocks = {name: column.fillna(column.mean()).to_numpy()[:, None] for name, column in numeric_frame.items()}
    blocks |= {name: pd.get_dummies(column).to_numpy() for name, column in categorical_frame.items()}
    blocks = {name: blocks[name] for name in frame if name in blocks}
    if not blocks:
        return []
    inputs = np.hstack(list(blocks.values()), dtype=np.float64)
    is_complete = numeric_frame.notna().all(axis=1).to_numpy()  # an imputed cell would prevent an exact fit
    if is_complete.sum() >= inputs.shape[1] + 2 * MIN_EVIDENCE_ROWS:
        inputs, y = inputs[is_complete], y[is_complete]
    if len(y) < inputs.shape[1] + MIN_EVIDENCE_ROWS or not y.std():
        return []
    inputs = (inputs - inputs.mean(0)) / np.where(inputs.std(0) > 0, inputs.std(0), 1)
    y = (y - y.mean()) / y.std()
    gram, moments = inputs.T @ inputs, inputs.T @ y
    input_names = np.repeat(list(blocks), [block.shape[1] for block in blocks.values()])  # each input's source column

    def fit_exact_weights(names: list[str]) -> np.ndarray | None:
        """Return the least-squares weights on the columns `names`, or None if the residual exceeds the tolerance."""
        mask, weights = np.isin(input_names, names), np.zeros(len(gram))
        weights[mask] = np.linalg.lstsq(gram[np.ix_(mask, mask)], moments[mask], rcond=1e-12)[0]
        return weights if (y - inputs @ weights).std() < _TOLERANCE else None

    if (weights := fit_exact_weights(list(blocks))) is None:
        return []
    required_names = list(dict.fromkeys(input_names[np.abs(weights) > _TOLERANCE].tolist()))
    for name in reversed(required_names[:50]):
        remaining_names = [other_name for other_name in required_names if other_name != name]
        if remaining_names and fit_exact_weights(remaining_names) is not None:
            required_names = remaining_names
    # Categories that determine the target are a legitimate rule to learn, as in the UCI mushroom data set.
    return required_names if any(is_quantitative_column(frame[name]) for name in required_names) else []
