"""Reproducibility check for a sweep: running it again from its manifest, sweep.yaml, and comparing the trials."""

import itertools
from dataclasses import asdict
from pathlib import Path

from pipeline.config import tree
from pipeline.config.compose import ConfigRequest
from pipeline.orchestration.results import RerunResult
from pipeline.orchestration.run_lookup import find_run
from pipeline.orchestration.session import open_session
from pipeline.orchestration.single_rerun import describe_changes
from pipeline.orchestration.single_run import build_run_result
from pipeline.orchestration.sweep_lifecycle import LOCATION_KEYS, open_sweep_scheduler, run_sweep
from pipeline.search.fitted_preprocessing import find_sweep_rerun_preprocessing
from pipeline.search.sweep_manifest import SweepManifest
from pipeline.search.sweep_spec import SweepSpec, TrialSummary
from pipeline.store.paths import compute_sweep_id
from pipeline.store.record_types import RunKey, SweepRecord
from pipeline.store.run_manifest import compare_fingerprints
from pipeline.store.store import Store

_MAX_LISTED_DIFFERENCES = 10


def rerun_sweep(manifest_path: Path, request: ConfigRequest, trust_code: bool, quiet: bool) -> RerunResult:
    """Run the sweep in `manifest_path` again under a new name, and return its winner and how the sweep differs."""
    expected = SweepManifest.from_file(manifest_path)
    request.require_key_prefixes(*LOCATION_KEYS)
    with (
        open_session(request.compose_store_config(strict=False), quiet, create_missing=True) as session,
        open_sweep_scheduler(session, expected.base, expected.space, expected.sweep, request, trust_code) as scheduler,
    ):
        preprocessing = find_sweep_rerun_preprocessing(manifest_path, expected.base.data)
        prepared = scheduler.load_data(scheduler.config.data, preprocessing)
        name = _choose_rerun_name(session.store, expected)
        original = session.store.records.load_if_intact(RunKey(compute_sweep_id(expected.name)), SweepRecord)
        sweep_config = expected.sweep.model_copy(update={"name": name})
        is_winner_a_trial = expected.fingerprint.key.name.startswith("trial")
        if expected.format < 3 and "train.fraction" in sweep_config.space and is_winner_a_trial:
            # Format 2 could not combine trials with different fractions into an ensemble.
            sweep_config = sweep_config.model_copy(update={"ensemble": 1})
        config = scheduler.config.model_copy(update={"data": prepared.data_config, "sweep": sweep_config})
        spec = SweepSpec.from_config(config, expected.space, prepared.dataset.info, [])
        spec = spec.model_copy(update={"original_trials": expected.trials, "rerun_of": original and original.key})
        sweep_result = run_sweep(scheduler, spec, prepared)

        actual = SweepManifest.from_file(sweep_result.config)
        differences = _compare_trials(expected.trials, actual.trials)
        if actual.winner != expected.winner:
            differences.append(f"the winner was {expected.winner} and is {actual.winner}")
        differences += [
            f"in the winner, {line}" for line in compare_fingerprints(expected.fingerprint, actual.fingerprint)
        ]
        return RerunResult(
            **asdict(build_run_result(session, find_run(session, name))),
            identical=not differences,
            overridden=False,
            differences=differences,
            changes=describe_changes(expected.base, actual.base, expected.fingerprint, actual.fingerprint),
            sweep=sweep_result,
        )


def _choose_rerun_name(store: Store, manifest: SweepManifest) -> str:
    """Return the name of an interrupted rerun of `manifest`, so that it resumes, or else an unused name."""
    for suffix in itertools.count(1):
        name = f"{manifest.name[:180]}-rerun" + (f"-{suffix}" if suffix > 1 else "")
        record = store.records.load_if_intact(RunKey(compute_sweep_id(name)))
        spec = SweepSpec.find_in_store(store, compute_sweep_id(name))
        if not spec or (not (record and record.is_finished) and spec.original_trials == manifest.trials):
            break
    return name


def _compare_trials(expected: list[TrialSummary], actual: list[TrialSummary]) -> list[str]:
    """Return lines for a changed trial count and each trial's first difference: ten, then a count of the rest."""
    lines = [f"there were {len(expected)} trials and are {len(actual)}"] if len(expected) != len(actual) else []
    for number, (expected_trial, actual_trial) in enumerate(zip(expected, actual, strict=False)):
        # A failed trial is replayed without training, so its epochs and scores are not compared.
        fields = {"params", "state"} if expected_trial.state == "failed" else None
        trial_differences = tree.describe_differences(
            tree.flatten_tree(expected_trial.model_dump(include=fields)),
            tree.flatten_tree(actual_trial.model_dump(include=fields)),
        )
        lines += [f"in trial {number}, {line}" for line in trial_differences[:1]]
    if (omitted_count := len(lines) - _MAX_LISTED_DIFFERENCES) > 0:
        return [*lines[:_MAX_LISTED_DIFFERENCES], f"and {omitted_count} more trials differ"]
    return lines
