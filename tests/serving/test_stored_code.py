"""A custom model loads from the modules that are stored with it."""

import shutil
import sys
import types

import keras
import numpy as np
import pytest

from pipeline.config import custom_code
from pipeline.config.schema import CustomModelConfig
from pipeline.errors import DensesweepError
from pipeline.models.onnx_conversion import convert_run
from pipeline.serving.features import Preprocessing
from pipeline.serving.predictor import Predictor
from pipeline.store.user_code import save_user_code
from pipeline.tracking.model_package import write_model_package
from tests.support import prepare_config_and_dataset

PROJECT_FILES = {
    "studio/nets.py": """
import keras
from .first import Block, halve


def build(input_shape, outputs):
    import studio_blocks

    layers = [keras.layers.Flatten(), Block(), studio_blocks.Block(), studio_blocks.Negate()]
    layers += [keras.layers.Activation(halve), keras.layers.Lambda(halve)]
    return keras.Sequential([keras.Input(input_shape), *layers])


def main():
    import studio_script
""",
    "studio/first.py": """
import keras


def halve(x):
    return x / 2


class Block(keras.Layer):
    def call(self, x):
        from .constants import FACTOR

        return FACTOR * x[:, :10]
""",
    "studio_blocks.py": """
import keras


class Block(keras.Layer):
    def call(self, x):
        return x + 1


@keras.saving.register_keras_serializable("studio")
class Negate(keras.Layer):
    def call(self, x):
        return -x
""",
    "studio_script.py": "raise RuntimeError('loading must not execute this')",
}
INPUTS = np.linspace(-2, 2, 3 * 64, dtype="float32").reshape(3, 8, 8)


def assert_outputs_use_factor(forward, factor):
    """Assert that the function `forward` computes the model of `PROJECT_FILES` with FACTOR equal to `factor`."""
    np.testing.assert_allclose(forward(INPUTS), -(factor * INPUTS.reshape(3, 64)[:, :10] + 1) / 4, rtol=1e-5)


@pytest.fixture(scope="module")
def run_directories(tmp_path_factory):
    """Return, by FACTOR, the directories of two runs whose source modules had the same names and are now deleted."""
    directory, run_directories = tmp_path_factory.mktemp("stored"), {}
    config, dataset = prepare_config_and_dataset(directory / "store")
    output_fields = config.model.model_dump(include={"head", "loss", "label_smoothing"})
    model_config = CustomModelConfig(_target_="studio.nets.build", source_sha256="", **output_fields)
    config = config.model_copy(update={"model": model_config})
    preprocessing = Preprocessing(features=dataset.info.features, target=dataset.info.target)
    for factor in (3, 5):
        source_directory, run_directory = directory / f"source-{factor}", directory / f"run-{factor}"
        (source_directory / "studio").mkdir(parents=True)
        for name, source in (PROJECT_FILES | {"studio/constants.py": f"FACTOR = {factor}"}).items():
            (source_directory / name).write_text(source)
        run_directory.mkdir()
        (run_directory / "preprocessing.json").write_text(preprocessing.model_dump_json())
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.syspath_prepend(source_directory)
            custom_code.import_target(model_config.target)((8, 8), 10).save(run_directory / "model.keras")
            save_user_code(config, run_directory)
        run_directories[factor] = run_directory
        shutil.rmtree(source_directory)
        custom_code.import_target.cache_clear()
        custom_code.load_sources.cache_clear()
        del keras.saving.get_custom_objects()["studio>Negate"]
        for name in [name for name in sys.modules if name.startswith("studio")]:
            del sys.modules[name]
    return run_directories


def test_each_run_imports_its_stored_modules_and_restores_callers_modules(run_directories, monkeypatch):
    monkeypatch.setitem(sys.modules, "studio_blocks", caller_module := types.ModuleType("studio_blocks"))
    functions = {factor: Predictor(directory).load_forward_function() for factor, directory in run_directories.items()}
    for factor, forward in functions.items():
        assert_outputs_use_factor(forward, factor)
    assert sys.modules["studio_blocks"] is caller_module
    assert "studio" not in sys.modules


def test_exported_tensorflow_model_includes_stored_modules(run_directories, tmp_path):
    write_model_package(run_directories[3], tmp_path / "model")
    assert_outputs_use_factor(Predictor(tmp_path / "model/data/network").load_forward_function(), 3)


def test_tensorflow_model_raises_after_fork_instead_of_hanging(run_directories, monkeypatch):
    (predictor := Predictor(run_directories[3])).load_forward_function()
    with monkeypatch.context() as patch, pytest.raises(DensesweepError, match="forked after it started"):
        patch.setattr("os.getpid", lambda: 0)
        predictor.load_forward_function()


def test_onnx_conversion_needs_only_stored_modules(run_directories, tmp_path):
    convert_run(directory := shutil.copytree(run_directories[5], tmp_path / "run"))
    predictor = Predictor(directory)
    assert predictor.uses_onnx
    assert_outputs_use_factor(predictor.load_forward_function(), 5)
