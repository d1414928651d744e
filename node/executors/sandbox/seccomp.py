"""The seccomp filter, which refuses the system calls that Landlock does not control.

A filter sees only the number of a call and its integer arguments, and never a path. The filter is
a program in classic BPF, as seccomp(2) describes.
"""

import errno
import os
import platform
import stat
import struct
import sys
from collections.abc import Iterator

from attrs import frozen

from tallynode.node.executors.reaper import RLIMIT_LOCKS
from tallynode.node.executors.sandbox import landlock

# Fixed by Linux. Each call has its number on x86-64, and then the number that ARM64 and RISC-V
# share. None means that the architecture has no such call.
_NUMBERS = {
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "fcntl": (72, 25),
    "io_uring_setup": (425, 425),
    "ioprio_set": (251, 30),
    "kill": (62, 129),
    "open": (2, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "pidfd_send_signal": (424, 424),
    "prlimit64": (302, 261),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "sched_setaffinity": (203, 122),
    "sched_setattr": (314, 274),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "setpriority": (141, 140),
    "setrlimit": (160, 164),
    "tgkill": (234, 131),
    "tkill": (200, 130),
    "truncate": (76, 45),
}
# Each architecture's AUDIT_ARCH value, and its column in the table above. All are little-endian.
_ARCHITECTURES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1), "riscv64": (0xC00000F3, 1)}
_FIRST_X32_NUMBER = 0x40000000
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_LOAD, _AND, _JUMP_IF_EQUAL, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_WORD = 0xFFFFFFFF
_F_SETOWN = 8
_IOPRIO_WHO_PROCESS = 1
INSTRUCTION = struct.Struct("=HBBI")


@frozen
class _Condition:
    """Compares the bits in `mask` of one half of an argument with `value`."""

    argument: int
    value: int
    is_equal: bool = True
    mask: int = _WORD
    high_half: bool = False


@frozen
class _Refusal:
    """A call that fails with `error` if all the conditions hold."""

    call: str
    conditions: tuple[_Condition, ...] = ()
    error: int = errno.EPERM


def _is(argument: int, value: int, mask: int = _WORD) -> _Condition:
    return _Condition(argument, value, mask=mask)


def _is_not(argument: int, value: int, mask: int = _WORD, high_half: bool = False) -> _Condition:
    return _Condition(argument, value, False, mask, high_half)


def _refusals() -> Iterator[_Refusal]:
    daemon = os.getpid()
    # No process may change the limits of another, or remove its own mark (see reaper.py).
    yield _Refusal("prlimit64", (_is_not(0, 0),))
    for high_half in (False, True):
        yield _Refusal("prlimit64", (_is(1, RLIMIT_LOCKS), _is_not(2, 0, high_half=high_half)))
    yield _Refusal("setrlimit", (_is(0, RLIMIT_LOCKS),))
    # A task of root owns the system's programs, and could otherwise make one of them setuid.
    for call, mode in (("chmod", 1), ("fchmod", 1), ("fchmodat", 2), ("fchmodat2", 2)):
        yield _Refusal(call, (_is_not(mode, 0, stat.S_ISUID | stat.S_ISGID),))
    for call in ("sched_setaffinity", "sched_setattr", "sched_setparam", "sched_setscheduler"):
        yield _Refusal(call, (_is(0, daemon),))
    for call, one_process in (
        ("setpriority", os.PRIO_PROCESS),
        ("ioprio_set", _IOPRIO_WHO_PROCESS),
    ):
        yield _Refusal(call, (_is_not(0, one_process),))
        yield _Refusal(call, (_is(1, daemon),))
    if landlock.abi() < landlock.ABI_SCOPES:
        for call in ("tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"):
            yield _Refusal(call, (_is(0, daemon),))
        # The group is 0 if its leader is outside this process id namespace.
        for target in {daemon, -os.getpgrp(), -1} - {0}:
            yield _Refusal("kill", (_is(0, target),))
            yield _Refusal("fcntl", (_is(1, _F_SETOWN), _is(2, target)))
        yield _Refusal("pidfd_send_signal", error=errno.ENOSYS)
    if landlock.abi() < landlock.ABI_TRUNCATE:
        yield _Refusal("truncate", error=errno.EACCES)
        # O_TRUNC empties a file even in the two access modes that need no right to write.
        for call, flags in (("open", 1), ("openat", 2)):
            for access in (os.O_RDONLY, os.O_ACCMODE):
                truncates = _is(flags, access | os.O_TRUNC, os.O_ACCMODE | os.O_TRUNC)
                yield _Refusal(call, (truncates,), errno.EACCES)
        # These calls take their flags from memory, which a filter cannot read.
        yield _Refusal("openat2", error=errno.ENOSYS)
        yield _Refusal("io_uring_setup", error=errno.ENOSYS)


def _instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    """Encode one instruction. A jump gives the number of instructions that it skips."""
    return INSTRUCTION.pack(code, if_true, if_false, value & _WORD)


def _compile(refusal: _Refusal, number: int) -> list[bytes]:
    """Return instructions that refuse the call, or else continue with the next refusal."""
    rest = [_instruction(_RETURN, _FAIL | refusal.error)]
    for condition in reversed(refusal.conditions):
        jumps = (0, len(rest)) if condition.is_equal else (len(rest), 0)
        offset = _ARGUMENTS_OFFSET + 8 * condition.argument + 4 * condition.high_half
        rest[:0] = (
            _instruction(_LOAD, offset),
            _instruction(_AND, condition.mask),
            _instruction(_JUMP_IF_EQUAL, condition.value, *jumps),
        )
    is_the_call = _instruction(_JUMP_IF_EQUAL, number, 0, len(rest))
    return [_instruction(_LOAD, _NUMBER_OFFSET), is_the_call, *rest]


def knows_this_architecture() -> bool:
    return platform.machine() in _ARCHITECTURES and sys.maxsize > _WORD


def build_filter() -> bytes:
    """Return the filter for the children of this process."""
    architecture, column = _ARCHITECTURES[platform.machine()]
    # The 32-bit interfaces number their calls differently, so they are refused altogether.
    unknown = _instruction(_RETURN, _FAIL | errno.ENOSYS)
    program = [
        _instruction(_LOAD, _ARCHITECTURE_OFFSET),
        _instruction(_JUMP_IF_EQUAL, architecture, 1, 0),
        unknown,
        _instruction(_LOAD, _NUMBER_OFFSET),
        _instruction(_JUMP_IF_AT_LEAST, _FIRST_X32_NUMBER, 0, 1),
        unknown,
    ]
    for refusal in _refusals():
        if (number := _NUMBERS[refusal.call][column]) is not None:
            program += _compile(refusal, number)
    return b"".join((*program, _instruction(_RETURN, _ALLOW)))
