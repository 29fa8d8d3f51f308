"""Configuring TensorFlow for deterministic training on one device."""

import os
import platform
from contextlib import AbstractContextManager

import keras
import tensorflow as tf

from pipeline.errors import DensesweepError
from pipeline.training.keras_private import cache_saving_attributes
from pipeline.training.tensorflow_private import is_onednn_enabled, is_runtime_initialized

_initialized_gpu_id: str | None = None  # the GPU that `configure_device` has given to this process


def configure_device(thread_count: int, gpu_id: str | None) -> AbstractContextManager[None]:
    """Set TensorFlow up for the GPU `gpu_id`, or the CPU if None, and return the device scope in which to train.

    It may be called repeatedly. Raise DensesweepError if the GPU is unusable, or if earlier use of TensorFlow in this
    process has fixed another thread count, oneDNN setting or GPU, each of which changes the weights' bits.
    """
    _require_compatible_runtime(thread_count, gpu_id)
    if not is_runtime_initialized():
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1" if gpu_id is None else gpu_id
        tf.config.threading.set_intra_op_parallelism_threads(thread_count)
        tf.config.threading.set_inter_op_parallelism_threads(1)
    # Restore Keras's defaults, which ~/.keras/keras.json may have changed.
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")
    keras.config.set_epsilon(1e-7)
    keras.config.set_image_data_format("channels_last")
    cache_saving_attributes()
    # Grappler takes longer on each new graph than a short trial trains, and does not speed these graphs up.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    tf.config.experimental.enable_op_determinism()
    if gpu_id is None:
        return tf.device("/CPU:0")
    _initialize_gpu(gpu_id)
    return tf.device("/GPU:0")


def _require_compatible_runtime(thread_count: int, gpu_id: str | None) -> None:
    """Raise DensesweepError if TensorFlow can no longer apply `thread_count`, `gpu_id` or TF_ENABLE_ONEDNN_OPTS."""
    conflicts = []
    onednn_flag = os.environ.get("TF_ENABLE_ONEDNN_OPTS")  # the launcher sets it from runtime.onednn
    # Builds for other processors may lack oneDNN, and then ignore the flag in every process.
    if onednn_flag in ("0", "1") and platform.machine() == "x86_64" and is_onednn_enabled() != (onednn_flag == "1"):
        conflicts.append(f"runtime.onednn={str(is_onednn_enabled()).lower()}")
    if is_runtime_initialized():
        if (active_thread_count := _get_active_thread_count()) != thread_count:
            conflicts.append(f"runtime.threads={active_thread_count}")
        if gpu_id not in (None, _initialized_gpu_id):
            conflicts.append("runtime.device=cpu")
    if conflicts:
        raise DensesweepError(
            "TensorFlow is already loaded in this process, with settings that it cannot change and that affect the "
            f"trained weights. Use launcher=local, or start a new process, or set {' '.join(conflicts)}."
        )


def _get_active_thread_count() -> int:
    """Return the size of the intra-op thread pool, by TensorFlow's order of precedence."""
    configured_count = tf.config.threading.get_intra_op_parallelism_threads()
    return configured_count or int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or os.process_cpu_count() or 1


def _initialize_gpu(gpu_id: str) -> None:
    """Configure the only visible GPU, `gpu_id`, and run a compiled function on it. Raise DensesweepError on failure."""
    global _initialized_gpu_id
    gpus = tf.config.list_physical_devices("GPU")
    if not gpus:
        raise DensesweepError(
            f"TensorFlow cannot use GPU {gpu_id}. Install its CUDA libraries (`make install` does where nvidia-smi "
            "works, or install densesweep's `gpu` extra), or train without it: runtime.device=cpu."
        )
    tf.config.experimental.set_memory_growth(gpus[0], True)
    tf.config.experimental.enable_tensor_float_32_execution(False)  # or scores would differ from a CPU's predictions
    try:
        with tf.device("/GPU:0"):
            ones = tf.cast(tf.ones((8, 8), tf.int32), tf.float32)
            tf.function(lambda x: tf.tanh(x @ x), jit_compile=True)(tf.nn.softmax(ones @ ones)).numpy()
    except tf.errors.OpError as error:
        details = tf.config.experimental.get_device_details(gpus[0])
        raise DensesweepError(
            f"TensorFlow {tf.__version__} cannot run on GPU {gpu_id}, {details.get('device_name')} with compute "
            f"capability {details.get('compute_capability')}: {error.message[:300]}\n"
            "Update the driver, or use runtime.device=cpu."
        ) from None
    _initialized_gpu_id = gpu_id
