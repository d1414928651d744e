"""Starting a child in a session of its own, and ending its whole process group."""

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

from tallynode.node.executors.reaper import KILL_WAIT_SECS, marking, pidfd_open, process_ids

log = logging.getLogger(__name__)

TERM_GRACE_SECS = 2.0
# After a program exits, a filter that it started (such as `tee`) may still be passing on output.
LINGER_SECS = 0.5
_MAX_PIPE_BYTES = 1 << 20  # The most that Linux lets an ordinary user's pipe hold.
_SPAWNS_PER_TURN = 8
_POLL_SECS = 0.1
_INHERITED = frozenset({"PATH", "HOME", "USER", "LOGNAME", "LANG", "LANGUAGE", "TZ", "TMPDIR"})


def child_environment() -> dict[bytes, bytes]:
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
    """Wait and reap, without a thread."""
    while process.poll() is None:
        try:
            pidfd = pidfd_open(process.pid)
        except OSError:  # Out of descriptors, which must not lose a running task.
            await trio.sleep(_POLL_SECS)
            continue
        try:
            await trio.lowlevel.wait_readable(pidfd)
        finally:
            os.close(pidfd)


def remainder(pipe: trio.lowlevel.FdStream) -> bytes:
    """What the pipe holds now. Whoever escaped the group may keep it open for ever."""
    try:
        return os.read(pipe.fileno(), _MAX_PIPE_BYTES)
    except BlockingIOError:
        return b""


@define
class Census:
    """The groups that have a live process. One reading of /proc serves all who ask."""

    _groups: set[int] = field(factory=set)
    _taken_at: float = -math.inf

    def has(self, group: int, since: float) -> bool:
        if trio.current_time() - self._taken_at >= _POLL_SECS:
            try:
                self._groups = {_live_group(pid) for pid in process_ids()}
            except OSError:
                return True
            self._taken_at = trio.current_time()
        return self._taken_at < since or group in self._groups


def _live_group(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            state, _parent, group, *_ = file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return 0
    return 0 if state == b"Z" else int(group)


@define
class Child:
    process: subprocess.Popen[bytes]
    stdin: trio.lowlevel.FdStream
    stdout: trio.lowlevel.FdStream
    stderr: trio.lowlevel.FdStream
    _census: Census

    async def end(self) -> None:
        """End what is left of the group. It cannot be cancelled, and takes a bounded time."""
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
        # Zombies count as members, and in a container nobody may ever reap them.
        while self._signal(0) and self._census.has(self.process.pid, since):  # noqa: ASYNC110
            await trio.sleep(_POLL_SECS / 4)

    def _signal(self, number: int) -> bool:
        """Whether the group exists. While it does, Linux gives its id to no other process."""
        try:
            with suppress(PermissionError):
                os.killpg(self.process.pid, number)
        except ProcessLookupError:
            return False
        return True


def _memory_limiter(max_bytes: int | None) -> Callable[[], None] | None:
    """It limits data, not address space, of which Node.js, Go and Java reserve gigabytes."""
    if max_bytes is None:
        return None
    if (hard := resource.getrlimit(resource.RLIMIT_DATA)[1]) != resource.RLIM_INFINITY:
        max_bytes = min(max_bytes, hard)
    # Between fork and exec: one call into C, which takes no lock that another thread could hold.
    return partial(resource.setrlimit, resource.RLIMIT_DATA, (max_bytes, max_bytes))


class SpawnFailed(Exception):
    """No program ran. The message is for the operator."""


class Spawner:
    def __init__(self, mark: int) -> None:
        self.closed = False
        self._mark = mark
        self._environment = child_environment()
        self._census = Census()
        self._turns = trio.CapacityLimiter(_SPAWNS_PER_TURN)

    async def take_turn(self) -> None:
        """A spawn blocks the event loop briefly, so a burst of them is spread over many turns."""
        async with self._turns:
            await trio.lowlevel.checkpoint()

    def spawn(
        self,
        argv: tuple[str, ...],
        directory: str,
        variables: Mapping[str, str],
        max_memory_bytes: int | None = None,
    ) -> Child:
        if self.closed:
            raise SpawnFailed("the node is stopping")
        try:
            return self._spawn(argv, directory, variables, max_memory_bytes)
        # ValueError: a NUL in the environment. SubprocessError: the limit could not be set.
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            raise SpawnFailed(f"cannot start {argv[0]!r}: {error}") from None

    def _spawn(
        self,
        argv: tuple[str, ...],
        directory: str,
        variables: Mapping[str, str],
        max_memory_bytes: int | None,
    ) -> Child:
        environment = self._environment | {k.encode(): v.encode() for k, v in variables.items()}
        with ExitStack() as always, ExitStack() as on_failure:
            ours, theirs = [], []
            for child_reads in (True, False, False):
                reading, writing = os.pipe()
                theirs.append(reading if child_reads else writing)
                always.callback(os.close, theirs[-1])
                ours.append(trio.lowlevel.FdStream(writing if child_reads else reading))
                on_failure.callback(ours[-1].close)
            with marking(self._mark):
                process = subprocess.Popen(
                    argv,
                    stdin=theirs[0],
                    stdout=theirs[1],
                    stderr=theirs[2],
                    cwd=directory,
                    env=environment,
                    close_fds=True,
                    start_new_session=True,
                    preexec_fn=_memory_limiter(max_memory_bytes),
                )
            on_failure.pop_all()
        return Child(process, ours[0], ours[1], ours[2], self._census)
