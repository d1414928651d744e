"""Launching each claimed task, and recording its outcome."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import trio
from attrs import evolve
from blake3 import blake3
from msgspec.structs import replace

from tallynode.journal import admissions
from tallynode.journal.admissions import Admission, ExecutorSpec, Key, Phase, Terms
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.node.artifacts.tasks import (
    ResultFile,
    TaskFiles,
    needs_workspace,
    sends_files,
    without_workspace,
)
from tallynode.node.executors import outcomes
from tallynode.node.executors.launcher import Job, Outcome
from tallynode.node.provider import events as on
from tallynode.node.provider.catalog import Catalog
from tallynode.node.provider.live import LiveTasks
from tallynode.node.provider.pricing import with_remainder
from tallynode.node.provider.read_output import RefundedReads, is_mostly_refunded, paid_share
from tallynode.node.provider.reattach import ExternalRunTracker, record_cancel
from tallynode.node.provider.refund_limit import RefundLimit
from tallynode.node.provider.rules import external_run_for
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.node.provider.task_calls import UNANSWERED, CallServices, RunningTask
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.bodies import fits_reply
from tallynode.wire.a2a.documents import OUTCOME_UNKNOWN, Brief, Record, State
from tallynode.wire.a2a.reasons import shorten
from tallynode.wire.artifacts import ref_of

log = logging.getLogger(__name__)

_STOPPED = Outcome("lost", log="the daemon stopped before the task had ended", stopped=True)
_LATEST_TIME = 10**10 - 1  # This has as many digits as any time that a status reply will carry.
_SHORTEST_ERROR_BYTES = 32


class TaskLauncher:
    """Runs claimed tasks, each in a trio task of its own, until their outcomes are on disk."""

    def __init__(
        self,
        services: CallServices,
        store: AdmissionStore,
        catalog: Catalog,
        files: TaskFiles,
    ) -> None:
        self.live = LiveTasks()
        self._services = services
        self._nursery = services.nursery
        self._store = store
        self._catalog = catalog
        self._launcher = services.launcher
        self._refunded_reads = RefundedReads(store)
        self._files = files
        # Every launched task has a scope until its outcome is on disk. During that time the task is
        # either running or ended, with the name of its service.
        self._scopes: dict[Key, trio.CancelScope] = {}
        self._running: dict[Key, RunningTask] = {}
        self._ended: dict[Key, str] = {}
        # For each task whose work outlives the daemon: whether a restart could re-attach to it.
        self._can_reattach: dict[Key, bool] = {}
        self._changed = trio.Event()

    def launch(self, admission: Admission, *, confirm_claim: bool = False) -> None:
        """Start a task whose claim is on disk."""
        key = admission.key
        spec, live = self._catalog.current(admission).executor_spec, self.live.open(key)
        live.is_withheld = admission.payment is not None and self._refunded_reads.must_withhold(
            admission.service, admission.owner
        )
        self._running[key] = RunningTask(self._services, admission, spec, live)
        self._scopes[key] = trio.CancelScope()
        if admission.external_run is not None:
            self._can_reattach[key] = False
        self._nursery.start_soon(self._run, key, admission, confirm_claim)

    def adopt(self, admission: Admission) -> None:
        """Take up a task that the journal shows running and that this process has not launched.

        That is either external work after a restart, or a claim whose commit reported a failure.
        """
        if admission.key not in self._running and admission.key not in self._ended:
            is_resumed = admission.external_run is not None and admission.external_run.resumed
            self.launch(admission, confirm_claim=not is_resumed)

    def cancel(self, key: Key) -> bool:
        """Ask a task to end. Return False if the task is not running."""
        if (task := self._running.get(key)) is not None:
            task.cancel.set()
        return task is not None

    def take_reply(self, key: Key, number: int, text: str) -> None:
        """Give a running task the reply to its question, if that question is open."""
        if (task := self._running.get(key)) is not None:
            task.take_reply(number, text)

    async def persist_cancel(self, key: Key) -> None:
        """Journal the cancellation of work that outlives the daemon, so that a crash keeps it."""
        if key in self._can_reattach:
            await self._store.change(partial(record_cancel, key))

    def is_active(self, key: Key) -> bool:
        return key in self._scopes

    @property
    def active(self) -> int:
        """The number of tasks that are running, or whose outcome is not yet on disk."""
        return len(self._scopes)

    @property
    def running(self) -> list[Key]:
        """The tasks that have not ended, except those to which a restart could re-attach."""
        return [key for key in self._running if not self._can_reattach.get(key)]

    @property
    def ended(self) -> list[Key]:
        """The tasks that have ended, and whose outcome is only in memory."""
        return list(self._ended)

    async def wait_ended(self) -> None:
        """Wait until no task is `running`."""
        while not all(map(self._can_reattach.get, self._running)):
            await self._changed.wait()

    async def wait_recorded(self) -> None:
        """Wait until no task is `running` or `ended`."""
        while not all(map(self._can_reattach.get, self._scopes)):
            await self._changed.wait()

    def interrupt_all(self) -> None:
        """End the processes of every task. The tasks are recorded as interrupted, and refunded."""
        for scope in self._scopes.values():
            scope.cancel()

    def unrecorded(self, db: Db, service: str) -> int:
        """Return how many tasks of a service have ended while the journal shows them running."""
        ended = (key for key, name in self._ended.items() if name == service)
        return sum(admissions.is_running(db, key) for key in ended)

    async def _run(self, key: Key, admission: Admission, confirm_claim: bool) -> None:
        if (brief := admission.brief) is None:
            raise LookupError(f"task {admission.task_id!r} was claimed without a brief")
        if confirm_claim:
            # The claim can be read but may not be synced. A successful commit after it syncs both.
            await self._store.commit_with_retry(
                lambda transaction: transaction.apply(transaction.require(key), on.ClaimConfirmed())
            )
        task, terms = self._running[key], self._catalog.current(admission)
        cancel, spec = task.cancel, terms.executor_spec
        outcome, result = _STOPPED, None
        with self._scopes[key] as scope:
            outcome, result = await self._execute(admission, brief, spec, task)
        task.drop_question()
        # At a stop, external work stays running in the journal, and the next start re-attaches.
        if not (scope.cancelled_caught and key in self._can_reattach):
            self._can_reattach.pop(key, None)
            del self._running[key]
            self._ended[key] = admission.service
            self._wake_waiters()
            outcome = _reported_outcome(key, outcome, cancel)
            outcome, remainder = with_remainder(
                admission.terms, admission.price, outcome, self._catalog.assets
            )
            if task.is_unanswered:
                outcome = replace(outcome, log=UNANSWERED)
            digest = result.digest if result else None
            event = event_for(outcome, brief, spec, digest, can_download=_can_download(admission))
            if remainder:
                event = evolve(event, refund_amount=remainder)
            if outcome.kind == "cancelled" and not cancel.is_set():
                event = evolve(event, given_up=True)
            # What the buyer has read decides the payment, so nothing more is read until the commit.
            task.live.is_withheld = outcome.kind != "completed"
            share = paid_share(task.live, outcome, task.time_share_at_last_output)
            if admission.payment and share is not None:
                why = f"{outcome.error}; the partial output was read, so that work is paid for"
                event = evolve(event, outcome=_failed(brief, why), paid_share=share)
            after_commit = partial(self._note_payment, admission, task, outcome, event.paid_share)
            await self._store.commit_with_retry(
                partial(_record, key, terms, outcome, result, event, task.ran_secs, after_commit)
            )
            del self._ended[key]
            self.live.close(key)
            self._services.purchaser.task_ended(admission)
        del self._scopes[key]
        self._wake_waiters()

    def _note_payment(
        self,
        admission: Admission,
        task: RunningTask,
        outcome: Outcome,
        share: float | None,
        is_refunded: bool,
    ) -> None:
        """Let the buyer read the rest of the output, unless the buyer gets its money back."""
        task.live.is_withheld = is_refunded
        is_counted = is_refunded or is_mostly_refunded(share)
        if is_counted and task.live.read_bytes and not outcome.stopped:
            self._refunded_reads.add(admission.service, admission.owner)
            self._nursery.start_soon(self._refunded_reads.save)

    async def _execute(
        self,
        admission: Admission,
        brief: Brief,
        spec: ExecutorSpec,
        task: RunningTask,
    ) -> tuple[Outcome, ResultFile | None]:
        """Hand the task to its executor, with its files if it has any, and wait for the outcome."""
        job = Job(
            program=self._catalog.program(spec),
            id=admission.admission_id,
            task_id=brief.task_id,
            service=admission.service,
            revision=admission.revision,
            prompt=brief.prompt,
            context_refs=brief.context_refs,
            tags=brief.tags,
            timeout_secs=spec.timeout_secs,
            max_output_bytes=spec.max_output_bytes,
        )
        run: Callable[[Job, trio.Event], Awaitable[Outcome]]
        run, cancel = partial(self._launcher.run, report=task.report), task.cancel
        external_run = admission.external_run or external_run_for(spec, admission.updated_at)
        if external_run is not None:
            on_handle = partial(self._note_can_reattach, admission.key)
            run = ExternalRunTracker(
                self._store, self._catalog, self._launcher, admission, external_run, on_handle, task
            ).run
        if not needs_workspace(admission, job):
            return await run(job, cancel), None
        if external_run is not None and external_run.resumed:  # The work has had its inputs.
            return await run(without_workspace(job), cancel), None
        async with self._files.workspace(spec.service) as workspace:
            try:
                job, room = await self._files.prepare_job(admission, brief, job, workspace)
            except (Refused, JournalUnavailable) as error:
                return outcomes.not_started(f"its files could not be prepared: {error}"), None
            outcome = await run(job, cancel)
            return await self._files.collect_result(job, outcome, room)

    def _note_can_reattach(self, key: Key) -> None:
        self._can_reattach[key] = True
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed = trio.Event()


def _reported_outcome(key: Key, outcome: Outcome, cancel: trio.Event) -> Outcome:
    """An owner whose cancellation was accepted must see the task cancelled, even if it finished."""
    if cancel.is_set() and outcome.kind not in ("cancelled", "lost"):
        return replace(outcome, kind="cancelled", unseen=outcome.kind == "not_started")
    if outcome.kind in ("not_started", "lost"):
        # The task's own log is left out, because it may quote the prompt.
        log.warning("task %r of %s: %s; see `task show`", key[1], key[0], outcome.kind)
    return outcome


def _record(
    key: Key,
    terms: Terms,
    outcome: Outcome,
    result: ResultFile | None,
    event: on.Ended,
    ran_secs: float,
    after_commit: Callable[[bool], None],
    transaction: Transaction,
) -> None:
    if (admission := transaction.require(key)).phase is Phase.RUNNING:
        # The output is stored first, because the market reads it when the event is applied.
        if outcome.output:
            admissions.put_output(transaction.db, key, outcome.output)
        elif result and outcome.kind == "completed":
            result.record(transaction.db, transaction.now)
        ended = transaction.apply(admission, event)
        payment = ended.payment
        is_refunded = payment is not None and (
            ended.refund_at is not None
            or (payment.state == "refund_owed" and payment.refund_amount is None)
        )
        transaction.call_after_commit(partial(after_commit, is_refunded))
        if payment is None or event.never_began or event.stopped:
            return
        limit = RefundLimit(transaction.db, terms, transaction.now)
        if is_refunded or is_mostly_refunded(event.paid_share):
            limit.count_refunded(ended.owner, ran_secs)
        else:
            limit.count_paid(ended.owner)


def _can_download(admission: Admission) -> bool:
    """Whether the owner can get a result that does not fit in a status reply. A Net node cannot."""
    return admission.owner.kind != "peer" or sends_files(admission.origin)


def fits_status(brief: Brief, state: State) -> bool:
    """Whether a status reply can carry this brief with this state."""
    return fits_reply(Record(brief, state, _LATEST_TIME))


def event_for(
    outcome: Outcome,
    brief: Brief,
    spec: ExecutorSpec,
    digest: str | None = None,
    *,
    can_download: bool = True,
) -> on.Ended:
    """Turn the outcome of a job into an event, with a state that fits in a status reply.

    `digest` is given if the output is a file in the artifact store.
    """
    match outcome.kind:
        case "completed":
            if digest is None and (inline := _inline_result(brief, outcome.output, spec)):
                return on.Ended(inline, outcome.log)
            ref = ref_of(digest or blake3(outcome.output).hexdigest())
            state = State("completed", result_ref=ref)
            return on.Ended(state, outcome.log, undeliverable=not can_download)
        case "failed":
            return on.Ended(_failed(brief, outcome.error), outcome.log)
        case "not_started":
            return on.Ended(_failed(brief, outcome.error), outcome.log, never_began=True)
        case "cancelled":
            return on.Ended(State("cancelled"), outcome.log, never_began=outcome.unseen)
        case "lost":
            state = State("interrupted", detail=OUTCOME_UNKNOWN)
            return on.Ended(state, outcome.log, stopped=outcome.stopped)


def _inline_result(brief: Brief, output: bytes, spec: ExecutorSpec) -> State | None:
    """Return a state that holds the output itself, or None unless the output is short text."""
    # A command's final newline is dropped. A worker sends a JSON string, so its newline is meant.
    result = output.removesuffix(b"\n") if spec.executor == "command" else output
    with suppress(UnicodeDecodeError):
        state = State("completed", result_ref=result.decode())
        if fits_status(brief, state):
            return state
    return None


def _failed(brief: Brief, error: str) -> State:
    state = State("failed", error=shorten(error))
    if fits_status(brief, state):
        return state
    # JSON escapes have made the shortened text too long, so it is shortened much further.
    return State("failed", error=shorten(error, _SHORTEST_ERROR_BYTES))
