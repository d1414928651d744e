"""Protecting the memory of a process from tasks that run under the same user."""

import ctypes

_PR_SET_DUMPABLE = 4  # Fixed by Linux.


def make_undumpable(name: str) -> None:
    """Stop the user's processes from tracing this one, or reading its memory or descriptors."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0)) != 0:
        raise OSError(ctypes.get_errno(), f"cannot protect the {name}'s memory from tasks")
