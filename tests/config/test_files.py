"""Overrides in the user's own config group files, and in a --config file."""

import shutil

import pytest

from pipeline.config.compose import CONF_DIRECTORY, ConfigRequest
from pipeline.config.group_files import BUILTIN_GROUP_CHOICES
from pipeline.config.search_space import compose_sweep
from pipeline.errors import InputError


def write_yaml_files(directory, **texts_by_name):
    """Write each text to `directory`/NAME.yaml, where an underscore in NAME separates a group from its choice."""
    for name, text in texts_by_name.items():
        path = directory / f"{name.replace('_', '/')}.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


@pytest.mark.parametrize(
    ("arguments", "expected_swept_names"),
    [
        ("model=mine", "activation learning_rate stop_epoch"),
        ("model=child", "learning_rate stop_epoch"),
        ("experiment=paper", "activation learning_rate"),
        ("experiment=ranged", "activation width learning_rate stop_epoch"),
        ("experiment=digits_tanh data.val_fraction=0.1", "activation width learning_rate stop_epoch"),
    ],
)
def test_value_in_user_group_file_pins_key(tmp_path, arguments, expected_swept_names):
    write_yaml_files(
        tmp_path,
        model_mine="defaults: [dense, _self_]\nwidth: 128",  # equal to the built-in default, and still pinned
        model_child="defaults: [mine, _self_]\nactivation: tanh",
        experiment_paper="# @package _global_\ndefaults:\n  - override /model: mine\ntrain: {stop_epoch: 3}",
        experiment_ranged="# @package _global_\nmodel: {width: 9}\nsweep:\n  space:\n    model.width: choice(8, 9)",
    )
    _, space = compose_sweep(ConfigRequest.from_overrides(arguments.split(), tmp_path))
    assert [key.partition(".")[2] for key in space.dimensions] == expected_swept_names.split()


def test_key_is_pinned_only_in_variant_whose_file_sets_it(tmp_path):
    write_yaml_files(tmp_path, optimizer_mine="defaults: [adam, _self_]\nlearning_rate: 0.02")
    _, space = compose_sweep(ConfigRequest.from_overrides(["optimizer=mine,sgd"], tmp_path))
    assert "optimizer.learning_rate" not in space.get_applicable_keys({"optimizer": "mine"})
    assert "optimizer.learning_rate" in space.get_applicable_keys({"optimizer": "sgd"})


def test_builtin_group_choices_match_conf_directory():
    assert {f"{group}/{name}.yaml" for group, names in BUILTIN_GROUP_CHOICES.items() for name in names} == {
        str(path.relative_to(CONF_DIRECTORY)) for path in CONF_DIRECTORY.glob("*/*.yaml")
    }


def test_config_file_is_parsed_like_command_line_with_lower_precedence(tmp_path):
    write_yaml_files(
        tmp_path,
        plain="""
        data: {name: table, path: "a (1).csv", target: no, drop: [id, "a,b"], types: {zip: category}}
        optimizer: adam
        runtime:
          # threads: 2
        train: {average_weights: false}
        optimizer.learning_rate: 1e-3
        model: {width: [8, 16], dropout: "interval(0, 0.2)", depth: 2, batch_norm: true}
        train: {stop_epoch: 4, patience: null}
        sweep: {trials: 3, start: [{model.width: 8}]}
        """,
    )
    arguments = ["model.depth=1", "sweep.space.train.stop_epoch=5,6"]
    config, space = compose_sweep(ConfigRequest.from_overrides(arguments, config_file=tmp_path / "plain.yaml"))
    assert (config.data.path, config.data.target, config.data.drop) == ("a (1).csv", ["no"], ["id", "a,b"])
    assert (config.optimizer.name, config.optimizer.learning_rate) == ("adam", 0.001)
    assert not config.train.average_weights  # a section may occur twice
    assert (config.model.depth, config.model.batch_norm, config.sweep.start) == (1, True, [{"model.width": 8}])
    ranges = {key: dimension.get_boundary_values() for key, dimension in space.dimensions.items()}
    assert ranges.items() >= {"model.width": [8, 16], "model.dropout": [0, 0.2], "train.stop_epoch": [5, 6]}.items()
    assert not {"optimizer.learning_rate", "model.depth"} & ranges.keys()


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("model: {widht: 3}", r"Did you mean model\.width"),
        ("- 1", "keys and their values"),
        ("model: {width: 8}\nmodel.width: 9", r"model\.width twice"),
        ("model: {dropout: interval(0, 0.3)}", "in quotes"),
        ("model:\nwidth: 8", r"Did you mean model\.width"),
        ("model: null", "Cannot compose"),
        ("data: {target: y}", "name: table"),
        ("a: [", "cannot read"),
        ("format: 2", "densesweep rerun"),
        ("model: {width: [{a: 1}]}", r"model\.width"),
    ],
)
def test_invalid_config_file_raises_error_naming_cause(tmp_path, text, expected_message):
    write_yaml_files(tmp_path, plain=text)
    with pytest.raises(InputError, match=expected_message):
        ConfigRequest.from_overrides([], config_file=tmp_path / "plain.yaml").compose_config()


def test_edit_of_a_builtin_file_applies_to_the_next_composition(tmp_path, monkeypatch):
    conf_directory = shutil.copytree(CONF_DIRECTORY, tmp_path / "conf")
    monkeypatch.setattr("pipeline.config.compose.CONF_DIRECTORY", conf_directory)
    assert ConfigRequest.from_overrides([]).compose_config().model.width == 128
    model_path = conf_directory / "model/dense.yaml"
    model_path.write_text(model_path.read_text().replace("width: 128", "width: 256"))
    assert ConfigRequest.from_overrides([]).compose_config().model.width == 256
