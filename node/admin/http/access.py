"""Decides what a client may do, from the credentials that the kernel reports for its socket."""

import os
import socket
import struct
from array import array
from enum import Enum

import trio

from tallynode.node.executors.reaper import is_confined

# Fixed by Linux.
_UCRED = struct.Struct("iII")  # The fields are the process id, the user id and the group id.
_SO_PEERGROUPS = 59

_GROUPS_BYTES = 1024  # This is the largest buffer that Python's getsockopt takes: 256 groups.


class AccessLevel(Enum):
    """Root and the daemon's user have FULL access, and members of `read_group` have READ."""

    FULL = "full"
    READ = "read"
    NONE = "none"


def access_of(stream: trio.SocketStream, read_group: int | None) -> AccessLevel:
    pid, user, group = _UCRED.unpack(
        stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    )
    if user == os.geteuid() and _may_be_a_task(pid):
        return AccessLevel.NONE
    if user in (0, os.geteuid()):
        return AccessLevel.FULL
    if read_group is not None and (
        group == read_group or read_group in _supplementary_groups(stream)
    ):
        return AccessLevel.READ
    return AccessLevel.NONE


def _may_be_a_task(pid: int) -> bool:
    """Whether a client with the daemon's user is in a sandbox, or has gone before it was checked.

    Landlock itself refuses a task's connection only from Linux 7.1 on.
    """
    try:
        # The id is 0 for a client outside the daemon's container, which is never its descendant.
        return pid != 0 and is_confined(pid)
    except PermissionError:  # The client's group is not the daemon's, as a task's would be.
        return False
    except ProcessLookupError:  # A task could have left the connection to a child of its own.
        return True


def _supplementary_groups(stream: trio.SocketStream) -> list[int]:
    """Return the groups that the client had when it connected. /etc/group may not list them."""
    try:
        found = stream.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _GROUPS_BYTES)
    except OSError:
        return []
    return array("I", found).tolist()
