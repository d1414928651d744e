"""Keeping tasks out of a process that has their user."""

import ctypes

_PR_SET_DUMPABLE = 4  # Fixed by Linux.


def close_to_tasks(name: str) -> None:
    """They can then neither trace this process, nor read its memory or open its descriptors."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0)) != 0:
        raise OSError(ctypes.get_errno(), f"cannot close the {name}'s memory to tasks")
