"""Decides what a client may do, from the credentials that the kernel reports for its socket."""

import os
import socket
import struct
from array import array
from enum import Enum

import trio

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
    _, user, group = _UCRED.unpack(
        stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    )
    if user in (0, os.geteuid()):
        return AccessLevel.FULL
    if read_group is not None and (
        group == read_group or read_group in _supplementary_groups(stream)
    ):
        return AccessLevel.READ
    return AccessLevel.NONE


def _supplementary_groups(stream: trio.SocketStream) -> list[int]:
    """Return the groups that the client had when it connected. /etc/group may not list them."""
    try:
        found = stream.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _GROUPS_BYTES)
    except OSError:
        return []
    return array("I", found).tolist()
