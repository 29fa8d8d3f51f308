"""A training backend without TensorFlow, whose learning curves are synthetic. See the `stub_trainer` fixture.

Its "network" is a ridge regression. Training moves its weights from zero towards that solution, at a speed and to an
end point that depend smoothly on the hyperparameters, so that searches, pruning, checkpoints and ensembles have
something to tell apart. It is deterministic, and everything around it is real: the five stages, the scores, the stored
files, and an ONNX model that predicts what was scored. Its model.keras cannot be loaded by Keras.

It never imports a user's model, and always diverges at a learning rate of 1000 or more.
"""

import hashlib
import os
import time
from contextlib import nullcontext

import numpy as np
from scipy.special import expit, softmax

from pipeline.evaluation.result import LayerStats
from pipeline.serving.predictor import KERAS_MODEL_FILENAME, ONNX_DIRECTORY, ONNX_MODEL_FILENAME, Predictor
from pipeline.store.conversion_status import should_convert_to_onnx
from pipeline.system.files import hash_json, remove_path, write_atomically, write_checksums

EPOCH_SECONDS_VARIABLE = "STUB_EPOCH_SECONDS"  # how long each epoch sleeps, for tests that interrupt training
_BEST_LEARNING_RATE, _DIVERGENT_LEARNING_RATE = 0.003, 1000
_MAX_FIT_ROWS, _MAX_FIT_INPUTS = 2000, 200


def _append_bias(inputs):
    """Return `inputs` flattened to a matrix, with a last column of ones."""
    flat = inputs.reshape(len(inputs), -1)
    return np.concatenate([flat, np.ones((len(flat), 1), np.float32)], axis=1)


def _apply_head(task, logits):
    return {"classification": lambda x: softmax(x, axis=1), "multilabel": expit}.get(task, np.asarray)(logits)


def _compute_losses(dataset, row_indices, predictions):
    targets, target = dataset.load_targets(row_indices), dataset.info.target
    if target.task == "regression":
        return (((predictions - targets) / np.float32(target.std)) ** 2).mean(1)
    if target.task == "multilabel":
        return -np.log(np.where(targets > 0.5, predictions, 1 - predictions) + 1e-7).mean(1)
    return -np.log((predictions * targets).sum(1) + 1e-7)


def _fit_ridge(dataset):
    """Return the kernel, with the bias as its last row, that maps encoded rows to logits."""
    row_indices, task = dataset.splits["train"][:_MAX_FIT_ROWS], dataset.info.target.task
    inputs = _append_bias(dataset.load_array("x")[row_indices]).astype(np.float64)
    targets = dataset.load_targets(row_indices).astype(np.float64)
    targets = targets if task == "regression" else 8 * targets - 4
    columns = np.r_[0 : inputs.shape[1] - 1 : 1 + inputs.shape[1] // _MAX_FIT_INPUTS, inputs.shape[1] - 1]
    design, kernel = inputs[:, columns], np.zeros((inputs.shape[1], targets.shape[1]), np.float32)
    kernel[columns] = np.linalg.solve(design.T @ design + np.eye(len(columns)), design.T @ targets)
    return kernel


class StubTrainer:
    """A `Trainer` whose kernel moves a fixed fraction of the way to `final_kernel` in each epoch."""

    def __init__(self, config, dataset):
        self.dataset, self.task = dataset, dataset.info.target.task
        solution = _fit_ridge(dataset)
        fingerprint = hash_json(config.model_dump(include={"seed", "model", "optimizer", "augment"}))
        noise = np.random.default_rng(int(fingerprint[:8], 16)).normal(size=solution.shape)
        learning_rate = config.optimizer.learning_rate
        error = 0.1 + 0.08 * abs(np.log10(learning_rate / _BEST_LEARNING_RATE))
        self.final_kernel = (solution * (1 + error * noise)).astype(np.float32)
        if learning_rate >= _DIVERGENT_LEARNING_RATE:
            self.final_kernel *= np.nan
        self.step_fraction = np.float32(np.clip(0.3 * (learning_rate / _BEST_LEARNING_RATE) ** 0.5, 0.02, 0.6))
        self.kernel = np.zeros_like(solution)
        self.parameter_count = solution.size * getattr(config.model, "width", 1)

    def train_epoch(self, row_order, batch_size, learning_rates, average_weights):
        time.sleep(float(os.environ.get(EPOCH_SECONDS_VARIABLE, 0)))
        self.kernel = self.kernel + self.step_fraction * (self.final_kernel - self.kernel)
        return self.get_weights()

    def predict_with_losses(self, weights, row_indices, fold_indices=None):
        predictions = _apply_head(self.task, _append_bias(self.dataset.load_array("x")[row_indices]) @ weights[0])
        return predictions, _compute_losses(self.dataset, row_indices, predictions)

    def get_weights(self):
        return [self.kernel]

    get_state = get_weights

    def scale_output_weights(self, weights, factor):
        return [weights[0] * np.float32(factor)]

    def restore_state(self, values):
        (self.kernel,) = values

    def hash_weights(self):
        return hashlib.sha256(self.kernel.tobytes()).hexdigest()


class StubModel:
    """The weighted mean of the linear models in `kernels`. `predictions` overrides its predictions, by split."""

    def __init__(self, dataset, kernels, member_weights, predictions=None):
        self.dataset, self.kernels, self.predictions = dataset, np.array(kernels), predictions
        self.member_weights = np.float32(member_weights) / np.float32(sum(member_weights))

    def predict_encoded(self, inputs):
        outputs = [_apply_head(self.dataset.info.target.task, _append_bias(inputs) @ kernel) for kernel in self.kernels]
        return np.tensordot(self.member_weights, outputs, 1).astype(np.float32)

    def predict_with_losses(self, split, row_indices):
        if self.predictions:
            predictions = self.predictions[split]
        else:
            predictions = self.predict_encoded(self.dataset.load_array("x")[row_indices])
        return predictions, _compute_losses(self.dataset, row_indices, predictions)

    def get_layer_stats(self):
        return [LayerStats(name=name, gradient_norm=1.0) for name in ("hidden_1", "output")]

    def compute_feature_importance(self):
        return {}

    def summarize_layers(self):
        return [("output", "Dense", str(self.kernels.shape[-1]), self.count_parameters())]

    def count_parameters(self):
        return self.kernels.size

    def save_model(self, path):
        with path.open("wb") as file:
            np.savez(file, kernels=self.kernels, member_weights=self.member_weights)


def configure_device(thread_count, gpu_id):
    return nullcontext()


def create_trainer(config, dataset, *, is_trial_rerun=False):
    return StubTrainer(config, dataset)


def wrap_trained_network(trainer, dataset):
    return StubModel(dataset, [trainer.kernel], [1])


def wrap_trained_ensemble(config, dataset, directories, predictions):
    kernels = [_load_saved_model(directory)["kernels"][0] for directory in directories]
    return StubModel(dataset, kernels, [member.weight for member in config.ensemble], predictions)


def augment_images(config, images, shape, seed):
    return images


def release_tensors():
    """Do nothing, since no tensor outlives its run."""


def _load_saved_model(run_directory):
    with np.load(run_directory / KERAS_MODEL_FILENAME) as arrays:
        return dict(arrays)


def convert_run(run_directory):
    """Write the ONNX model that is equivalent to the `StubModel` saved in `run_directory`."""
    if not should_convert_to_onnx(run_directory):
        return
    from onnx import numpy_helper, parser

    saved, predictor = _load_saved_model(run_directory), Predictor(run_directory)
    head = {"classification": "Softmax", "multilabel": "Sigmoid"}.get(predictor.target.task, "Identity")
    model = parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 18]>
        stub (float[N, {", ".join(map(str, predictor.features.shape))}] rows) => (float[N, K] predictions) {{
            flat = Flatten(rows)
            products = MatMul(flat, kernels)
            logits = Add(products, biases)
            outputs = {head}(logits)
            predictions = Einsum<equation="m,mnk->nk">(member_weights, outputs)
        }}""")
    constants = saved | {"kernels": saved["kernels"][:, :-1], "biases": saved["kernels"][:, -1:]}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    remove_path(run_directory / ONNX_DIRECTORY)
    with write_atomically(run_directory / ONNX_DIRECTORY) as temporary_path:
        temporary_path.mkdir()
        (temporary_path / ONNX_MODEL_FILENAME).write_bytes(model.SerializeToString())
        write_checksums(temporary_path)
