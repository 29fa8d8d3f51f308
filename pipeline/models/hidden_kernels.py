"""The hidden kernels, which Muon orthogonalizes. The variables carry a mark, since an optimizer receives only them."""

import math
import re

import keras
import tensorflow as tf

# The operations that multiply by a kernel, and those that contain one: a recurrent layer's loop, a nested function.
_LINEAR_OPERATIONS = re.compile(r"(Batch)?MatMul.*|Einsum|Conv[23]D.*|(Stateless)?While|.*PartitionedCall")


def mark_hidden_kernel(kernel: keras.Variable, matrix_shape: tuple[int, ...]) -> None:
    """Mark `kernel` to be orthogonalized in the shape `matrix_shape`: ([folds,] inputs, outputs)."""
    kernel.hidden_matrix_shape = matrix_shape


def get_matrix_shape(variable: keras.Variable) -> tuple[int, ...] | None:
    """Return the shape that `mark_hidden_kernel` gave `variable`, or None if it is not marked."""
    return getattr(variable, "hidden_matrix_shape", None)


def trace_hidden_kernels(
    model: keras.Model, batch_shape: list[int | None]
) -> list[tuple[keras.Variable, tuple[int, ...]]]:
    """Return each kernel of `model` whose result is multiplied by a further kernel, with its shape as a matrix.

    It reads the graph for inputs of `batch_shape`, so layer names and nesting do not matter. Output layers, embeddings
    and biases are excluded. A convolution's kernel counts as a matrix with one column per filter.
    """
    graph = tf.function(lambda inputs: model(inputs)).get_concrete_function(tf.TensorSpec(batch_shape)).graph
    candidates = {id(weight.value.handle): weight for weight in model.trainable_variables if weight.ndim > 1}
    # For each operation that does not depend on the inputs' values, the kernels from which it is computed.
    source_kernel_ids = {
        placeholder.op: {id(handle)}
        for handle, placeholder in graph.captures
        if id(handle) in candidates and candidates[id(handle)].name != "bias"
    }
    # For each operation that depends on the inputs' values, the kernels that have been applied to them.
    applied_kernel_ids: dict[tf.Operation, set[int]] = {graph.inputs[0].op: set()}
    hidden_ids: set[int] = set()
    for operation in graph.get_operations():  # in topological order
        operands = [tensor.op for tensor in operation.inputs if operation.type != "Shape"]
        kernel_ids = set().union(*(source_kernel_ids.get(operand, ()) for operand in operands))
        applied_ids = set().union(*(applied_kernel_ids.get(operand, ()) for operand in operands))
        if not any(operand in applied_kernel_ids for operand in operands):
            source_kernel_ids.setdefault(operation, kernel_ids)
        elif kernel_ids and _LINEAR_OPERATIONS.fullmatch(operation.type):
            hidden_ids |= applied_ids
            applied_kernel_ids[operation] = applied_ids | kernel_ids
        else:
            applied_kernel_ids[operation] = applied_ids
    kernels = [kernel for kernel_id, kernel in candidates.items() if kernel_id in hidden_ids]
    return [(kernel, (math.prod(kernel.shape[:-1]), kernel.shape[-1])) for kernel in kernels]
