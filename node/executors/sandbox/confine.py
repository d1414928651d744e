"""Starts a process inside its service's sandbox.

Landlock, seccomp and capabilities all apply to one thread, and a child inherits them from the
thread that starts the child. So each process is started by a new thread, which restricts itself
first and then ends. Restricting the child instead would need `fork`, which copies the daemon's page
tables and takes milliseconds, whereas this way `subprocess` uses `vfork`.
"""

import _thread
import ctypes
import os
import site
import struct
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cached_property
from typing import TypeVar

from attrs import frozen

from tallynode.node.executors.dumpable import make_undumpable
from tallynode.node.executors.launcher import Sandbox
from tallynode.node.executors.reaper import LIBC, checked
from tallynode.node.executors.sandbox import landlock, seccomp
from tallynode.node.executors.sandbox.directories import ServiceDirectories, make_task_directories
from tallynode.node.executors.sandbox.rules import Rules
from tallynode.node.executors.sandbox.support import why_unsupported

T = TypeVar("T")

MAX_CACHED_RULESETS = 128  # Each holds one file descriptor.

# Fixed by Linux.
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 22, 38
_SECCOMP_MODE_FILTER = 2
_CAPABILITIES_OF_THIS_THREAD = struct.pack("=Ii", 0x20080522, 0)
_NO_CAPABILITIES = bytes(24)


def _prctl(*arguments: int) -> None:
    checked(LIBC.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0)[:5])))


def _drop_capabilities() -> None:
    """Drop this thread's capabilities. With `no_new_privs`, not even root regains any at `exec`."""
    held = ctypes.create_string_buffer(len(_NO_CAPABILITIES))
    checked(LIBC.capget(_CAPABILITIES_OF_THIS_THREAD, held))
    if held.raw != _NO_CAPABILITIES:  # The runner has none, and its systemd unit forbids `capset`.
        checked(LIBC.capset(_CAPABILITIES_OF_THIS_THREAD, _NO_CAPABILITIES))


def _install_filter(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program)
    count = len(program) // seccomp.INSTRUCTION.size
    header = ctypes.create_string_buffer(struct.pack("HP", count, ctypes.addressof(instructions)))
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(header))


@frozen
class Confinement:
    """One service's restrictions, and the variables that name the service's own directories."""

    variables: dict[str, str]
    rules: Rules
    ruleset: landlock.Ruleset
    seccomp_filter: bytes

    def start(self, start_process: Callable[[], T]) -> T:
        """Call `start_process` in a thread that has these restrictions, and wait for the result."""
        result = Future[T]()

        def restrict_and_start() -> None:
            try:
                _prctl(_PR_SET_NO_NEW_PRIVS, 1)
                _drop_capabilities()
                self.ruleset.enforce()
                _install_filter(self.seccomp_filter)
                result.set_result(start_process())
            except BaseException as error:  # noqa: BLE001 (The caller's thread raises the error.)
                result.set_exception(error)

        try:
            # Unlike `threading.Thread`, this does not wait for the thread to begin.
            _thread.start_new_thread(restrict_and_start, ())
        except RuntimeError as error:  # The limit on threads and processes is reached.
            raise OSError(str(error)) from None
        return result.result()


class Sandboxes:
    """Keeps each service's confinement, and makes a new one when the files have changed."""

    def __init__(self, directories: ServiceDirectories) -> None:
        self.directories = directories
        self._cache: dict[Sandbox, Confinement] = {}

    def confinement(self, sandbox: Sandbox) -> Confinement:
        """Raises OSError if the sandbox cannot be made."""
        known = self._cache.get(sandbox)
        if known and known.rules.are_current():
            return known
        if known or len(self._cache) >= MAX_CACHED_RULESETS:
            self._cache.pop(sandbox if known else next(iter(self._cache))).ruleset.close()
        made = self._cache[sandbox] = self._make(sandbox)
        return made

    def close(self) -> None:
        while self._cache:
            self._cache.popitem()[1].ruleset.close()
        self.directories.close()

    @cached_property
    def _seccomp_filter(self) -> bytes:
        return seccomp.build_filter()

    def _make(self, sandbox: Sandbox) -> Confinement:
        if cause := why_unsupported():
            raise OSError(cause)
        # For a moment, the new process shares its sandbox with a thread of this process.
        make_undumpable("daemon")
        make_task_directories(sandbox)
        home, temporary = self.directories.home(sandbox), self.directories.temporary(sandbox)
        variables = {"HOME": str(home), "TMPDIR": str(temporary)}
        # Python looks in the home for the packages that `pip install --user` has installed.
        if os.path.isdir(os.path.join(site.getuserbase(), "lib")):
            variables["PYTHONUSERBASE"] = site.getuserbase()
        rules, seccomp_filter = Rules(sandbox, home, temporary), self._seccomp_filter
        with ExitStack() as on_failure:
            ruleset = landlock.Ruleset()
            on_failure.callback(ruleset.close)
            for path, rights in rules:
                ruleset.allow(path, rights)
            on_failure.pop_all()
        return Confinement(variables, rules, ruleset, seccomp_filter)
