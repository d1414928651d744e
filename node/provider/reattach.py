"""Following work that goes on outside the daemon and its workers, and so outlives both.

Only the process that claimed a task sends its `run`, and only once. Whatever goes wrong after
that leads to an `attach` or an `abort`, and neither starts anything.
"""

import logging
import math
from collections.abc import Callable
from typing import Literal

import trio
from attrs import evolve
from msgspec.structs import replace

from tallynode.journal.admissions import Admission, ExecutorSpec, ExternalRun, Key, Phase
from tallynode.journal.values import SECOND
from tallynode.node.executors import outcomes
from tallynode.node.executors.launcher import Job, Launcher, Outcome
from tallynode.node.provider import events as on
from tallynode.node.provider.catalog import Catalog
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.node.support.aio import backoff

log = logging.getLogger(__name__)

ABORT_SECS = 60  # After that nobody knows whether the work has stopped.
FIRST_PAUSE_SECS = 0.1
LONGEST_PAUSE_SECS = 5.0
_SLACK_SECS = 5  # So that the time limit is met here first, and not in the launcher.


def outside_of(recipe: ExecutorSpec, now: int) -> ExternalRun | None:
    """What is stored with the claim of a task that runs by this recipe."""
    if recipe.worker is None or not recipe.worker.reattach:
        return None
    return ExternalRun(executor_spec=recipe, started_at=now)


def note_cancel(key: Key, draft: Transaction) -> bool:
    """Whether the task's work goes on outside, and so will now be ended even after a crash."""
    it = draft.find(key)
    if it is None or it.phase is not Phase.RUNNING or it.external_run is None:
        return False
    if not it.external_run.cancelled:
        draft.apply(it, on.CancelAsked())
    return True


def _later(job: Job, verb: Literal["attach", "abort"]) -> Job:
    """Without its input, which may be large and is of no use to what must start nothing."""
    return evolve(job, verb=verb, prompt="", attachments=())


class Tracker:
    def __init__(
        self,
        book: AdmissionStore,
        catalog: Catalog,
        launcher: Launcher,
        admission: Admission,
        outside: ExternalRun,
        on_handle: Callable[[], None],
    ) -> None:
        self._book = book
        self._catalog = catalog
        self._launcher = launcher
        self._admission = admission
        self._outside = outside
        self._on_handle = on_handle  # Called once a restart would lose nothing.
        self._stop = trio.Event()  # The buyer has cancelled, or the time is up.
        self._trouble = ""

    async def follow(self, job: Job, cancel: trio.Event) -> Outcome:
        outside, limit = self._outside, self._outside.executor_spec.timeout_secs
        job = evolve(job, timeout_secs=limit, started_at=outside.started_at // SECOND)
        job = evolve(job, deadline=job.started_at + limit + 1)
        left = min(limit, limit + (outside.started_at - self._book.now()) / SECOND)
        deadline = trio.current_time() + left
        if outside.cancelled:
            cancel.set()
        if cancel.is_set() or left <= 0:
            self._stop.set()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stop_at, deadline, cancel)
            ending = await self._watch(job, deadline)
            nursery.cancel_scope.cancel()
        if ending is None:
            if cancel.is_set():
                await self._book.commit_with_retry(
                    lambda draft: note_cancel(self._admission.key, draft)
                )
            ending = await self._abort(job)
            if ending.kind == "cancelled" and not cancel.is_set():
                return outcomes.timed_out(job)
        return ending

    async def _stop_at(self, deadline: float, cancel: trio.Event) -> None:
        with trio.move_on_at(deadline):
            await cancel.wait()
        self._stop.set()

    async def _watch(self, job: Job, deadline: float) -> Outcome | None:
        """None if the work may still go on, and is to be ended."""
        if self._outside.resumed:
            self._on_handle()
        else:
            ending = await self._ask(job, deadline, self._stop)
            if ending.final or ending.kind == "not_started":
                return ending
            if ending.unseen:
                return outcomes.not_started("no worker read the job before it was withdrawn")
        job, pauses = _later(job, "attach"), backoff(FIRST_PAUSE_SECS, LONGEST_PAUSE_SECS)
        while not self._stop.is_set():
            known = self._outside.handle
            ending = await self._ask(job, deadline, self._stop)
            if ending.final:
                return ending
            if known is not None or self._outside.handle is None:
                with trio.move_on_after(next(pauses)):
                    await self._stop.wait()
        return None

    async def _abort(self, job: Job) -> Outcome:
        job, pauses = _later(job, "abort"), backoff(FIRST_PAUSE_SECS, LONGEST_PAUSE_SECS)
        deadline = trio.current_time() + ABORT_SECS
        while trio.current_time() < deadline:
            if (ending := await self._ask(job, deadline, trio.Event())).final:
                return ending
            await trio.sleep(next(pauses))
        why = f"its work could not be ended in {ABORT_SECS} s, and may go on: {self._trouble}"
        return Outcome("lost", log=why)

    async def _ask(self, job: Job, deadline: float, stop: trio.Event) -> Outcome:
        seconds = math.ceil(max(0, deadline - trio.current_time())) + _SLACK_SECS
        program = self._catalog.program(self._recipe())
        request = evolve(job, program=program, timeout_secs=seconds, handle=self._outside.handle)
        ending = await self._launcher.run(request, stop)
        if ending.handle is not None:
            await self._store(ending.handle)
        elif not ending.final and not stop.is_set():
            if not self._trouble:
                it = self._admission
                log.warning("task %r of %s: lost sight of its work", it.task_id, it.owner)
            self._trouble = ": ".join(filter(None, (ending.error, ending.log))) or "no answer"
        return ending

    def _recipe(self) -> ExecutorSpec:
        """Today's, for a moved script or a new key, unless that would look in another place."""
        then = self._outside.executor_spec
        now = self._catalog.current(self._admission).executor_spec
        if now.worker is None or then.worker is None or not now.worker.reattach:
            return then
        if now.worker.builtin != then.worker.builtin:
            return then
        return now if now.worker.builtin is None or now.argv[1:] == then.argv[1:] else then

    async def _store(self, handle: str) -> None:
        if handle == self._outside.handle:
            return
        self._outside = outside = replace(self._outside, handle=handle)

        def store(draft: Transaction) -> None:
            if (it := draft.require(self._admission.key)).phase is Phase.RUNNING:
                draft.apply(it, on.HandedOver(replace(it.external_run or outside, handle=handle)))

        await self._book.commit_with_retry(store)
        self._on_handle()
