"""The speed and determinism of the compiled epoch, on a machine that has JAX and no TensorFlow.

usage: python -m benchmarks.stablehlo export DIRECTORY/NAME [key=value ...]   needs densesweep
       python benchmarks/stablehlo.py run DIRECTORY                           needs only JAX

JAX bundles its own XLA, so this tests the StableHLO program that a GPU receives, and not TensorFlow's use of the GPU.
TensorFlow enables XLA's deterministic operations. Do the same here: XLA_FLAGS=--xla_gpu_deterministic_ops=true
"""

import hashlib
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

# Rounding errors grow with each step, so the learning rate is 0 after these, and the weights stay comparable.
COMPARED_STEP_COUNT = 3
REPEAT_COUNT = 10


def export_epoch(path, *overrides):
    """Write one epoch under `overrides` to `path`.mlir, and its inputs and the CPU's results to `path`.npz."""
    import tensorflow as tf

    from pipeline.config.compose import ConfigRequest
    from pipeline.run import load_data
    from pipeline.store.store import Store
    from pipeline.training import auto_config
    from pipeline.training.compiled_trainer import load_tensors
    from pipeline.training.device import configure_device
    from pipeline.training.row_sampling import get_fold_row_indices
    from pipeline.training.trainer_cache import get_compiled_trainer

    tf.config.experimental.enable_tensor_float_32_execution(False)  # as on a GPU
    with tempfile.TemporaryDirectory() as store_directory, configure_device(1, None):
        config = ConfigRequest.from_overrides(list(overrides)).compose_config().to_run_config()
        dataset = load_data(config.data, Store.open(Path(store_directory), create_missing=True)).dataset
        config = auto_config.resolve_for_device(config, dataset.info, "gpu")
        trainer = get_compiled_trainer(config, dataset)
        batch_size = auto_config.get_effective_batch_size(config, dataset.info)
        step_count = auto_config.count_training_rows(config, dataset.info) // batch_size
        fold_batches = [
            np.resize(indices, (step_count, batch_size)) for indices in get_fold_row_indices(config, dataset)
        ]
        batches = np.stack(fold_batches, 1) if dataset.info.has_fold_axis else fold_batches[0]
        learning_rates = np.where(np.arange(step_count) < COMPARED_STEP_COUNT, config.optimizer.learning_rate / 10, 0)
        snapshot_factors = np.full(step_count, 1 / step_count, "f")
        arguments = [*load_tensors(dataset.directory), batches, learning_rates.astype("f"), snapshot_factors]

        values_by_handle = {id(variable.handle): variable.numpy() for variable in trainer.get_captured_variables()}
        captured_inputs = trainer.train_steps.concrete_function.captured_inputs
        state = [values_by_handle[id(tensor)] for tensor in captured_inputs if tensor.dtype == tf.resource]
        inputs = [np.asarray(value) for value in [*arguments, *state] if np.size(value)]  # XLA drops an empty argument
        get_compiler_ir = trainer.train_steps.function.experimental_get_compiler_ir(*arguments)
        mlir_text = get_compiler_ir(stage="stablehlo", device_name=arguments[0].device)

        trainer.train_steps(*arguments)
        expected_weights = [variable.numpy() for variable in trainer.model.trainable_variables]

        # A CPU trains without XLA, which draws other dropout masks, so that trainer supplies only the time.
        cpu_trainer = get_compiled_trainer(config.replace_keys(runtime={"xla": False}), dataset)
        cpu_trainer.train_steps(*arguments)
        start_time = time.perf_counter()
        cpu_trainer.train_steps(*arguments)
        header = {"steps": step_count, "cpu_ms": 1000 * (time.perf_counter() - start_time), "inputs": len(inputs)}
    Path(path).parent.mkdir(exist_ok=True)
    Path(f"{path}.mlir").write_text(mlir_text)
    np.savez_compressed(f"{path}.npz", json.dumps(header), *inputs, *expected_weights)


def run_exported_epochs(directory):
    """Run each epoch in `directory` with JAX. Print its time, its error against the CPU and its distinct results."""
    import jax
    import jax.extend

    jax.config.update("jax_enable_x64", True)  # the counters are 64-bit
    backend, device = jax.extend.backend.get_backend(), jax.devices()[0]
    for path in sorted(Path(directory).glob("*.mlir")):
        header, *arrays = np.load(path.with_suffix(".npz")).values()
        header = json.loads(str(header))
        inputs, expected_weights = arrays[: header["inputs"]], arrays[header["inputs"] :]
        start_time = time.perf_counter()
        executable = backend.compile_and_load(path.read_text(), [device], jax.extend.backend.get_compile_options(1, 1))
        compile_seconds, epoch_seconds, hashes = time.perf_counter() - start_time, [], set()
        for _ in range(REPEAT_COUNT):
            arguments = jax.block_until_ready([jax.numpy.array(array) for array in inputs])
            start_time = time.perf_counter()
            outputs = jax.block_until_ready(executable.execute(arguments))
            epoch_seconds.append(time.perf_counter() - start_time)
            outputs = [np.asarray(output) for output in outputs]
            hashes.add(hashlib.sha256(b"".join(output.tobytes() for output in outputs)).hexdigest()[:12])
        # The outputs are unnamed, so each weight is compared with the closest output of its shape.
        relative_error = max(
            min(np.linalg.norm(output - expected) for output in outputs if output.shape == expected.shape)
            / np.linalg.norm(expected)
            for expected in expected_weights
        )
        print(
            f"{path.stem} on {device.device_kind}: compiled in {compile_seconds:.1f} s; {header['steps']} steps in "
            f"{1000 * np.median(epoch_seconds):.1f} ms, against {header['cpu_ms']:.0f} ms on one core; weights within "
            f"{relative_error:.0e} of the CPU's; {len(hashes)} result(s) in {REPEAT_COUNT} runs, {min(hashes)}",
            flush=True,
        )


if __name__ == "__main__":
    {"export": export_epoch, "run": run_exported_epochs}[sys.argv[1]](*sys.argv[2:])
