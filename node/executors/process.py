"""Starting a child process in its own session, and ending the child's whole process group."""

import logging
import math
import os
import resource
import signal
import subprocess
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial

import trio
from attrs import define, field

from tallynode.node.executors.launcher import Program
from tallynode.node.executors.reaper import (
    CONFINED,
    KILL_WAIT_SECS,
    marking,
    pidfd_open,
    process_ids,
)
from tallynode.node.executors.sandbox.confine import Sandboxes
from tallynode.node.executors.sandbox.support import with_advice

log = logging.getLogger(__name__)

TERM_GRACE_SECS = 2.0  # The time between SIGTERM and SIGKILL.
# After a program exits, a filter that it started (such as `tee`) may still be passing on output.
LINGER_SECS = 0.5
_MAX_PIPE_BYTES = 1 << 20  # The most that Linux lets an ordinary user's pipe hold.
_SPAWNS_PER_TURN = 8
_POLL_SECS = 0.1
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_INHERITED = frozenset(
    (
        *("PATH", "HOME", "USER", "LOGNAME", "LANG", "LANGUAGE", "TZ", "TMPDIR"),
        *(*_PROXIES, *map(str.lower, _PROXIES)),
        *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
        "NODE_EXTRA_CA_CERTS",
        *("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"),  # GPU hosts and containers set these.
    )
)


def child_environment() -> dict[bytes, bytes]:
    """Return the few variables that a child inherits. The others may hold the node's secrets."""
    return {
        os.fsencode(name): os.fsencode(value)
        for name, value in os.environ.items()
        if name in _INHERITED or name.startswith("LC_")
    }


def describe_exit(returncode: int | None) -> str:
    if returncode is None:
        return "could not be killed"
    if returncode >= 0:
        return f"exit status {returncode}"
    try:
        return f"killed by {signal.Signals(-returncode).name}"
    except ValueError:
        return f"killed by signal {-returncode}"


async def wait_for_exit(process: subprocess.Popen[bytes]) -> None:
    """Wait for the process to exit, and reap it. This needs no thread."""
    while process.poll() is None:
        try:
            pidfd = pidfd_open(process.pid)
        except OSError:
            # Running out of descriptors must not make the daemon lose a running task, so poll.
            await trio.sleep(_POLL_SECS)
            continue
        try:
            await trio.lowlevel.wait_readable(pidfd)
        finally:
            os.close(pidfd)


def read_remaining(pipe: trio.lowlevel.FdStream) -> bytes:
    """Return what the pipe holds at this moment, without waiting for the pipe to close.

    A process that has left the child's group may keep the pipe open for ever.
    """
    try:
        return os.read(pipe.fileno(), _MAX_PIPE_BYTES)
    except BlockingIOError:
        return b""


@define
class _GroupScanner:
    """Finds the process groups that have a live member. All callers share one scan of /proc."""

    _groups: set[int] = field(factory=set)
    _scanned_at: float = -math.inf

    def has_live_member(self, group: int, since: float) -> bool:
        """Return False only if a scan made after the time `since` found no live member."""
        if trio.current_time() - self._scanned_at >= _POLL_SECS:
            try:
                self._groups = {_live_group(pid) for pid in process_ids()}
            except OSError:
                return True
            self._scanned_at = trio.current_time()
        return self._scanned_at < since or group in self._groups


def _live_group(pid: int) -> int:
    """Return the process's group, or 0 if the process is gone or is a zombie."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            state, _parent, group, *_ = file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return 0
    return 0 if state == b"Z" else int(group)


@define
class ChildProcess:
    """A process that leads its own group, and the parent's ends of its three pipes."""

    process: subprocess.Popen[bytes]
    stdin: trio.lowlevel.FdStream
    stdout: trio.lowlevel.FdStream
    stderr: trio.lowlevel.FdStream
    _scanner: _GroupScanner

    async def end(self) -> None:
        """End every process in the group. This cannot be cancelled, but takes a bounded time."""
        with trio.CancelScope(shield=True):
            if not self._signal(signal.SIGTERM):
                return
            self._signal(signal.SIGCONT)  # A stopped process could not act on SIGTERM.
            with trio.move_on_after(TERM_GRACE_SECS):
                await self._wait_for_group()
            if not self._signal(signal.SIGKILL):
                return
            with trio.move_on_after(KILL_WAIT_SECS):
                await self._wait_for_group()
                return
            log.error("process group %d is still there after SIGKILL", self.process.pid)

    def close(self) -> None:
        for pipe in (self.stdin, self.stdout, self.stderr):
            pipe.close()

    async def _wait_for_group(self) -> None:
        await wait_for_exit(self.process)
        since = trio.current_time()
        group = self.process.pid
        # Signal 0 also finds zombies, which in a container may never be reaped. The scan does not.
        while self._signal(0) and self._scanner.has_live_member(group, since):  # noqa: ASYNC110
            await trio.sleep(_POLL_SECS / 4)

    def _signal(self, number: int) -> bool:
        """Signal the group, and return whether the group exists.

        While a group has members, Linux gives its id to no other process.
        """
        try:
            with suppress(PermissionError):
                os.killpg(self.process.pid, number)
        except ProcessLookupError:
            return False
        return True


def _memory_limiter(max_bytes: int | None) -> Callable[[], None] | None:
    """Return the function that limits a child's memory, if there is a limit.

    The limit is on data and not on address space, because Node.js, Go and Java reserve gigabytes
    of address space that they never use.
    """
    if max_bytes is None:
        return None
    if (hard := resource.getrlimit(resource.RLIMIT_DATA)[1]) != resource.RLIM_INFINITY:
        max_bytes = min(max_bytes, hard)
    # This runs between fork and exec. That is safe here, because it is a single call into C and
    # takes no lock that another thread could have held at the fork.
    return partial(resource.setrlimit, resource.RLIMIT_DATA, (max_bytes, max_bytes))


class SpawnFailed(Exception):
    """A program could not be started. The message is for the operator."""


class Spawner:
    """Starts children with this daemon's mark (see reaper.py), until `closed` is set."""

    def __init__(self, mark: int, sandboxes: Sandboxes) -> None:
        self.closed = False
        self.sandboxes = sandboxes
        self._mark = mark
        self._environment = child_environment()
        self._scanner = _GroupScanner()
        self._turns = trio.CapacityLimiter(_SPAWNS_PER_TURN)

    async def wait_for_turn(self) -> None:
        """Spread a burst of spawns over many turns of the event loop, which each spawn blocks."""
        async with self._turns:
            await trio.lowlevel.checkpoint()

    def spawn(self, program: Program, variables: Mapping[str, str]) -> ChildProcess:
        if self.closed:
            raise SpawnFailed("the node is stopping")
        try:
            return self._spawn(program, variables)
        # A ValueError means that a variable holds a NUL, and a SubprocessError means that the
        # memory limit could not be set.
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            cause = f"cannot start {program.argv[0]!r}: {error}"
            raise SpawnFailed(with_advice(program, cause)) from None

    def _spawn(self, program: Program, variables: Mapping[str, str]) -> ChildProcess:
        confinement = self.sandboxes.confinement(program.sandbox) if program.sandbox else None
        variables = {
            **(confinement.variables if confinement else {}),
            **dict(program.env),
            **variables,
        }
        environment = self._environment | {k.encode(): v.encode() for k, v in variables.items()}
        with ExitStack() as always, ExitStack() as on_failure:
            parent_ends, child_ends = [], []
            for child_reads in (True, False, False):
                reading, writing = os.pipe()
                child_ends.append(reading if child_reads else writing)
                always.callback(os.close, child_ends[-1])
                parent_ends.append(trio.lowlevel.FdStream(writing if child_reads else reading))
                on_failure.callback(parent_ends[-1].close)

            def start() -> subprocess.Popen[bytes]:
                return subprocess.Popen(
                    program.argv,
                    stdin=child_ends[0],
                    stdout=child_ends[1],
                    stderr=child_ends[2],
                    cwd=program.directory,
                    env=environment,
                    close_fds=True,
                    start_new_session=True,
                    preexec_fn=_memory_limiter(program.max_memory_bytes),
                )

            with marking(self._mark | CONFINED if confinement else self._mark):
                process = confinement.start(start) if confinement else start()
            on_failure.pop_all()
        return ChildProcess(process, parent_ends[0], parent_ends[1], parent_ends[2], self._scanner)
