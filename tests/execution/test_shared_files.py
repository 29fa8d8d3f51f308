"""The locks, the journal and the database address through which processes share a store."""

import re
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest

from pipeline.config.schema import StoreConfig
from pipeline.errors import InputError
from pipeline.search.journal import JournalBackend
from pipeline.system.locks import hold_lock, is_locked, require_cross_host_locks
from pipeline.tracking.tracking_target import TrackingTarget


def test_partial_journal_line_is_neither_read_nor_kept(tmp_path):
    journal = JournalBackend(tmp_path / "journal.log")
    journal.append_logs([{"a": 1}])
    with journal.path.open("ab") as file:
        file.write(b'{"b":')
    assert list(journal.read_logs(0)) == [{"a": 1}]
    JournalBackend(journal.path).append_logs([{"c": 3}])
    assert list(journal.read_logs(1)) == [{"c": 3}]
    assert list(journal.read_logs(0)) == [{"a": 1}, {"c": 3}]


def test_printed_sqlite_uri_names_the_same_database(tmp_path):
    def resolve_uri(uri):
        return TrackingTarget.from_config(StoreConfig(dir=str(tmp_path), tracking_uri=uri, checkpoint_seconds=1)).uri

    uri = resolve_uri(f"sqlite:///{tmp_path}/my runs.db?timeout=30")
    assert uri == resolve_uri(uri) == f"sqlite:///{tmp_path}/my%20runs.db?timeout=30"


@pytest.mark.parametrize(
    ("file_system", "mount_options", "expected_error"),
    [
        ("gpfs", "rw", None),
        ("nfs4", "rw,local_lock=flock", None),
        ("nfs4", "rw,local_lock=posix", "local_lock=posix"),
        ("lustre", "rw,localflock", "localflock"),
        ("fuse.sshfs", "rw", "sshfs"),
        ("beegfs", "rw,cfgFile={}/default.conf", "tuneUseGlobalFileLocks"),
        ("beegfs", "rw,cfgFile={}/global.conf", None),
    ],
)
def test_file_system_without_cross_host_locks_is_refused(
    tmp_path, monkeypatch, file_system, mount_options, expected_error
):
    (tmp_path / "default.conf").write_text("# tuneUseGlobalFileLocks = true\ntuneUseGlobalFileLocks = false\n")
    (tmp_path / "global.conf").write_text("tuneUseGlobalFileLocks   = true\n")
    mounts = f"a / ext4 rw 0 0\nb /my\\040scratch {file_system} {mount_options.format(tmp_path)} 0 0\n"
    (tmp_path / "self").mkdir()
    (tmp_path / "self/mounts").write_text(mounts)
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    require_cross_host_locks(Path("/home/me/runs"))
    with pytest.raises(InputError, match=expected_error) if expected_error else nullcontext():
        require_cross_host_locks(Path("/my scratch/runs"))


def test_lock_is_an_open_file_description_lock(tmp_path):
    """Cluster file systems share these between hosts, and they exclude even another open file of the same process."""
    with hold_lock(tmp_path / "lease"), hold_lock(tmp_path / "lease", blocking=False) as second_lock:
        assert not second_lock
        inode = (tmp_path / "lease").stat().st_ino
        assert re.search(rf"OFDLCK +ADVISORY +WRITE .*:{inode} ", Path("/proc/locks").read_text())
        assert is_locked(tmp_path / "lease")
    assert not is_locked(tmp_path / "lease")
