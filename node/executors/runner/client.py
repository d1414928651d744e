"""The launcher that hands programs to a runner, which has a user of its own."""

import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from attrs import evolve

from tallynode.node.executors import outcomes
from tallynode.node.executors.hooks import ASK_SECS
from tallynode.node.executors.launcher import Answer, Job, Launcher, NoAnswer, Outcome, Program
from tallynode.node.executors.runner import protocol
from tallynode.node.executors.runner.connection import Call, RunnerLink
from tallynode.node.executors.spool import Spool, unstored
from tallynode.node.support.aio import move_on_when
from tallynode.node.support.errors import Refused

RUNNER_WAIT_SECS = 30.0
OVERDUE_SECS = 30.0  # Well above what a runner needs to end a program and say so.

_LOST = Outcome("lost", error="the task's runner ended", log="the runner went away with the task")


class RemoteLauncher:
    def __init__(self, link: RunnerLink) -> None:
        self._link = link
        self._numbers = itertools.count()

    async def run(self, job: Job, cancel: trio.Event) -> Outcome:
        await trio.lowlevel.checkpoint_if_cancelled()
        if cancel.is_set():
            return outcomes.WITHDRAWN
        call = self._link.enqueue(protocol.Run(next(self._numbers), job))
        call.spool = spool = Spool(job.result_file) if job.result_file else None
        try:
            async with move_on_when(cancel):
                await self._wait(call, RUNNER_WAIT_SECS, job.timeout_secs)
        finally:
            if not call.done.is_set():
                with self._link.cancelling(call), trio.CancelScope(shield=True):
                    await self._wait(call, 0, 0)
        if call.reply is not None and call.reply.ending is not None:
            ending = call.reply.ending
            if ending.in_file and spool and spool.fault:
                return evolve(unstored(spool.fault), log=ending.log)
            return ending
        if call.sent:
            return _LOST
        if cancel.is_set():
            return outcomes.WITHDRAWN
        return outcomes.not_started(f"no runner took it: {self._link.trouble}")

    async def ask(self, argv: tuple[str, ...], directory: str, document: bytes) -> Answer:
        call = self._link.enqueue(protocol.Ask(next(self._numbers), argv, directory, document))
        try:
            await self._wait(call, ASK_SECS, ASK_SECS)
        finally:
            self._link.withdraw(call)
        if call.reply is None:
            raise NoAnswer("the runner is not there")
        if call.reply.answer is None:
            raise NoAnswer(call.reply.why_no_answer)
        return call.reply.answer

    def keep(self, programs: frozenset[Program]) -> None:
        self._link.keep(programs)

    async def _wait(self, call: Call, for_runner_secs: float, for_work_secs: float) -> None:
        if for_runner_secs:
            with trio.move_on_after(for_runner_secs):
                await call.left.wait()
        self._link.withdraw(call)
        patience, spooled = for_work_secs + OVERDUE_SECS, -1
        # A result that is still coming is not overdue.
        while not call.done.is_set() and spooled < (
            spooled := call.spool.size if call.spool else 0
        ):
            with trio.move_on_after(patience):
                await call.done.wait()
            patience = OVERDUE_SECS
        if not call.done.is_set():
            self._link.hang_up("it has stopped answering")
            await call.done.wait()


@asynccontextmanager
async def open_remote_launcher(address: str) -> AsyncIterator[Launcher]:
    """Waits for the runner: a node that can run nothing must not start taking money."""
    link = RunnerLink(address)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(link.stay_connected)
        with trio.move_on_after(RUNNER_WAIT_SECS):
            await link.met.wait()
        if not link.met.is_set():
            raise Refused(
                "no_runner",
                f"no runner at {address}: {link.trouble}\n"
                "See why:  journalctl -u 'tallynode-runner*'",
            )
        yield RemoteLauncher(link)
        nursery.cancel_scope.cancel()
