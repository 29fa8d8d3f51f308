"""Converting a run's Keras model to ONNX, which predicts without TensorFlow."""

from pathlib import Path
from typing import Any

import numpy as np

from pipeline.serving.columns import BIN_COUNT
from pipeline.serving.onnx_runtime import create_onnx_runner
from pipeline.serving.predictor import ONNX_DIRECTORY, ONNX_ERROR_FILENAME, ONNX_MODEL_FILENAME, Predictor
from pipeline.serving.table import TableFeatures
from pipeline.store.conversion_status import CONVERTER_MARKER_FILENAME, should_convert_to_onnx
from pipeline.system.files import remove_path, write_atomically, write_checksums

_TOLERANCE = 1e-4  # relative
_SYNTHETIC_ROW_COUNT = 200
_PERTURBATION = 1e-5  # relative; above the rounding error of float32, and below _TOLERANCE

# Operators that are replaced by a chain of others. Each step takes the previous result as `x`.
_EXPANSIONS = {
    # ONNX Runtime's Sigmoid has an absolute error of about 1e-7, which is as large as a small probability.
    "Sigmoid": (("Neg", "x"), ("Exp", "x"), ("Add", "x", "one"), ("Reciprocal", "x")),
    # tf2onnx leaves these in the graph, from GELU and CELU, though ONNX has no such operators.
    "Erfc": (("Erf", "x"), ("Sub", "one", "x")),
    "Expm1": (("Exp", "x"), ("Sub", "x", "one")),
}


def convert_run(run_directory: Path) -> None:
    """Write the ONNX directory of `run_directory` with checksums, unless it is up to date.

    It holds the model, or the error message if the conversion fails or changes the predictions.
    """
    if not should_convert_to_onnx(run_directory):
        return
    predictor = Predictor(run_directory)
    forward = predictor.trace_model()
    try:
        contents = {ONNX_MODEL_FILENAME: convert_function(forward, predictor.features)}
    except Exception as error:  # a custom model may contain any operation
        contents = {
            ONNX_ERROR_FILENAME: " ".join(f"{type(error).__name__}: {error}".split())[:300].encode(),
            CONVERTER_MARKER_FILENAME: b"",
        }
    remove_path(run_directory / ONNX_DIRECTORY)
    with write_atomically(run_directory / ONNX_DIRECTORY, durable=True) as temporary_path:
        temporary_path.mkdir()
        for filename, content in contents.items():
            (temporary_path / filename).write_bytes(content)
        write_checksums(temporary_path)


def convert_function(forward: Any, features: Any) -> bytes:
    """Return the `tf.function` `forward` as serialized ONNX. Raise if they differ on synthetic rows of `features`."""
    import tf2onnx

    model = tf2onnx.convert.from_function(forward, forward.input_signature, opset=18)[0]
    _expand_operators(model.graph)
    content = model.SerializeToString()
    run_onnx, rows = create_onnx_runner(content), _generate_synthetic_rows(features)
    # Two batch sizes, to detect a row count that has become a constant of the graph.
    actual, expected = np.concatenate([run_onnx(rows[:1]), run_onnx(rows[1:])]), forward(rows).numpy()
    # Rounding decides the output of a row that overflows, or lies on a discontinuity of an activation (hard_shrink).
    is_finite = np.isfinite(expected).all(1)
    tolerances = _TOLERANCE, _TOLERANCE * np.abs(expected[is_finite]).mean()
    is_compared = is_finite.copy()
    for scale in (1 - _PERTURBATION, 1 + _PERTURBATION):
        perturbed = forward(_generate_synthetic_rows(features, scale)).numpy()
        is_compared &= np.isclose(perturbed, expected, *tolerances).all(1)
    is_compared |= is_finite & np.isclose(actual, expected, *tolerances).all(1)
    if is_compared.mean() < 0.5:
        raise ValueError(f"only {is_compared.sum()} of {len(rows)} synthetic rows have outputs that can be compared")
    np.testing.assert_allclose(actual[is_compared], expected[is_compared], *tolerances)
    return content


def _expand_operators(graph: Any) -> None:
    """Replace each operator that `_EXPANSIONS` lists, in place, in the ONNX `graph` and its subgraphs."""
    from onnx.helper import make_node

    nodes = []
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):  # the body of a loop or a branch
                _expand_operators(attribute.g)
        if not (steps := _EXPANSIONS.get(node.op_type)):
            nodes.append(node)
            continue
        tensor_names = {"x": node.input[0], "one": f"{node.output[0]}/one"}
        nodes.append(make_node("Constant", [], [tensor_names["one"]], value_float=1.0))
        for step_number, (operator, *operands) in enumerate(steps, 1):
            output_name = node.output[0] if step_number == len(steps) else f"{node.output[0]}/{operator}"
            nodes.append(make_node(operator, [tensor_names[operand] for operand in operands], [output_name]))
            tensor_names["x"] = output_name
    graph.ClearField("node")
    graph.node.extend(nodes)


def _generate_synthetic_rows(features: Any, scale: float = 1.0) -> np.ndarray:
    """Return the same random encoded rows for `features` at every call, with their real inputs times `scale`."""
    generator = np.random.default_rng(0)
    rows = generator.normal(0, 0.7 * scale, (_SYNTHETIC_ROW_COUNT, *features.shape)).astype(np.float32)
    if isinstance(features, TableFeatures):  # its last inputs are bin indices and category codes
        code_counts = [BIN_COUNT] * len(features.binned_numbers)
        code_counts += [1 + len(column.categories) for column in features.embedded_categories]
        if code_counts:
            rows[:, -len(code_counts) :] = generator.integers(0, code_counts, (len(rows), len(code_counts)))
    return rows
