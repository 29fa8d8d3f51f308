"""A command's session: its store, its MLflow tracker and its progress display. Also the check for untrusted code."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from pipeline.config.schema import RunConfig, StoreConfig
from pipeline.config.tree import flatten_tree
from pipeline.errors import DensesweepError, InputError
from pipeline.orchestration.progress import ProgressDisplay
from pipeline.store.store import Store
from pipeline.system.imports import raise_gc_threshold
from pipeline.tracking.tracker import Tracker
from pipeline.tracking.tracking_target import TrackingTarget

TRUST_CODE_HINT = "To run it, add --trust-code, or in Python trust_code=True."


@dataclass(frozen=True)
class Session:
    """The resources of one command or API call. Create it with `open_session`."""

    tracking_target: TrackingTarget
    tracker: Tracker
    display: ProgressDisplay
    start_time: float = field(default_factory=time.monotonic)

    @property
    def store(self) -> Store:
        return self.tracking_target.store

    def check_database(self) -> None:
        """Raise if the tracking URI is an external database whose schema this version of MLflow would migrate."""
        if self.tracking_target.external_uri and not self.tracking_target.is_server:
            from sqlalchemy.exc import DBAPIError

            from pipeline.tracking.database import require_matching_schema

            with suppress(DBAPIError):  # an outage must not block training, and the writer checks again
                require_matching_schema(self.tracking_target)


@contextmanager
def open_session(
    store_config: StoreConfig, quiet: bool = False, *, create_missing: bool = False, offline: bool = False
) -> Iterator[Session]:
    """Yield a session on the store in `store_config`, and stop its tracker on exit.

    `quiet` silences stderr, `create_missing` creates a store that does not exist, and `offline` disables MLflow.
    If the work fails with a DensesweepError other than InputError, its records are synced before that is raised.
    """
    display = ProgressDisplay(quiet)
    tracking_target = TrackingTarget.from_config(store_config, create_missing=create_missing)
    tracker = Tracker(tracking_target, display.log_message, offline=offline)
    session = Session(tracking_target, tracker, display)
    if create_missing:
        session.check_database()
    try:
        with raise_gc_threshold():  # most of a call's imports happen in here
            yield session
    except DensesweepError as error:
        if not isinstance(error, InputError):
            tracker.flush()
        raise
    finally:
        tracker.stop()


def find_custom_code(config: RunConfig) -> str | None:
    """Return the dotted name of a custom model or metric in `config` or in its ensemble's members, or else None."""
    run_values = flatten_tree({"train": config.train.model_dump(), "model": config.model.model_dump()})
    for values in [run_values, *(flatten_tree(member.settings) for member in config.ensemble)]:
        metric = str(values.get("train.metric"))
        if dotted_name := values.get("model._target_") or (metric if "." in metric else None):
            return str(dotted_name)
    return None


def require_trust(config: RunConfig, trust_code: bool) -> None:
    """Raise InputError if `config`, which may come from anyone, names custom code and `trust_code` is false."""
    if (dotted_name := find_custom_code(config)) and not trust_code:
        raise InputError(f"This run's config names code outside densesweep: {dotted_name}. {TRUST_CODE_HINT}")
