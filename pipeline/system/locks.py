"""File locks that the kernel or the file server releases when their holder dies, so they need no pids or timeouts.

They are open file description (OFD) locks. As byte-range locks, GPFS shares them between hosts, which it does not do
for `flock`. Unlike POSIX record locks, they belong to one open file and not to the whole process.
"""

import errno
import fcntl
import os
import re
import socket
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from io import FileIO
from pathlib import Path

import psutil

from pipeline.errors import InputError

_LOCAL_LOCK_MOUNT_OPTIONS = {
    "nolock",
    "noflock",
    "localflock",
    "localflocks",
    "local_lock=all",
    "local_lock=posix",
    "nobrl",
}
_LOCAL_LOCK_FILE_SYSTEMS = ("fuse.sshfs", "fuse.s3fs", "fuse.gcsfuse", "fuse.rclone")

type LockContext = AbstractContextManager[FileIO | None]


def _pack_lock_request(lock_type: int) -> bytes:
    """Return C's `struct flock` for a lock of `lock_type` on a whole file."""
    return struct.pack("hhqqi", lock_type, os.SEEK_SET, 0, 0, 0) + bytes(4)


def _acquire_lock(descriptor: int, *, blocking: bool, shared: bool) -> bool:
    """Lock the open file `descriptor`. Return False if it is locked already and `blocking` is false."""
    command = fcntl.F_OFD_SETLKW if blocking else fcntl.F_OFD_SETLK
    try:
        fcntl.fcntl(descriptor, command, _pack_lock_request(fcntl.F_RDLCK if shared else fcntl.F_WRLCK))
    except BlockingIOError, PermissionError:  # POSIX allows either
        return False
    return True


@contextmanager
def hold_lock(path: Path, *, blocking: bool = True, shared: bool = False) -> Iterator[FileIO | None]:
    """Lock the file `path`, which is created if missing, and yield the open file that owns the lock.

    Unless `blocking`, yield None if a conflicting lock is held. Raise InputError if the file system has no locks.
    """
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileIO(path, "a+") as file:
            try:
                is_acquired = _acquire_lock(file.fileno(), blocking=blocking, shared=shared)
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
                raise InputError(f"The file system of {path.parent} has no locks. Choose another store.dir.") from None
            if _is_linked_at(file, path):  # a lock on a file that its previous holder has unlinked excludes nobody
                yield file if is_acquired else None
                return


def _is_linked_at(file: FileIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


class LockRetainer:
    """Keeps a forked child's lock held after the child's death, until its parent calls `release`.

    A lock lasts as long as any reference to its open file, and a descriptor in a socket's queue is such a reference.
    Create it before the fork. The lock is also released once no process has the socket.
    """

    def __init__(self) -> None:
        self._sender, self._receiver = socket.socketpair(type=socket.SOCK_DGRAM)
        self._receiver.setblocking(False)

    def retain(self, lock_file: FileIO) -> None:
        """Queue a reference to `lock_file`, which keeps its lock held until `release`."""
        socket.send_fds(self._sender, [b"\0"], [lock_file.fileno()])

    def release(self) -> None:
        """Drop the oldest retained reference, if there is one."""
        with suppress(BlockingIOError):
            self._receiver.recv(1)  # without an ancillary buffer, the kernel closes the descriptor

    def close(self) -> None:
        self.release()  # closing is not enough, since later children have inherited the socket
        self._sender.close()
        self._receiver.close()


def is_locked(path: Path) -> bool:
    """Return whether any lock is held on `path`, without acquiring one. It needs no write permission."""
    try:
        with path.open("rb") as file:
            conflicting_lock = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _pack_lock_request(fcntl.F_WRLCK))
    except FileNotFoundError:
        return False
    return struct.unpack_from("h", conflicting_lock)[0] != fcntl.F_UNLCK


def require_cross_host_locks(directory: Path) -> None:
    """Raise InputError if `directory` is on a mount whose locks are local to a host: two could train the same trial."""
    mounts = [
        mount for mount in reversed(psutil.disk_partitions(all=True)) if directory.is_relative_to(mount.mountpoint)
    ]
    mount = max(mounts, key=lambda mount: len(mount.mountpoint))
    mount_options = mount.opts.split(",")
    if local_lock_options := _LOCAL_LOCK_MOUNT_OPTIONS.intersection(mount_options):
        cause = f"is mounted with {local_lock_options.pop()}"
    elif mount.fstype in _LOCAL_LOCK_FILE_SYSTEMS:
        cause = f"is a {mount.fstype} mount"
    elif mount.fstype == "beegfs" and not _has_beegfs_global_locks(mount_options):
        cause = "is BeeGFS without tuneUseGlobalFileLocks"
    else:
        return
    raise InputError(f"{mount.mountpoint} {cause}, so hosts cannot share locks there. Choose another store.dir.")


def _has_beegfs_global_locks(mount_options: list[str]) -> bool:
    """Return whether `mount_options`, or else the BeeGFS client's config file, enables tuneUseGlobalFileLocks."""
    config_paths = (option.removeprefix("cfgFile=") for option in mount_options if option.startswith("cfgFile="))
    config_path = Path(next(config_paths, "/etc/beegfs/beegfs-client.conf"))
    config_lines = config_path.read_text("utf-8").splitlines() if os.access(config_path, os.R_OK) else []
    matches = (re.match(r"\s*tuneUseGlobalFileLocks\s*=?\s*(\w*)", line) for line in [*config_lines, *mount_options])
    values = [match[1].lower() for match in matches if match]
    return bool(values) and values[-1] in ("", "1", "true", "yes", "on")
