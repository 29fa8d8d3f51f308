"""PCA whitening: a frozen first layer that projects the inputs on their top principal components, partly equalized.

Neighbouring pixels are strongly correlated. Without that correlation, a network learns detail in fewer steps and from
fewer inputs.
"""

import functools
import math
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pipeline.errors import InputError
from pipeline.models.shapes import has_image_inputs

if TYPE_CHECKING:  # `auto_config` imports this module, and a config error must not wait for NumPy or pandas
    import numpy as np

    from pipeline.data.dataset import DataInfo, Dataset

_MAX_INPUT_COUNT = 128 * 128
_MAX_FIT_ROWS = 10_000
# model.whiten=auto selects one component per 5 inputs, up to 250, and only for images with more than 500 inputs.
_INPUTS_PER_COMPONENT, _MAX_AUTO_COMPONENTS, _SMALL_IMAGE_INPUT_COUNT = 5, 250, 500
_VARIANCE_EXPONENT = 0.15  # 0.5 would equalize the variances fully, and amplify the noise in the weak components
_VARIANCE_FLOOR = 0.02  # as a fraction of the mean variance; bounds the gain of a nearly constant component


def count_whitening_components(requested: int | Literal["auto"], info: DataInfo) -> int:
    """Return the component count for `model.whiten=requested` on this data; 0 means no whitening.

    Raise InputError if a count is `requested` for embedded columns or for too many inputs.
    """
    if not requested:
        return 0
    input_count = math.prod(info.features.shape)
    if requested == "auto":
        if not (has_image_inputs(info) and _SMALL_IMAGE_INPUT_COUNT < input_count <= _MAX_INPUT_COUNT):
            return 0
        return min(input_count // _INPUTS_PER_COMPONENT, _MAX_AUTO_COMPONENTS, info.row_counts["train"])
    if info.features.kind == "table" and info.features.uses_embeddings:
        raise InputError(
            f"model.whiten={requested} needs numeric inputs, and model=table embeds its columns. Use model=dense."
        )
    if input_count > _MAX_INPUT_COUNT:
        raise InputError(
            f"model.whiten={requested} supports up to {_MAX_INPUT_COUNT:,} inputs, and this data has {input_count:,}."
        )
    return min(requested, input_count, info.row_counts["train"], _MAX_FIT_ROWS)


def fit_whitening_weights(dataset: Dataset, component_count: int) -> list[np.ndarray]:
    """Return the layer's kernel (inputs, `component_count`) and bias, fitted on training rows only and cached."""
    return _fit_on_directory(dataset.directory, component_count)


@functools.lru_cache(maxsize=4)
def _fit_on_directory(prepared_directory: Path, component_count: int) -> list[np.ndarray]:
    import numpy as np
    from sklearn.utils.extmath import randomized_svd  # its time is linear in the input count

    from pipeline.data.dataset import Dataset

    dataset = Dataset.from_directory(prepared_directory)
    row_indices = dataset.splits["train"][:_MAX_FIT_ROWS]
    x = dataset.load_array("x")[row_indices].reshape(len(row_indices), -1)
    x -= (mean := x.mean(0))
    _, singular_values, components = randomized_svd(x, component_count, n_oversamples=40, n_iter=3, random_state=0)
    variances = singular_values**2 / len(x)
    scale = (variances + _VARIANCE_FLOOR * variances.mean() + 1e-12) ** -_VARIANCE_EXPONENT
    scale /= np.sqrt(np.mean(variances * scale**2)) or 1  # normalizes the mean output variance to 1
    kernel = (components.T * scale).astype(np.float32)
    return [kernel, -mean @ kernel]
