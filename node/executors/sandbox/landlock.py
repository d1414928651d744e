"""The kernel's Landlock interface, as landlock(7) describes it.

A ruleset can only allow access. A rule belongs to an inode, and a rule on a directory covers
everything below that directory. Each version of the interface (its ABI) controls more actions.
"""

import os
import stat
import struct
from functools import cache

from tallynode.node.executors.reaper import system_call

# Fixed by Linux.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_QUERY_VERSION = 1
_RULE_PATH_BENEATH = 1
_EXECUTE, WRITE_FILE, _READ_FILE, LIST = 1 << 0, 1 << 1, 1 << 2, 1 << 3
_MAKE_DEVICES = 1 << 6 | 1 << 11
_RIGHTS_OF_ABI_1 = (1 << 13) - 1
_REFER, TRUNCATE, CONNECT = 1 << 13, 1 << 14, 1 << 16
_SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS = 0b11
# The first ABI that controls each action.
ABI_REFER, ABI_TRUNCATE, ABI_SCOPES, ABI_CONNECT = 2, 3, 6, 9

READ = _EXECUTE | _READ_FILE
WRITE = _RIGHTS_OF_ABI_1 & ~_MAKE_DEVICES | _REFER | TRUNCATE | CONNECT  # This includes READ.
_RIGHTS_OF_A_FILE = READ | WRITE_FILE | TRUNCATE | CONNECT


@cache
def abi() -> int:
    """Return the kernel's ABI, or 0 if Landlock is missing, disabled or filtered out."""
    try:
        return system_call(_CREATE_RULESET, 0, 0, _QUERY_VERSION)
    except OSError:
        return 0


class Ruleset:
    """Denies every action that this kernel can control, except those that `allow` adds."""

    def __init__(self) -> None:
        self._handled = _RIGHTS_OF_ABI_1
        for first, right in ((ABI_REFER, _REFER), (ABI_TRUNCATE, TRUNCATE), (ABI_CONNECT, CONNECT)):
            self._handled |= right if abi() >= first else 0
        scopes = _SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS if abi() >= ABI_SCOPES else 0
        # An older kernel accepts the fields that it does not know, provided that they are zero.
        attributes = struct.pack("=QQQ", self._handled, 0, scopes)
        self._descriptor = system_call(_CREATE_RULESET, attributes, len(attributes), 0)

    def allow(self, path: str, rights: int) -> None:
        """Add a rule. A symbolic link, or a path that this user cannot reach, gets no rule."""
        try:
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return
        try:
            mode = os.fstat(descriptor).st_mode
            rights &= self._handled if stat.S_ISDIR(mode) else self._handled & _RIGHTS_OF_A_FILE
            if rights and not stat.S_ISLNK(mode):
                rule = struct.pack("=Qi", rights, descriptor)
                system_call(_ADD_RULE, self._descriptor, _RULE_PATH_BENEATH, rule, 0)
        finally:
            os.close(descriptor)

    def enforce(self) -> None:
        """Restrict the calling thread, and every process that the thread starts, for good."""
        system_call(_RESTRICT_SELF, self._descriptor, 0)

    def close(self) -> None:
        os.close(self._descriptor)
