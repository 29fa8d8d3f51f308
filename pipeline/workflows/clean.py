"""The `clean` command: garbage collection of the store. Runs and their models are kept."""

from pathlib import Path

from pipeline.config.schema import DataConfig
from pipeline.errors import DensesweepError, InputError
from pipeline.orchestration.data_usage import DataUsage
from pipeline.orchestration.orphaned_state import remove_orphaned_state
from pipeline.orchestration.removal import flush_pending_deletions, remove_paths, require_idle
from pipeline.orchestration.session import Session
from pipeline.stages.download import download_data
from pipeline.store.store import Store
from pipeline.system.files import get_total_bytes


def clean_store(session: Session) -> tuple[int, list[str]]:
    """Remove prepared arrays that can be rebuilt, unused inputs and code, and what killed processes left behind.

    Return the bytes freed, and a message for each prepared directory that was kept.
    Raises DensesweepError if the store is in use.
    """
    store = session.store
    store.require_writable()
    for record in store.records.load_top_level():
        require_idle(session, record)
    with store.locks.hold_usage_lock(exclusive=True) as is_acquired:
        if not is_acquired:
            raise DensesweepError(f"Another command is using {store.root}. Wait for it to finish.")
        removable_paths, messages = _list_removable_data(store)
        freed_bytes = remove_paths(removable_paths)
        for parent_id in store.cleanup.list_orphaned_parents():
            with store.locks.hold_command_lock(parent_id, blocking=True):  # only a `delete` can be holding it
                freed_bytes += get_total_bytes(store.paths.get_tombstone_path(parent_id))
                freed_bytes += get_total_bytes(store.paths.get_work_path(parent_id))
                remove_orphaned_state(session.tracking_target, parent_id)
                store.cleanup.remove_work_directory(parent_id)
        freed_bytes += remove_paths(store.cleanup.list_temporary_paths())
    flush_pending_deletions(session)
    return freed_bytes, messages


def _list_removable_data(store: Store) -> tuple[list[Path], list[str]]:
    """Return the data paths that are unused or can be rebuilt, and a message for each that has lost its source."""
    usage = DataUsage.from_store(store)
    removable_paths, messages = usage.list_unused_paths(), []
    for directory in store.paths.list_prepared_directories():
        sources = [store.locate_input(config) for config in usage.data_configs_by_directory.get(directory, [])]
        if any(map(_is_source_available, sources)):
            removable_paths.append(directory)
        elif sources:
            source_name = sources[0].path or f"the download of {sources[0].name}"
            messages.append(f"Kept {directory}: {source_name} is missing or has changed, so this may be the last copy.")
    return removable_paths, messages


def _is_source_available(data_config: DataConfig) -> bool:
    """Return whether the files of `data_config` are on this machine and unchanged."""
    try:
        # Offline, since a server may have removed the file, or may need a token that was not stored.
        download_data(data_config, offline=True)
    except InputError:
        return False
    return True
