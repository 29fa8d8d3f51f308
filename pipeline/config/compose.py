"""Composing a validated config with Hydra, from conf/, the user's config directory and overrides."""

import copy
import functools
import re
from dataclasses import dataclass, replace
from pathlib import Path

import yaml
from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.config import custom_code
from pipeline.config.group_files import find_user_group_keys
from pipeline.config.hydra_private import isolate_global_hydra
from pipeline.config.overrides import Overrides, parse_overrides
from pipeline.config.schema import RootConfig, RunConfig, StoreConfig
from pipeline.config.tree import ConfigTree, flatten_tree, resolve_interpolations, set_dotted_key, validate_config
from pipeline.errors import InputError, redact_credentials, suggest_name

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has conf/ inside the package, and a checkout has it in the repository root.
CONF_DIRECTORY = (_PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "conf").is_dir() else _PACKAGE_DIRECTORY.parent) / "conf"
_TABLE_DEFAULT_GROUPS = {"model": "table", "optimizer": "muon", "sweep": "table"}
_STORE_LOCATION_PREFIXES = ("store.dir=", "store.tracking_uri=")
_SECRET_ARGUMENT_PATTERN = r"(?s)^(\+*launcher\.(setup|options\.export)=).*"  # shell lines, which may export tokens


@dataclass(frozen=True)
class ConfigRequest:
    """A command's parsed overrides and config directory, from which configs are composed."""

    overrides: Overrides
    config_dir: Path | None  # the absolute path of --config-dir
    redacted_arguments: list[str]  # the command line with *** for secrets, and without the store's location

    @staticmethod
    def from_overrides(
        arguments: list[str], config_dir: str | Path | None = None, config_file: str | Path | None = None
    ) -> ConfigRequest:
        """Parse the key=value `arguments`, which take precedence over the YAML `config_file`, without composing.

        `config_dir` holds the user's own group files and modules. Raises InputError if any input is malformed.
        """
        directory = Path(config_dir).expanduser().resolve() if config_dir else None
        if directory and not directory.is_dir():
            raise InputError(f"--config-dir: there is no directory {directory}.")
        file_path = Path(config_file).expanduser().resolve() if config_file else None
        redacted_arguments = [
            re.sub(_SECRET_ARGUMENT_PATTERN, r"\1***", redact_credentials(argument))
            for argument in arguments
            if not argument.lstrip("+").startswith(_STORE_LOCATION_PREFIXES)
        ]
        if directory:
            redacted_arguments.append(f"--config-dir={directory}")
        if file_path:
            redacted_arguments.append(f"--config={file_path}")
        return ConfigRequest(parse_overrides(arguments, file_path), directory, redacted_arguments)

    def get_user_keys(self, **group_choices: str) -> set[str]:
        """Return the groups and dotted keys that the user has set, with an override or in their own group files.

        `group_choices`, such as optimizer="sgd", take precedence over the groups in the overrides.
        """
        search_directories = [CONF_DIRECTORY, *filter(None, [self.config_dir])]
        groups = self.overrides.groups | group_choices
        user_keys = {*self.overrides.values, *groups}
        for group, choice in groups.items():
            user_keys.update(find_user_group_keys(group, choice, search_directories))
        return user_keys

    @property
    def code_directories(self) -> list[Path]:
        """The search path for the module of a custom model or metric: `config_dir`, the cwd, and the store's code."""
        store_directory = Path(self.overrides.literals.get("store.dir") or "runs").expanduser().resolve()
        return [*filter(None, [self.config_dir]), Path.cwd(), store_directory / custom_code.CODE_DIRECTORY]

    def compose_groups(self, **group_choices: str) -> ConfigTree:
        """Return the tree that Hydra composes from the selected groups and `group_choices`, before value overrides.

        data=table defaults to the model, optimizer and search space for tables, unless the user selects a network.
        """
        tree = self._compose_with_hydra(group_choices)
        groups = self.overrides.groups | group_choices
        has_selected_network = (
            groups.get("model", "table") != "table"
            or "experiment" in groups
            or groups.get("sweep") == "wide"
            or "_target_" in tree["model"]
            or "model._target_" in self.overrides.values
            or "model" in self.overrides.sweeps
        )
        if tree["data"]["name"] == "table" and not has_selected_network:
            return self._compose_with_hydra(_TABLE_DEFAULT_GROUPS | groups)
        return tree

    def _compose_with_hydra(self, group_choices: dict[str, str]) -> ConfigTree:
        """Return Hydra's unresolved tree for the selected groups and `group_choices`. Its errors become InputError."""
        arguments = [f"{group}={choice}" for group, choice in (self.overrides.groups | group_choices).items()]
        if self.config_dir:
            escaped_directory = str(self.config_dir).replace("'", r"\'")
            arguments.append(f"hydra.searchpath=['file://{escaped_directory}']")
        try:
            if self.config_dir:  # it may be large, so its files are not read to check a cached tree
                tree = _run_hydra(CONF_DIRECTORY, tuple(arguments))
            else:
                contents = tuple((path, path.read_bytes()) for path in CONF_DIRECTORY.rglob("*.yaml"))
                tree = copy.deepcopy(_run_hydra_cached(CONF_DIRECTORY, tuple(arguments), contents))
        except MissingConfigException as error:
            group, _, choice = str(error.missing_cfg_file).rpartition("/")
            choices = list(error.options or [])
            suggestion = suggest_name(choice, choices)
            raise InputError(
                f"{group}={choice} does not exist.{suggestion} The choices are: {', '.join(choices)}."
            ) from None
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            raise InputError(f"Cannot compose the config: {error.__cause__ or error}") from None
        tree["sweep"]["space"] = flatten_tree(tree["sweep"].get("space") or {})
        return tree

    def apply_overrides(self, tree: ConfigTree) -> ConfigTree:
        """Return a template: a copy of `tree` with the value overrides applied, and `${...}` still unresolved.

        A custom model's section is reduced to the parameters of its function.
        """
        tree = copy.deepcopy(tree)
        for key, value in self.overrides.values.items():
            set_dotted_key(tree, key, value)
        has_no_validation_set = tree["data"]["val_fraction"] == 0
        if has_no_validation_set and tree["data"].get("embed") and "train.keep" not in self.overrides.values:
            tree["train"]["keep"] = "last"  # model=table sets train.keep=best, which needs a validation set
        if "_target_" in tree["model"]:
            dense_defaults = yaml.safe_load((CONF_DIRECTORY / "model" / "dense.yaml").read_bytes())
            is_legacy = custom_code.is_legacy_config(tree["data"].get("reader"))
            tree["model"] = custom_code.build_model_section(
                tree["model"], dense_defaults, self.overrides.values, self.code_directories, is_legacy
            )
        space = flatten_tree(tree["sweep"]["space"]) if isinstance(tree["sweep"]["space"], dict) else {}
        tree["sweep"]["space"] = {key: str(expression) for key, expression in space.items() if expression is not None}
        return tree

    def resolve_template(self, template: ConfigTree) -> RootConfig:
        """Resolve the interpolations in `template`, apply the literal overrides, and return the validated config."""
        tree = resolve_interpolations(copy.deepcopy(template))
        for key, value in self.overrides.literals.items():
            set_dotted_key(tree, key, value)
        return validate_config(RootConfig, tree)

    def compose_config(self, logged_config: RunConfig | None = None) -> RootConfig:
        """Return the validated config of a single run. Raises InputError if it is invalid or a key is swept.

        A `logged_config` replaces the defaults in conf/, except for the groups that the overrides select.
        """
        if self.overrides.sweeps:
            key, text = next(iter(self.overrides.sweeps.items()))
            raise InputError(f"{key}={text} names several values, and this command takes one. Use `densesweep sweep`.")
        request, tree = self, self.compose_groups()
        if logged_config:
            logged_sections = logged_config.model_dump().items()
            tree |= {name: section for name, section in logged_sections if name not in self.overrides.groups}
            # A logged config is already resolved, so a `${` in a path or a column name is literal text.
            data_values = flatten_tree({"data": tree["data"]})
            literals = {key: value for key, value in data_values.items() if "${" in repr(value)}
            for key in literals:
                set_dotted_key(tree, key, None)
            request = replace(self, overrides=replace(self.overrides, literals=literals | self.overrides.literals))
        return request.resolve_template(request.apply_overrides(tree))

    def require_key_prefixes(self, *prefixes: str) -> None:
        """Raise InputError if an overridden key starts with none of `prefixes`."""
        overrides = self.overrides
        for key in [*overrides.groups, *overrides.values, *overrides.literals, *overrides.sweeps]:
            if not key.startswith(prefixes):
                accepted_names = ", ".join(prefix.rstrip(".") for prefix in prefixes)
                raise InputError(f"This command does not take {key}, only {accepted_names}.")

    def compose_store_config(self, *, strict: bool = True) -> StoreConfig:
        """Return the `store` section alone. Overrides of other keys raise InputError if `strict`, else are ignored."""
        if strict:
            self.require_key_prefixes("store.")
        values, literals = (
            {key: value for key, value in mapping.items() if key.startswith("store.")}
            for mapping in (self.overrides.values, self.overrides.literals)
        )
        return replace(self, overrides=Overrides(values=values, literals=literals)).compose_config().store


def to_redacted_yaml(config: RunConfig) -> str:
    """Return `config` as YAML for display, with *** for credentials and for the launcher's shell lines and exports."""
    tree = config.model_dump()
    launcher = tree.get("launcher", {})
    if "setup" in launcher:
        launcher["setup"] = ["***" for _ in launcher["setup"]]
        launcher["options"] = {key: "***" if key == "export" else value for key, value in launcher["options"].items()}
    return redact_credentials(yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))


def _run_hydra(conf_directory: Path, arguments: tuple[str, ...]) -> ConfigTree:
    """Return the unresolved tree of config.yaml in `conf_directory`, under Hydra's override `arguments`."""
    with isolate_global_hydra(), initialize_config_dir(str(conf_directory), version_base="1.3"):
        return OmegaConf.to_container(hydra_compose("config", list(arguments)))  # type: ignore[return-value]


@functools.lru_cache(maxsize=64)
def _run_hydra_cached(conf_directory: Path, arguments: tuple[str, ...], _file_contents: object) -> ConfigTree:
    """Cache `_run_hydra`, which takes 0.1 s and runs several times per command, until `_file_contents` changes."""
    return _run_hydra(conf_directory, arguments)
