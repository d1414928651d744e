"""Who is at the other end of a connection, as the kernel tells it."""

import os
import socket
import struct
from array import array
from enum import Enum

import trio

# Fixed by Linux.
_UCRED = struct.Struct("iII")  # Process, user, group.
_SO_PEERGROUPS = 59

_GROUPS_BYTES = 1024  # The most that Python's getsockopt takes: 256 groups.


class Access(Enum):
    FULL = "full"
    READ = "read"
    NONE = "none"


def access_of(stream: trio.SocketStream, read_group: int | None) -> Access:
    _, user, group = _UCRED.unpack(
        stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    )
    if user in (0, os.geteuid()):
        return Access.FULL
    if read_group is not None and (group == read_group or read_group in _more_groups(stream)):
        return Access.READ
    return Access.NONE


def _more_groups(stream: trio.SocketStream) -> list[int]:
    """Those that the process had when it connected, which /etc/group need not list."""
    try:
        found = stream.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _GROUPS_BYTES)
    except OSError:
        return []
    return array("I", found).tolist()
