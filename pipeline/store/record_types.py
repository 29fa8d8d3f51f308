"""The types of record.json, which holds the config, state and results of a sweep or a run."""

import math
import re
import time
from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from pydantic_core import core_schema

from pipeline.config.schema import ConfigValue, DataConfig, RunConfig, ScheduleTruncations
from pipeline.evaluation.curves import LearningCurves
from pipeline.evaluation.metric_keys import format_score_key
from pipeline.serving.stored_keys import STORED_MODEL_CONFIG
from pipeline.store.migrations import migrate_record_json
from pipeline.store.stop_state import StopState

RunState = Literal["queued", "running", "complete", "pruned", "diverged", "failed"]
TERMINAL_STATES: tuple[RunState, ...] = ("complete", "pruned", "diverged", "failed")


def get_experiment_name(data_config: DataConfig) -> str:
    """Return the MLflow experiment for `data_config`: a built-in data set's name, or the filename without suffixes."""
    if data_config.name in ("npz", "table", "images"):
        filename = PurePath((data_config.path or "").partition("?")[0]).name
        return filename.partition(".")[0] or data_config.name
    return data_config.name


@dataclass(frozen=True, order=True)
class RunKey:
    """The key of a record. As a string it is the directory below records/, which commands accept for a run id."""

    parent_id: str  # the id of a sweep, or of a single run
    name: str = "main"  # "main" for the parent's record, or a child's name, such as trial-00003

    def __str__(self) -> str:
        return f"{self.parent_id}/{self.name}"

    @staticmethod
    def from_string(text: str | RunKey) -> RunKey:
        """Parse `text` as PARENT_ID or PARENT_ID/NAME. A `RunKey` is returned as it is."""
        return text if isinstance(text, RunKey) else RunKey(*text.split("/", 1))

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(
            cls.from_string, serialization=core_schema.to_string_ser_schema()
        )


class Record(BaseModel):
    """The fields that sweeps and runs have in common. Times are Unix timestamps."""

    model_config = STORED_MODEL_CONFIG | ConfigDict(ser_json_inf_nan="constants", defer_build=True)

    key: RunKey
    kind: str
    name: str
    experiment: str
    config: RunConfig
    state: RunState = "queued"
    started: float = Field(default_factory=time.time)
    end_time: float | None = None
    metrics: dict[str, float] = {}  # by the keys in evaluation/metric_keys.py
    error: str | None = None

    @property
    def parent_id(self) -> str:
        return self.key.parent_id

    @property
    def display_name(self) -> str:
        """The name that is shown once the run has finished."""
        return self.name

    @property
    def is_finished(self) -> bool:
        return self.state in TERMINAL_STATES

    @property
    def error_summary(self) -> str:
        """The error message without its traceback, or an empty string."""
        return (self.error or "").strip().split("\n\n")[0]

    def get_score(self, split: str, metric: str) -> float:
        """Return the final `metric` on `split`, or NaN if the run diverged, failed or was not scored on it."""
        return self.metrics.get(format_score_key(split, metric), math.nan)

    def mark_finished(self, state: RunState, error: str | None = None) -> None:
        """Set the terminal `state`, `error` and the end time, without saving the record."""
        self.state, self.error, self.end_time = state, error, time.time()


class SweepRecord(Record):
    """A sweep. Its `metrics` are those of its winner."""

    kind: Literal["sweep"] = "sweep"
    winner: RunKey | None = None
    rerun_of: RunKey | None = None
    final_trial_count: int | None = None  # when it last finished
    resume_time: float = 0  # when it was last started or resumed


class RunRecord(Record):
    """One training run, of any of the kinds below."""

    curves: LearningCurves = {}
    epoch_end_times: list[float] = []  # by epoch; epoch 0 is the evaluation before training
    stage_seconds: dict[str, float] = {}  # by stage
    parameter_count: int = 0
    weights_sha256: str | None = None
    checksums: dict[str, str] = {}  # of the files that training wrote, by filename
    findings: list[str] = []
    stop_state: StopState | None = Field(default=None, exclude_if=lambda state: state is None)  # only while it runs

    @property
    def truncations(self) -> ScheduleTruncations:
        """The schedule truncations so far."""
        return self.stop_state.truncations if self.stop_state else self.config.train.shortened

    @property
    def planned_last_epoch(self) -> int:
        """`train.stop_epoch`, or the last epoch under the truncations so far."""
        return self.config.train.get_planned_last_epoch(self.epochs, self.truncations)

    @property
    def logged_config(self) -> RunConfig:
        """The config with the stop state so far merged in, from which a rerun repeats this run."""
        return self.stop_state.merge_into(self.config) if self.stop_state else self.config

    def update_stop_state(self, **changes: Any) -> None:
        """Replace the fields of `stop_state` that `changes` names."""
        current_state = self.stop_state or StopState.from_config(self.config)
        self.stop_state = StopState.model_validate(dict(current_state) | changes)

    def mark_finished(self, state: RunState, error: str | None = None) -> None:
        """Set the terminal `state`, and merge the stop state into the config."""
        self.config, self.stop_state = self.logged_config, None
        super().mark_finished(state, error)

    @property
    def epochs(self) -> int:
        """The number of epochs trained so far."""
        return max(len(self.epoch_end_times) - 1, 0)

    @property
    def is_shortened(self) -> bool:
        """Whether the time budget ended the run before `train.stop_epoch`."""
        return self.logged_config.train.is_truncated_at(self.epochs)


class SingleRunRecord(RunRecord):
    """A run outside any sweep, as `train` and `rerun` create."""

    kind: Literal["run"] = "run"
    rerun_of: RunKey | None = None


class TrialRecord(RunRecord):
    """A trial of a sweep."""

    kind: Literal["trial"] = "trial"
    number: int
    params: dict[str, ConfigValue] = {}  # its point in the search space
    window: int | None = None  # see search/trial_history.py; None for trials of earlier releases

    @property
    def display_name(self) -> str:
        return f"{self.name}, cut to {self.epochs}" if self.is_shortened else self.name

    @property
    def name_without_seed(self) -> str:
        """The name for results that are aggregated over seeds."""
        return re.sub(r" seed=\d+", "", self.name)


class FinalistRecord(RunRecord):
    """A run in which `confirm` retrains a trial's hyperparameters with another seed and, without `data.time`, split."""

    kind: Literal["finalist"] = "finalist"
    trial_key: RunKey
    repeat_index: int


class BaselineRecord(RunRecord):
    """A baseline that a sweep's winner is compared with: a linear model, or gradient boosting."""

    kind: Literal["baseline"] = "baseline"
    is_boosting: bool = False


class EnsembleMemberRecord(RunRecord):
    """A member that the rerun of an ensemble trains, in a temporary store."""

    kind: Literal["member"] = "member"


class DeviceCheckRecord(RunRecord):
    """A run of `check-gpu`, in a temporary store."""

    kind: Literal["check"] = "check"


class EnsembleRecord(RunRecord):
    """A weighted ensemble of trials. Its `curves` are those of the member with the largest weight."""

    kind: Literal["ensemble"] = "ensemble"
    trial_keys: list[RunKey] = []  # the trials whose models are the members; if empty, the members are trained


_RECORD_ADAPTER: TypeAdapter[Record] = TypeAdapter(
    Annotated[
        SweepRecord
        | SingleRunRecord
        | TrialRecord
        | FinalistRecord
        | BaselineRecord
        | EnsembleRecord
        | EnsembleMemberRecord
        | DeviceCheckRecord,
        Field(discriminator="kind"),
    ],
    config=ConfigDict(defer_build=True),
)


def parse_record(content: bytes) -> Record:
    """Return the record in the record.json `content` of any format. Raise ValidationError if it is invalid."""
    return _RECORD_ADAPTER.validate_json(migrate_record_json(content))


def format_state_counts(counts: dict[str, int]) -> str:
    """Return the nonzero `counts` by state as text, such as "12 complete, 28 pruned"."""
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count)
