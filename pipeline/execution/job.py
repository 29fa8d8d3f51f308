"""The description of the work that a launcher's workers do."""

from pathlib import Path

from pydantic import BaseModel

from pipeline.config.schema import RuntimeConfig
from pipeline.store.record_types import RunKey


class Job(BaseModel, frozen=True, extra="forbid"):
    """Work on one sweep or single run. Each worker does the runs, then the trials, then the conversions."""

    store_directory: Path
    parent_id: str
    runtime: RuntimeConfig
    run_keys: list[RunKey] = []  # queued records to train
    should_run_trials: bool = False  # whether to claim trials from the parent's study
    conversion_keys: list[RunKey] = []  # runs to convert to ONNX
    max_worker_count: int  # above which a worker would have nothing to do
    data_bytes: int = 0  # of the prepared arrays, which CPU workers share
    network_bytes: int = 0  # of the largest network with its optimizer, per worker
    scoring_bytes: int = 0  # of the predictions in main memory, per worker
    checkpoint_interval_seconds: float = 0
    stall_timeout_seconds: float = 60  # see `Watchdog`
    timeouts_by_kind: dict[str, float | None] = {}  # seconds per run, by the kind of its record
    stage_seconds: dict[str, float] = {}  # the durations of the stages that the command ran, by name
