"""Makes sure that only one process has a journal open, with a lock file beside the journal."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tallynode.journal.errors import JournalLocked, JournalUnusable

_NETWORK_FILE_SYSTEMS = frozenset(
    {"afs", "beegfs", "ceph", "cifs", "gfs2", "lustre", "nfs", "nfs4", "ocfs2", "smb3", "smbfs"}
    | {
        f"fuse.{name}"
        for name in ("ceph-fuse", "gcsfuse", "glusterfs", "juicefs", "rclone", "s3fs", "sshfs")
    }
)
MOUNTS = Path("/proc/self/mountinfo")


def refuse_network_file_system(path: Path) -> None:
    device = path.resolve().parent.stat().st_dev
    numbers = f"{os.major(device)}:{os.minor(device)}"
    for mount in MOUNTS.read_text(errors="replace").splitlines():
        kind = mount.partition(" - ")[2].partition(" ")[0]
        if mount.split(" ")[2:3] == [numbers] and kind in _NETWORK_FILE_SYSTEMS:
            raise JournalUnusable(
                f"journal {path} is on a network file system ({kind})\n"
                "Its locks and syncs cannot be trusted there. Move the node to a local disk."
            )


def locked(path: Path, holder: str | None) -> JournalLocked:
    process = f"process {holder}" if holder else "another process"
    return JournalLocked(
        f"journal {path} is in use by {process}\n"
        "Nothing was changed. Two nodes on one journal could run a paid task twice.\n"
        "For a second node, use a config file in another directory."
    )


def holder_of(path: Path) -> str | None:
    """Return the id of the process that locks this file, if `/proc/locks` shows one."""
    with suppress(OSError):
        inode = f":{path.stat().st_ino}"
        for line in Path("/proc/locks").read_text().splitlines():
            *_, pid, file, _, _ = line.split()
            if file.endswith(inode):
                return pid
    return None


@contextmanager
def own(path: Path) -> Iterator[None]:
    """Hold the journal's lock file. The kernel releases the lock however the process ends."""
    lock_file = path.with_name(path.name + ".owner")
    try:
        descriptor = os.open(lock_file, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise JournalUnusable(f"cannot open {lock_file}: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pid = os.pread(descriptor, 16, 0).strip()
            raise locked(path, pid.decode() if pid.isdigit() else holder_of(lock_file)) from None
        # The process id only improves an error message, so a full disk must not stop the start.
        with suppress(OSError):
            os.pwrite(descriptor, b"%-15d\n" % os.getpid(), 0)
        yield
    finally:
        os.close(descriptor)
