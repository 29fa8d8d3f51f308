"""The training stage of an ensemble: training its members if necessary, and averaging their predictions."""

from collections.abc import Callable

import numpy as np

from pipeline.data.dataset import Dataset
from pipeline.evaluation.ensemble_selection import average_predictions
from pipeline.evaluation.metric_keys import SELECTED_EPOCH_KEY
from pipeline.models.ensemble import build_member_configs, load_member_predictions, select_ensemble_members
from pipeline.store.record_types import EnsembleMemberRecord, EnsembleRecord, RunKey, RunRecord, RunState
from pipeline.store.store import Store
from pipeline.system.files import hash_json
from pipeline.training.backend import load_backend
from pipeline.training.training_result import TrainingResult

type MemberExecutor = Callable[[RunRecord, Store], RunState]  # runs the last three stages for one member


def train_ensemble(record: RunRecord, dataset: Dataset, store: Store, execute_member: MemberExecutor) -> TrainingResult:
    """Return the ensemble that `record.config.ensemble` lists, and fill in the curves and weight hash of `record`.

    A sweep's ensemble uses its trials. A rerun trains the members with `execute_member`, in a temporary store.
    """
    config, member_keys = record.config, record.trial_keys if isinstance(record, EnsembleRecord) else []
    if not member_keys:
        store = store.get_member_store(record.key)
        member_keys = _train_members(record, store, execute_member)
    members = [member for key in member_keys if (member := store.records.load(key, RunRecord))]
    record.curves, record.epoch_end_times = members[0].curves, members[0].epoch_end_times
    if any(member.state != "complete" for member in members):
        return TrainingResult("diverged", None, {})

    directories = [store.paths.get_run_directory(key) for key in member_keys]
    member_weights = np.array([member.weight for member in config.ensemble])
    predictions = {
        split: average_predictions(load_member_predictions(directories, split), member_weights)
        for split in ("train", "test")
        if dataset.info.row_counts[split]
    }
    if dataset.info.row_counts["val"]:  # the member weights were fitted on these rows, so cross-validate the selection
        predictions["val"] = select_ensemble_members(config, dataset, directories).held_out_predictions
    record.weights_sha256 = hash_json([member_weights.tolist(), [member.weights_sha256 for member in members]])
    record.parameter_count = sum(member.parameter_count for member in members)
    model = load_backend().wrap_trained_ensemble(config, dataset, directories, predictions)
    return TrainingResult("complete", model, {SELECTED_EPOCH_KEY: members[0].metrics[SELECTED_EPOCH_KEY]})


def _train_members(record: RunRecord, member_store: Store, execute_member: MemberExecutor) -> list[RunKey]:
    """Train each member of the ensemble `record` that is not finished in `member_store`. Return all members' keys."""
    member_keys = []
    for index, member_config in enumerate(build_member_configs(record.config)):
        member_keys.append(key := RunKey(f"member-{index}"))
        if member_store.records.filter_unfinished_keys([key]):
            member = EnsembleMemberRecord(key=key, name=record.name, experiment="", config=member_config)
            member_store.records.save(member)
            member.mark_finished(execute_member(member, member_store))
            member_store.records.save(member)
    return member_keys
