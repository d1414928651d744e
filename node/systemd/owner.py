"""Running root's commands as the node's user, so that the daemon can open what they create."""

import os
from pathlib import Path

from tallynode.config import layout

# Fixed by Linux.
_PR_SET_KEEPCAPS = 8
_CAPABILITY_VERSION_3 = 0x20080522
_READ_ANYTHING = 1 << 2  # CAP_DAC_READ_SEARCH


def become_owner(directory: Path) -> None:
    """If this process is root, switch permanently to the user who owns the node's directory.

    Call this before any thread starts, because capabilities belong to one thread. The process keeps
    only root's capability to read any file, so that it can read a backup or a credential of root's.
    """
    if os.geteuid() != 0:
        return
    if not any(os.path.lexists(directory / name) for name in (layout.CONFIG, layout.JOURNAL)):
        return
    if (uid := directory.stat().st_uid) == 0:
        return
    import ctypes
    import pwd

    try:
        user = pwd.getpwuid(uid)
        gid, groups = user.pw_gid, os.getgrouplist(user.pw_name, user.pw_gid)
    except KeyError:
        gid, groups = directory.stat().st_gid, []
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_KEEPCAPS, ctypes.c_ulong(1))
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    # The first two numbers are the effective and the permitted capabilities. In a container, root
    # may lack this capability, and the process then keeps none.
    if libc.capset(header, (ctypes.c_uint32 * 6)(_READ_ANYTHING, _READ_ANYTHING)) != 0:
        libc.capset(header, (ctypes.c_uint32 * 6)())
