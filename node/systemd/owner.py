"""Root works on a node as the node's user, and so leaves no file that the daemon cannot open."""

import os
from pathlib import Path

from tallynode.config import layout

# Fixed by Linux.
_PR_SET_KEEPCAPS = 8
_CAPABILITY_VERSION_3 = 0x20080522
_READ_ANYTHING = 1 << 2  # CAP_DAC_READ_SEARCH


def become_owner(directory: Path) -> None:
    """For good, and before any thread starts. Of root's powers only that of reading is kept.

    So a backup or a credential in a place of root's can still be read.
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
    # Effective and permitted. In a container root may lack it, and then keeps nothing.
    if libc.capset(header, (ctypes.c_uint32 * 6)(_READ_ANYTHING, _READ_ANYTHING)) != 0:
        libc.capset(header, (ctypes.c_uint32 * 6)())
