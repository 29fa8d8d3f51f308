"""Composing and validating configs and search spaces from command-line overrides."""

import os
import shlex
import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.compose import CONF_DIRECTORY, ConfigRequest
from pipeline.config.search_space import compose_sweep
from pipeline.errors import InputError
from pipeline.store.store import Store
from pipeline.tracking.tracking_target import TrackingTarget
from tests.support import REPOSITORY_ROOT, build_argv, run_cli, run_cli_subprocess


def compose_run_config(*overrides):
    return ConfigRequest.from_overrides(list(overrides)).compose_config()


def compose_sweep_config(*overrides):
    return compose_sweep(ConfigRequest.from_overrides(list(overrides)))


@pytest.fixture(scope="module")
def table_tree():
    """Return Hydra's tree for data=table, which is too slow to compose for each of Hypothesis's examples."""
    return ConfigRequest.from_overrides(["data=table"]).compose_groups()


@pytest.mark.parametrize(
    ("override", "expected_substrings"),
    [
        ("model.widht=64", ["model.widht", "Did you mean model.width?"]),
        ("+model.widht=64", ["model.widht", "Did you mean model.width?"]),
        ("++train.stop_epochs=3", ["Did you mean train.stop_epoch?"]),
        ("modle.width=64", ["modle.width", "Did you mean model.width?"]),
        ("augment.rotate=10", ["The keys of augment are shift, turn, scale,"]),
        ("augment.shift=2", ["It is a fraction of the image's side."]),
        ("sweep.timeout=10m", ["It is in seconds."]),
        ("width=64", ["Did you mean model.width?"]),
        ("optimizer.lr=0.1", ["Did you mean optimizer.learning_rate?"]),
        ("optimiser=sgd", ["Did you mean optimizer?"]),
        ("model.widht=32,64", ["Did you mean model.width?"]),
        ("data=mnits", ["data=mnits", "Did you mean mnist?"]),
        ("optimizer=adam,sdg", ["optimizer=sdg", "Did you mean sgd?"]),
        ("model.activation=rleu", ["model.activation", "Did you mean relu?"]),
        ("model.activation=relu,tahn", ["model.activation", "Did you mean tanh?"]),
        ("model.width=wide", ["model.width", "integer"]),
        ("model.width=true", ["model.width", "integer"]),
        ("model.width=interval(16,64)", ["model.width", "integer"]),
        ("model.width=choice(64,-1)", ["model.width=-1"]),
        ("model.dropout=interval(0,1.5)", ["model.dropout=1.5"]),
        ("model.dropout=interval(0.5,0.1)", ["model.dropout", "empty"]),
        ("train.stop_epoch=range(9,3)", ["train.stop_epoch", "empty"]),
        ("model.l2=tag(log,interval(0,1))", ["model.l2", "above zero"]),
        ("optimizer.learning_rate=nan", ["optimizer.learning_rate", "finite"]),
        ("optimizer.momentum=0.9", ["Unknown key optimizer.momentum"]),
        ("train.batch_size=0", ["train.batch_size=0"]),
        ("data.val_fraction=0", ["data.val_fraction=0"]),
        ("data.split_seed=1,2", ["data.split_seed cannot be swept"]),
        ("sweep.sampler=grid", ["continuous", "optimizer.learning_rate"]),
        ("model.width=choice(", ["Cannot read model.width"]),
        ("model.width=${nowhere}", ["nowhere"]),
        ("model.width.x=3", ["Unknown key model.width.x"]),
        ("train=3", ["train"]),
        ("sweep.space=3", ["sweep.space"]),
        ("trials", ["Expected key=value"]),
    ],
)
def test_invalid_override_raises_error_naming_key_and_remedy(override, expected_substrings):
    with pytest.raises(InputError) as exception_info:
        compose_sweep_config(override)
    assert all(substring in str(exception_info.value) for substring in expected_substrings), exception_info.value


@pytest.mark.parametrize("override", ["train.patience=3", "train.keep=best"])
def test_epoch_selection_requires_validation_set(override):
    with pytest.raises(InputError, match=r"data\.val_fraction=0"):
        compose_run_config("data.val_fraction=0", override)


def test_default_search_space_has_four_dimensions():
    _, space = compose_sweep_config()
    assert {key: dimension.get_boundary_values() for key, dimension in space.dimensions.items()} == {
        "optimizer.learning_rate": [1e-4, 1e-1],
        "model.width": [32, 64, 128, 256, 512],
        "model.activation": ["relu", "leaky_relu", "tanh", "sigmoid"],
        "train.stop_epoch": [5, 30],
    }
    assert space.dimensions["optimizer.learning_rate"].log


def test_single_value_pins_key_and_sweep_expression_adds_dimension():
    config, space = compose_sweep_config("model.width=64", "model.dropout=interval(0,0.5)")
    assert "model.width" not in space.dimensions
    model_config = space.build_config(config, {"model.dropout": 0.25}).model
    assert (model_config.width, model_config.dropout) == (64, 0.25)


def test_override_applies_only_to_swept_optimizers_that_have_its_key():
    config, space = compose_sweep_config("optimizer=adam,sgd", "optimizer.momentum=0.5", "optimizer.beta_1=0.8,0.9")
    assert space.build_config(config, {"optimizer": "sgd"}).optimizer.momentum == 0.5
    assert "optimizer.beta_1" in space.get_applicable_keys({"optimizer": "adam"})
    assert "optimizer.beta_1" not in space.get_applicable_keys({"optimizer": "sgd"})


def test_interpolation_resolves_to_swept_value():
    config, space = compose_sweep_config("train.batch_size=${model.width}")
    assert space.build_config(config, {"model.width": 256}).train.batch_size == 256


def test_grid_enumerates_every_point_once():
    overrides = ["optimizer.learning_rate=0.01", "model.activation=relu", "sweep.sampler=grid"]
    _, space = compose_sweep_config(*overrides, "model.width=8,16", "train.stop_epoch=range(2,7,2)")
    actual = sorted((point["model.width"], point["train.stop_epoch"]) for point in space.enumerate_grid())
    assert actual == [(8, 2), (8, 4), (8, 6), (16, 2), (16, 4), (16, 6)]


@given(st.text(st.characters(codec="utf-8"), min_size=1).filter(lambda text: text != "null" and text[0] not in "'\"["))
def test_paths_and_column_names_are_literal(table_tree, text):
    request = ConfigRequest.from_overrides([f"data.path={text}", f"data.target={text}", f"store.dir={text}"])
    config = request.resolve_template(request.apply_overrides(table_tree))
    assert (config.data.path, config.data.target, config.store.dir) == (text, [text], text)


def test_logged_path_is_not_interpolated_again():
    logged_config = compose_run_config("data=npz", "data.path=${oc.env:HOME}.npz").to_run_config()
    assert ConfigRequest.from_overrides([]).compose_config(logged_config).data.path == "${oc.env:HOME}.npz"


def test_column_list_allows_spaces_parentheses_and_quoted_commas():
    assert compose_run_config("data=table", 'data.drop=[Price (USD), "a,b"]').data.drop == ["Price (USD)", "a,b"]


@pytest.mark.parametrize(
    "override", sorted(f"{path.parent.name}={path.stem}" for path in CONF_DIRECTORY.glob("*/*.yaml"))
)
def test_every_group_file_composes(override):
    config = compose_sweep_config(override)[0] if override.startswith("sweep=") else compose_run_config(override)
    assert config.train.stop_epoch > 0


def test_cfg_option_prints_composed_config_without_secrets():
    secrets = ["launcher.setup=export TOKEN=hunter2", "store.tracking_uri=https://me:hunter2@host/?token=hunter2"]
    result = run_cli("sweep", "--cfg", "optimizer=sgd", "launcher=slurm", *secrets)
    assert yaml.safe_load(result.stdout)["optimizer"]["momentum"] == 0.9
    assert "hunter2" not in result.stdout


def test_config_error_exits_with_code_2_before_slow_imports_or_file_writes(tmp_path):
    environment = {"PYTHONPROFILEIMPORTTIME": "1"}
    result = run_cli_subprocess("sweep", "model.widht=3", expected_exit_code=2, env=environment, cwd=tmp_path)
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "hydra" in imported_modules
    assert not imported_modules & {"tensorflow", "mlflow", "pandas", "optuna"}
    assert not list(tmp_path.iterdir())


def test_make_passes_overrides_verbatim(tmp_path):
    overrides = [
        "data.path=l'été (1) $HOME $(shell touch x) #.csv",
        "model.width=choice(64,128)",
        "+model.l1=0",
        "data=npz",
    ]
    stub_python_path = tmp_path / "bin" / "python"
    stub_python_path.parent.mkdir()
    stub_python_path.write_text(
        f"#!/bin/sh\nexec {shlex.quote(sys.executable)} -c 'import sys; print(ascii(sys.argv[4:]))' \"$@\"\n"
    )
    stub_python_path.chmod(0o755)
    argv = ["make", "-s", "--assume-old=install", "sweep", f"VENV={tmp_path}", *overrides]
    process = subprocess.run(argv, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=True)
    assert process.stdout.strip() == ascii(sorted(overrides, key=lambda override: override.partition("=")[0]))


@pytest.mark.parametrize(
    "uri", ["postgresql+psycopg2://me:hun/ter#2@db/mlflow?password=hunter", "https://me:hunter@db/mlflow"]
)
def test_printed_command_omits_tracking_password(tmp_path, uri):
    tracking_target = TrackingTarget(Store(tmp_path), uri, is_uri_explicit=True)
    assert tracking_target.redacted_uri.endswith("://db/mlflow")
    assert "hun" not in tracking_target.format_command("list")


def test_redacted_argument_is_rejected_as_input():
    request = ConfigRequest.from_overrides(["launcher=slurm", "launcher.setup=export TOKEN=hunter2"])
    assert request.redacted_arguments == ["launcher=slurm", "launcher.setup=***"]
    with pytest.raises(InputError, match=r"launcher\.setup was redacted"):
        ConfigRequest.from_overrides(request.redacted_arguments)


def test_custom_model_function_keeps_its_own_defaults(tmp_path):
    (tmp_path / "plain.py").write_text("def build(input_shape, outputs, dropout=0.5, depth=3): ...")
    config = ConfigRequest.from_overrides(["model._target_=plain.build", "model.depth=1"], tmp_path).compose_config()
    assert config.model.model_extra == {"dropout": 0.5, "depth": 1}
    assert ConfigRequest.from_overrides([], tmp_path).compose_config(config.to_run_config()).model == config.model


def test_usage_error_on_redirected_stderr_has_no_color_codes():
    controller_descriptor, terminal_descriptor = os.openpty()
    argv, environment = build_argv("sweep", "--wrong"), {"TERM": "xterm"}
    process = subprocess.run(argv, stdout=terminal_descriptor, stderr=subprocess.PIPE, env=environment, check=False)
    os.close(controller_descriptor)
    os.close(terminal_descriptor)
    assert process.stderr.startswith(b"usage: densesweep sweep")


def test_custom_model_target_cannot_be_swept():
    with pytest.raises(InputError, match="sweep model=A,B"):
        compose_sweep_config("model._target_=nets.small,nets.large")
