"""Following work that runs in another system, such as Temporal, and so outlives the daemon.

A worker takes three verbs for such work. `run` starts the work and answers with a handle for it.
`attach` waits for work that was started before, and `abort` ends that work. Only the process that
claimed a task sends `run`, and only once. Whatever goes wrong after that leads to `attach` or
`abort`, and neither of those starts anything.
"""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import trio
from msgspec.structs import replace

from tallynode.journal.admissions import Admission, ExecutorSpec, ExternalRun, Key, Phase
from tallynode.journal.values import SECOND
from tallynode.node.executors import outcomes
from tallynode.node.executors.launcher import Job, Launcher, Outcome
from tallynode.node.provider import events as on
from tallynode.node.provider.catalog import Catalog
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.node.provider.task_calls import RunningTask
from tallynode.node.support.aio import backoff

log = logging.getLogger(__name__)

ABORT_SECS = 60  # If the work cannot be ended in this time, the task is recorded as interrupted.
FIRST_PAUSE_SECS = 0.1
LONGEST_PAUSE_SECS = 5.0
# Added to each job's timeout, so that the deadline passes here before it does in the launcher.
_MARGIN_SECS = 5


def record_cancel(key: Key, transaction: Transaction) -> None:
    """Record that a task's external work is to be ended, if that work is still running."""
    admission = transaction.find(key)
    if admission is None or admission.phase is not Phase.RUNNING:
        return
    if admission.external_run is not None and not admission.external_run.cancelled:
        transaction.apply(admission, on.CancelRequested())


def _follow_up(job: Job, verb: Literal["attach", "abort"]) -> Job:
    """Leave out the input, which may be large and is not needed by a job that starts nothing."""
    return replace(job, verb=verb, prompt="", attachments=())


class ExternalRunTracker:
    """Starts or re-attaches to the external work of one task, and follows it to its outcome.

    `on_handle` is called once a restart of the daemon would be able to find the work again.
    """

    def __init__(
        self,
        store: AdmissionStore,
        catalog: Catalog,
        launcher: Launcher,
        admission: Admission,
        external_run: ExternalRun,
        on_handle: Callable[[], None],
        task: RunningTask,
    ) -> None:
        self._task = task
        self._store = store
        self._catalog = catalog
        self._launcher = launcher
        self._admission = admission
        self._run = external_run
        self._on_handle = on_handle
        self._stop = trio.Event()  # Set when the owner has cancelled or the deadline has passed.
        self._last_error = ""

    async def run(self, job: Job, cancel: trio.Event) -> Outcome:
        """Do what `Launcher.run` does. The timeout counts from the claim, across restarts."""
        started_at, timeout = self._run.started_at, self._run.executor_spec.timeout_secs
        job = replace(job, timeout_secs=timeout, started_at=started_at // SECOND)
        job = replace(job, deadline=job.started_at + timeout + 1)
        left = min(timeout, timeout + (started_at - self._store.now()) / SECOND)
        deadline = trio.current_time() + left
        if self._run.cancelled:
            cancel.set()
        if cancel.is_set() or left <= 0:
            self._stop.set()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stop_at, deadline, cancel)
            outcome = await self._wait_for_outcome(job, deadline)
            nursery.cancel_scope.cancel()
        if outcome is None:
            if cancel.is_set():
                await self._store.commit_with_retry(partial(record_cancel, self._admission.key))
            outcome = await self._abort(job)
            if outcome.kind == "cancelled" and not cancel.is_set():
                return outcomes.timed_out(job)
        return outcome

    async def _stop_at(self, deadline: float, cancel: trio.Event) -> None:
        with trio.move_on_at(deadline):
            await cancel.wait()
        self._stop.set()

    async def _wait_for_outcome(self, job: Job, deadline: float) -> Outcome | None:
        """Return None if the work may still be running and must be aborted."""
        if self._run.resumed:
            self._on_handle()
        else:
            outcome = await self._send(job, deadline, self._stop)
            if outcome.final or outcome.kind == "not_started":
                return outcome
            if outcome.unseen:
                return outcomes.not_started("no worker read the job before it was withdrawn")
        job, pauses = _follow_up(job, "attach"), backoff(FIRST_PAUSE_SECS, LONGEST_PAUSE_SECS)
        while not self._stop.is_set():
            had_handle = self._run.handle is not None
            outcome = await self._send(job, deadline, self._stop)
            if outcome.final:
                return outcome
            # After the answer that first names the handle, the next attach follows at once.
            if had_handle or self._run.handle is None:
                with trio.move_on_after(next(pauses)):
                    await self._stop.wait()
        return None

    async def _abort(self, job: Job) -> Outcome:
        job, pauses = _follow_up(job, "abort"), backoff(FIRST_PAUSE_SECS, LONGEST_PAUSE_SECS)
        deadline = trio.current_time() + ABORT_SECS
        while trio.current_time() < deadline:
            if (outcome := await self._send(job, deadline, trio.Event())).final:
                return outcome
            await trio.sleep(next(pauses))
        why = f"the task's work could not be ended in {ABORT_SECS} s, and may go on"
        return Outcome("lost", log=f"{why}: {self._last_error}")

    async def _send(self, job: Job, deadline: float, stop: trio.Event) -> Outcome:
        """Give one job to a worker, and journal the handle if the worker answers with one."""
        seconds = math.ceil(max(0, deadline - trio.current_time())) + _MARGIN_SECS
        program = self._catalog.program(self._executor_spec())
        request = replace(job, program=program, timeout_secs=seconds, handle=self._run.handle)
        self._task.live.expect_output_again()
        outcome = await self._launcher.run(request, stop, self._task.report)
        self._task.drop_question()
        if outcome.handle is not None:
            await self._record_handle(outcome.handle)
        elif not outcome.final and not stop.is_set():
            if not self._last_error:
                owner, task_id = self._admission.key
                log.warning("task %r of %s: its external work cannot be reached", task_id, owner)
            self._last_error = ": ".join(filter(None, (outcome.error, outcome.log))) or "no answer"
        return outcome

    def _executor_spec(self) -> ExecutorSpec:
        """Prefer the current config, which knows of a moved script or a new key.

        Keep the spec from the time of the claim if the current one would look for the work in
        another system, or could not re-attach at all.
        """
        claimed = self._run.executor_spec
        current = self._catalog.current(self._admission).executor_spec
        if current.worker is None or claimed.worker is None or not current.worker.reattach:
            return claimed
        if current.worker.builtin != claimed.worker.builtin:
            return claimed
        is_same_target = current.worker.builtin is None or current.argv[1:] == claimed.argv[1:]
        return current if is_same_target else claimed

    async def _record_handle(self, handle: str) -> None:
        if handle == self._run.handle:
            return
        self._run = replace(self._run, handle=handle)

        def record(transaction: Transaction) -> None:
            if (admission := transaction.require(self._admission.key)).phase is Phase.RUNNING:
                named = replace(admission.external_run or self._run, handle=handle)
                transaction.apply(admission, on.HandleReceived(named))

        await self._store.commit_with_retry(record)
        self._on_handle()
