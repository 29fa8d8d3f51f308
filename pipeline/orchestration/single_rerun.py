"""Reproducibility check for one run: training it again from its manifest, config.yaml, and comparing the results."""

import json
from dataclasses import asdict
from pathlib import Path

from pipeline.config import tree
from pipeline.config.compose import ConfigRequest
from pipeline.config.schema import RunConfig
from pipeline.errors import InputError
from pipeline.execution.launchers.registry import is_remote_launcher
from pipeline.orchestration.results import RerunResult
from pipeline.orchestration.run_lookup import find_run
from pipeline.orchestration.session import Session, open_session, require_trust
from pipeline.orchestration.single_run import build_run_result, schedule_single_run
from pipeline.store.environment import ENVIRONMENT_FILENAME
from pipeline.store.record_types import RunRecord
from pipeline.store.run_manifest import RunFingerprint, RunManifest, compare_fingerprints
from pipeline.system import machine
from pipeline.system.gpus import list_visible_gpus
from pipeline.training import auto_config

# These keys only locate the store, the workers and the data, so overriding them must not change the results.
_LOCATION_KEYS = ("store.", "launcher", "data.path", "data.test_path")


def is_manifest_path(run: str | Path) -> bool:
    """Return whether the argument `run` is the path of a YAML file, and not the name or id of a stored run."""
    return Path(run).suffix in (".yaml", ".yml")


def rerun_single_run(run: str | Path, request: ConfigRequest, trust_code: bool, quiet: bool) -> RerunResult:
    """Train `run` again with the overrides in `request`, and return the new run and how it differs.

    `run` names a stored run, or is the path of a config.yaml. Raises InputError if that run has not finished.
    """
    path, is_file = Path(run).expanduser(), is_manifest_path(run)
    with open_session(request.compose_store_config(strict=False), quiet, create_missing=is_file) as session:
        store, named_run = session.store, None if is_file else find_run(session, str(run))
        if named_run:
            manifest = RunManifest.load_or_rebuild(store, named_run, session.display.log_message)
        else:
            manifest = RunManifest.from_file(path)
        require_trust(manifest.config, trust_code)
        if not (expected := manifest.fingerprint):
            raise InputError(
                f"{run} has not finished, so there is nothing to compare with. The command that started it resumes it."
            )
        overrides = request.overrides
        overridden_keys = (*overrides.groups, *overrides.values, *overrides.literals)
        is_overridden = any(not key.startswith(_LOCATION_KEYS) for key in overridden_keys)
        config = _adapt_to_machine(manifest.config, request, session)
        config = request.compose_config(_adapt_to_overrides(config, request, expected.metrics))

        from pipeline.search.fitted_preprocessing import find_rerun_preprocessing

        original = named_run or store.records.load_if_intact(expected.key, RunRecord)
        preprocessing = find_rerun_preprocessing(store, original, path, manifest.config.data, config.data)
        record = schedule_single_run(session, config, request, original, preprocessing)

        environment_path = store.paths.get_run_directory(record.key) / ENVIRONMENT_FILENAME
        actual = RunFingerprint.from_record(record, json.loads(environment_path.read_text()))
        differences = compare_fingerprints(expected, actual)
        if named_run and not differences:
            differences = _compare_with_record(named_run, actual) or _compare_with_mlflow(session, named_run, record)
        return RerunResult(
            **asdict(build_run_result(session, record)),
            identical=not differences,
            overridden=is_overridden,
            differences=differences,
            changes=describe_changes(manifest.config, record.config, expected, actual),
            sweep=None,
        )


def describe_changes(
    original_config: RunConfig, new_config: RunConfig, original: RunFingerprint, new: RunFingerprint
) -> list[str]:
    """Return a line for each config key, and each environment key of `original`, whose value has changed."""
    original_values, new_values = (tree.flatten_tree(config.model_dump()) for config in (original_config, new_config))
    new_environment = {key: new.environment.get(key) for key in original.environment}
    return [
        *tree.describe_differences(original_values, new_values),
        *tree.describe_differences(original.environment, new_environment),
    ]


def _adapt_to_machine(config: RunConfig, request: ConfigRequest, session: Session) -> RunConfig:
    """Return `config` with the CPU and float32 in place of a GPU and bfloat16 that this machine lacks.

    A remote job has its own hardware, so for a GPU run `launcher.gpus=1` is added to `request` instead.
    """
    if config.runtime.device == "gpu":
        if is_remote_launcher(request.overrides.groups.get("launcher")):
            request.overrides.values.setdefault("launcher.gpus", 1)
        elif not list_visible_gpus():
            session.display.log_message(
                "This run was trained on a GPU and none is visible, so the CPU is used. Expect small differences."
            )
            config = config.replace_keys(runtime={"device": "cpu"})
    if config.runtime.precision == "bfloat16" and config.runtime.device == "cpu" and not machine.has_bfloat16():
        session.display.log_message(
            "This run was trained in bfloat16, which this CPU lacks, so float32 is used. Expect small differences."
        )
        config = config.replace_keys(runtime={"precision": "float32"})
    return config


def _adapt_to_overrides(config: RunConfig, request: ConfigRequest, original_metrics: dict[str, float]) -> RunConfig:
    """Return `config` without the logged values that would conflict with the overrides in `request`."""
    overrides = request.overrides
    if config.ensemble:  # an override applies to every member
        config = config.model_copy(deep=True)
        for member in config.ensemble:
            for key in list(member.settings):
                if key in overrides.values or key.partition(".")[0] in overrides.groups:
                    del member.settings[key]
    if "train.stop_epoch" in overrides.values:  # or a pruned trial would stop before the requested epoch
        config = config.replace_keys(train={"halt_epoch": None, "shortened": []})
    if overrides.values.get("data.val_fraction") == 0:
        config = config.replace_keys(train=auto_config.get_refit_overrides(config, original_metrics))
    return config


def _compare_with_record(original: RunRecord, actual: RunFingerprint) -> list[str]:
    return [f"in its record, {line}" for line in compare_fingerprints(RunFingerprint.from_record(original, {}), actual)]


def _compare_with_mlflow(session: Session, original: RunRecord, rerun: RunRecord) -> list[str]:
    """Return how MLflow's copy of `original`, which users read, differs from `rerun`. Empty if it is unavailable."""
    from mlflow.exceptions import MlflowException

    run_id = session.tracking_target.get_run_id(original.key)
    if run_id == str(original.key) or session.tracker.error_message:
        return []
    try:
        run_data = session.tracker.get_client().get_run(run_id).data
    except MlflowException:
        return []
    actual = RunFingerprint.from_record(rerun, {})
    tracked = actual.model_copy(
        update={"weights_sha256": run_data.tags.get("weights_sha256"), "metrics": run_data.metrics}
    )
    return [f"in MLflow, {line}" for line in compare_fingerprints(tracked, actual)]
