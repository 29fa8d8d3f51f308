"""Fork-safe inference with ONNX Runtime."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_MIN_ROWS_PER_THREAD = 128  # for fewer rows, starting a thread takes about as long as the inference


def create_onnx_runner(model: bytes) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from encoded rows to the outputs of the serialized `model`.

    A forked child lacks the threads of a session's thread pool, and deadlocks when it joins them. So the session has
    no pool, and each call splits its rows among threads that exit before it returns.
    """
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # for a caller that initialized it before ORT_DISABLE_TELEMETRY was set
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    input_name = session.get_inputs()[0].name

    def run_chunk(rows: np.ndarray) -> np.ndarray:
        return session.run(None, {input_name: np.ascontiguousarray(rows)})[0]

    def run_batch(rows: np.ndarray) -> np.ndarray:
        thread_count = min(os.process_cpu_count() or 1, len(rows) // _MIN_ROWS_PER_THREAD)
        if thread_count < 2:
            return run_chunk(rows)
        with ThreadPoolExecutor(thread_count) as executor:
            return np.concatenate(list(executor.map(run_chunk, np.array_split(rows, thread_count))))

    return run_batch
