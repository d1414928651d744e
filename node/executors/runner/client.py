"""The launcher that sends each job to the runner, so that tasks run under another user."""

import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from msgspec.structs import replace

from tallynode.node.executors import outcomes
from tallynode.node.executors.hooks import HOOK_TIMEOUT_SECS
from tallynode.node.executors.launcher import (
    Answer,
    CallResult,
    Job,
    Launcher,
    NoAnswer,
    Outcome,
    Program,
    Report,
    ignore_event,
)
from tallynode.node.executors.runner import protocol
from tallynode.node.executors.runner.connection import RunnerCall, RunnerConnection
from tallynode.node.executors.sandbox.directories import make_task_directories
from tallynode.node.executors.spool import Spool
from tallynode.node.support.aio import move_on_when
from tallynode.node.support.errors import Refused

RUNNER_WAIT_SECS = 30.0
OVERDUE_SECS = 30.0  # A runner needs much less time than this to end a program and reply.
_LATE_SECS = 1.0

_LOST = Outcome("lost", error="the task's runner ended", log="the runner went away with the task")


class RemoteLauncher:
    """The daemon's side of the runner."""

    def __init__(self, connection: RunnerConnection) -> None:
        self.states = connection.states
        self._connection = connection
        self._numbers = itertools.count()
        self._jobs: dict[str, RunnerCall] = {}

    async def run(self, job: Job, cancel: trio.Event, report: Report = ignore_event) -> Outcome:
        await trio.lowlevel.checkpoint_if_cancelled()
        if cancel.is_set():
            return outcomes.WITHDRAWN
        call = self._connection.enqueue(protocol.RunJob(next(self._numbers), job))
        call.report, self._jobs[job.id] = report, call
        call.spool = spool = Spool(job.result_file) if job.result_file else None
        try:
            async with move_on_when(cancel):
                await self._wait(
                    call, RUNNER_WAIT_SECS, job.timeout_secs, may_queue=job.verb == "run"
                )
        finally:
            self._jobs.pop(job.id, None)
            if not call.done.is_set():
                with self._connection.cancelling(call), trio.CancelScope(shield=True):
                    await self._wait(call, 0, 0)
        if call.reply is not None and call.reply.outcome is not None:
            outcome = call.reply.outcome
            if outcome.in_file and spool and spool.error:
                return replace(outcomes.not_stored(spool.error), log=outcome.log)
            return outcome
        if call.sent:
            return _LOST
        if cancel.is_set():
            return outcomes.WITHDRAWN
        return outcomes.not_started(f"no runner took the job: {self._connection.last_error}")

    def respond(self, job_id: str, result: CallResult) -> None:
        if (call := self._jobs.get(job_id)) is not None:
            call.began_at = trio.current_time()
            self._connection.respond(job_id, result)

    async def ask(self, program: Program, document: bytes) -> Answer:
        call = self._connection.enqueue(protocol.RunHook(next(self._numbers), program, document))
        try:
            await self._wait(call, HOOK_TIMEOUT_SECS, HOOK_TIMEOUT_SECS)
        finally:
            self._connection.withdraw(call)
        if call.reply is None:
            raise NoAnswer("the runner is not there")
        if call.reply.answer is None:
            raise NoAnswer(call.reply.why_no_answer)
        return call.reply.answer

    def keep(self, programs: frozenset[Program]) -> None:
        for program in programs:
            if program.sandbox:  # The runner's user may not write in the node's directory.
                make_task_directories(program.sandbox)
        self._connection.keep(programs)

    async def _wait(
        self,
        call: RunnerCall,
        send_timeout_secs: float,
        work_timeout_secs: float,
        *,
        may_queue: bool = False,
    ) -> None:
        """Wait for the call to be sent, and then for its reply. A silent runner is disconnected."""
        if send_timeout_secs:
            with trio.move_on_after(send_timeout_secs):
                await call.dequeued.wait()
        self._connection.withdraw(call)
        allowed_secs = work_timeout_secs + OVERDUE_SECS
        deadline = trio.current_time() + allowed_secs
        while not call.done.is_set():
            received_before = call.received_bytes
            with trio.move_on_at(deadline):
                await call.done.wait()
                return
            if trio.current_time() - deadline > _LATE_SECS or call.received_bytes > received_before:
                # The daemon itself was not running, or the runner is still sending the result file.
                deadline = trio.current_time() + OVERDUE_SECS
            elif may_queue:
                # A task's time runs from its start, which it awaits as long as the runner lives.
                deadline = (call.began_at or self._connection.heard_at) + allowed_secs
            if trio.current_time() >= deadline and not call.done.is_set():
                self._connection.disconnect("the runner has stopped answering")
                await call.done.wait()


@asynccontextmanager
async def open_remote_launcher(address: str) -> AsyncIterator[Launcher]:
    """Wait for a runner first, because a node that can run nothing must not take payments."""
    connection = RunnerConnection(address)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(connection.stay_connected)
        with trio.move_on_after(RUNNER_WAIT_SECS):
            await connection.has_connected.wait()
        if not connection.has_connected.is_set():
            raise Refused(
                "no_runner",
                f"no runner at {address}: {connection.last_error}\n"
                "See why:  journalctl -u 'tallynode-runner*'",
            )
        yield RemoteLauncher(connection)
        nursery.cancel_scope.cancel()
