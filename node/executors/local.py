"""The launcher that runs programs as children of this process."""

import logging
import os
import resource
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import trio

from tallynode.config import layout
from tallynode.node.executors import outcomes
from tallynode.node.executors.command import command_state, run_command
from tallynode.node.executors.guardian import guard
from tallynode.node.executors.hooks import Hooks
from tallynode.node.executors.launcher import (
    READY,
    Answer,
    CallResult,
    Job,
    Outcome,
    Program,
    ProgramStates,
    Report,
    Sandbox,
    ignore_event,
)
from tallynode.node.executors.process import TERM_GRACE_SECS, Spawner
from tallynode.node.executors.reaper import (
    ORPHAN_GRACE_SECS,
    PID_BITS,
    RLIMIT_LOCKS,
    end_marked,
    node_marks,
)
from tallynode.node.executors.sandbox.confine import Sandboxes
from tallynode.node.executors.sandbox.directories import ServiceDirectories
from tallynode.node.executors.sandbox.support import explain_denial
from tallynode.node.executors.worker.pool import WorkerPool
from tallynode.node.support.errors import Refused

log = logging.getLogger(__name__)

WANTED_OPEN_FILES = 1 << 16  # Each running command needs three or four descriptors.
CHECK_COMMANDS_SECS = 0.5


class LocalLauncher:
    """Starts a process for each command, and keeps a pool of processes for each worker."""

    def __init__(self, spawner: Spawner, nursery: trio.Nursery) -> None:
        self.states = ProgramStates()
        self._spawner = spawner
        self._nursery = nursery
        self._hooks = Hooks(spawner)
        self._pools: dict[Program, WorkerPool] = {}
        self._commands: frozenset[Program] = frozenset()
        self._catalog_known = False

    async def run(self, job: Job, cancel: trio.Event, report: Report = ignore_event) -> Outcome:
        return explain_denial(job, await self._run(job, cancel, report))

    async def _run(self, job: Job, cancel: trio.Event, report: Report) -> Outcome:
        if job.program.kind == "command":
            return await run_command(self._spawner, job, cancel, report)
        await trio.lowlevel.checkpoint_if_cancelled()
        if cancel.is_set():
            return outcomes.WITHDRAWN
        if self._spawner.closed:
            return outcomes.not_started("the node is stopping")
        if (pool := self._pools.get(job.program)) is None:
            # A program that is not in the catalog gets workers only for as long as it has jobs.
            pool = self._open_pool(job.program)
            if not self._catalog_known:
                pool.keep(True)
        return await pool.run(job, cancel, report)

    def respond(self, job_id: str, result: CallResult) -> None:
        for pool in self._pools.values():
            pool.respond(job_id, result)

    async def ask(self, program: Program, document: bytes) -> Answer:
        return await self._hooks.ask(program, document)

    def temporary_directory(self, sandbox: Sandbox) -> Path:
        """Return a directory to which the programs of this sandbox may write. Raises OSError."""
        return self._spawner.sandboxes.directories.temporary(sandbox)

    def keep(self, programs: frozenset[Program]) -> None:
        if not self._catalog_known and not self._spawner.closed:
            self._nursery.start_soon(self._watch_commands)
        self._catalog_known = True
        for program in self._commands - programs:
            self.states.set(program, READY)
        self._commands = frozenset(program for program in programs if program.kind == "command")
        self._check_commands()
        for program, pool in self._pools.items():
            pool.keep(program in programs)
        # The order of a set differs between processes, and a simulated seed must be repeatable.
        for program in sorted(programs - self._pools.keys(), key=repr):
            if program.kind == "worker" and not self._spawner.closed:
                self._open_pool(program).keep(True)

    async def _watch_commands(self) -> None:
        while True:
            await trio.sleep(CHECK_COMMANDS_SECS)
            self._check_commands()

    def _check_commands(self) -> None:
        for program in self._commands:
            state = command_state(program)
            if state.error and state != self.states.get(program):
                log.warning("a service sells nothing: %s", state.error)
            self.states.set(program, state)

    def _open_pool(self, program: Program) -> WorkerPool:
        on_state = partial(self.states.set, program)
        pool = self._pools[program] = WorkerPool(program, self._spawner, on_state)
        self._nursery.start_soon(self._supervise, program, pool)
        return pool

    async def _supervise(self, program: Program, pool: WorkerPool) -> None:
        try:
            await pool.supervise(self._nursery)
        finally:
            del self._pools[program]


@asynccontextmanager
async def open_local_launcher(
    directory: Path, homes: Path | None = None
) -> AsyncIterator[LocalLauncher]:
    """Open a launcher for the node in `directory`, and end all of its programs on leaving.

    Entering ends every process that an earlier run of this node left behind. So the daemon must
    hold the journal's lock, which proves that no other daemon is running in this directory.

    The services' home directories are made in `homes`, which is in `directory` by default.
    """
    _prepare_this_process()
    marks = node_marks(directory)
    if report := await trio.to_thread.run_sync(end_marked, marks, ORPHAN_GRACE_SECS):
        log.warning("tasks outlived the last run of this node; %s", report)
    mark = marks[os.getpid()]
    directories = ServiceDirectories(homes or directory / layout.HOMES, f"{mark >> PID_BITS:x}")
    await trio.to_thread.run_sync(directories.remove_leftovers)
    spawner = Spawner(mark, Sandboxes(directories))
    # The shield keeps the guardian until the very end, since the daemon may be killed while it is
    # stopping.
    guarding = trio.CancelScope(shield=True)
    async with trio.open_nursery() as nursery:
        await nursery.start(_guard_within, guarding, mark)
        try:
            async with trio.open_nursery() as workers:
                try:
                    yield LocalLauncher(spawner, workers)
                finally:
                    spawner.closed = True
                    workers.cancel_scope.cancel()
        finally:
            try:
                with trio.CancelScope(shield=True):
                    report = await trio.to_thread.run_sync(end_marked, marks, TERM_GRACE_SECS)
                    await trio.to_thread.run_sync(spawner.sandboxes.close)
            finally:
                guarding.cancel()
            if report:
                log.info("stopping: %s", report)


async def _guard_within(
    scope: trio.CancelScope, mark: int, *, task_status: trio.TaskStatus[None]
) -> None:
    with scope:
        await guard(mark, task_status=task_status)


def _prepare_this_process() -> None:
    # reaper.py marks each child by setting this limit to a very large number.
    if resource.getrlimit(RLIMIT_LOCKS)[1] != resource.RLIM_INFINITY:
        why = "the hard limit on file locks (`ulimit -Hx`, LimitLOCKS=) must be unlimited"
        raise Refused("bad_limit", why)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, WANTED_OPEN_FILES)), hard))
    # While SIGCHLD is ignored, Linux discards exit statuses, and every failure would look like 0.
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
