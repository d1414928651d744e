"""The five RPC services `net.a2a.*`: describe, prepare, submit, status and cancel.

`tally.offer.details` and `tally.queue` are here too, because they complete describe and prepare.
"""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from tallynode.config.model import REFUND_UNRESOLVED_AFTER_SECS
from tallynode.journal.admissions import Admission, Key, Phase
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import SECOND, Owner
from tallynode.node.access.guard import Access, owned
from tallynode.node.access.rules import ELSEWHERE, Caller, profile_refusal, task_refusal
from tallynode.node.executors.launcher import NoAnswer
from tallynode.node.mesh.rpc.dispatch import Handler, Request
from tallynode.node.provider.admission import AdmissionControl
from tallynode.node.provider.catalog import Catalog
from tallynode.node.provider.health import Unhealthy
from tallynode.node.provider.inputs import InputChecker
from tallynode.node.provider.launch import TaskLauncher
from tallynode.node.provider.results import ResultTracker
from tallynode.node.provider.store import AdmissionStore
from tallynode.node.support.errors import Refused
from tallynode.wire import json_codec
from tallynode.wire.a2a import (
    bodies,
    details,
    documents,
    extensions,
    hashes,
    live,
    queue,
    reasons,
    schematic,
)
from tallynode.wire.a2a.bodies import (
    STATUS_BAD_REQUEST,
    STATUS_PAYMENT,
    STATUS_REFUSED,
    unwrap,
    wrap,
)
from tallynode.wire.a2a.documents import Ack, Brief, Busy, PageRequest, Record, Rejected, State
from tallynode.wire.errors import Malformed
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.payments import rates
from tallynode.wire.payments.proof import Proof
from tallynode.wire.rpc.frames import INTERNAL, OK, Headers, Response
from tallynode.wire.trust import Trust

# When the journal cannot be read, status and cancel answer with an error. A status of `null` would
# say that the task is unknown, and a cancel of `false` would say that the task has ended.
_UNREADABLE = Response(INTERNAL, b"the journal is unavailable; try again")


def wire_state(admission: Admission) -> State | None:
    """Return the state that a status reply gives, or None if the task has none yet."""
    return State("running") if admission.phase is Phase.RUNNING else admission.outcome


def _refund_header(admission: Admission, request: Request) -> Headers:
    """Tell a tallynode what it gets back, so that it knows the task's cost as soon as its end."""
    payment = admission.payment
    if request.trust is Trust.SEALED and payment and payment.state in ("refund_owed", "refunded"):
        return ((extensions.REFUND_HEADER, payment.refund.amount.encode()),)
    return ()


class TaskServices:
    """Decodes the `net.a2a.*` calls, passes them on, counts refusals and encodes the replies."""

    def __init__(
        self,
        store: AdmissionStore,
        catalog: Catalog,
        inputs: InputChecker,
        admission_control: AdmissionControl,
        tasks: TaskLauncher,
        results: ResultTracker,
        access: Access,
        counters: Counter[str],
        market_record: Callable[[Owner, str], Record | None] | None,
    ) -> None:
        self._access = access
        self._store = store
        self._catalog = catalog
        self._inputs = inputs
        self._admission_control = admission_control
        self._tasks = tasks
        self._results = results
        self._counters = counters
        self._market_record = market_record

    def handlers(self) -> dict[str, Handler]:
        guarded = {
            documents.PREPARE: self._prepare,
            documents.SUBMIT: self._submit,
            documents.STATUS: self._status,
            documents.CANCEL: self._cancel,
            queue.SERVICE: self._wait_for_slots,
        }
        handlers = {
            name: self._access.reporting_denials(handler) for name, handler in guarded.items()
        }
        return handlers | {documents.DESCRIBE: self._describe, details.SERVICE: self._details}

    async def _describe(self, request: Request) -> Response:
        try:
            after = json_codec.decode(request.body or b"{}", PageRequest).after
        except Malformed as error:
            return Response(STATUS_BAD_REQUEST, self._undecodable(error).encode())
        return Response(OK, json_codec.encode(bodies.page_after(self._catalog.offers, after)))

    async def _details(self, request: Request) -> Response:
        try:
            service_id = details.read_request(request.body)
        except Malformed as error:
            return Response(STATUS_BAD_REQUEST, self._undecodable(error).encode())
        found = self._catalog.details(service_id)
        if found is not None and found.typed:
            try:
                schema = await self._inputs.schema(self._catalog.described[service_id])
                found = replace(found, input_schema=schema)
            except NoAnswer as error:
                found = replace(found, loading=not isinstance(error, Unhealthy))
        return Response(OK, details.write_reply(found))

    async def _prepare(self, request: Request) -> Response:
        try:
            brief = unwrap(request.body, Brief)
        except Malformed as error:
            return Response(OK, wrap(Rejected(self._undecodable(error))))
        caller = self._access.checked_caller(request)
        # A tallynode that has not just described the service says which offer it relies on.
        expected = extensions.header_text(request.headers, extensions.OFFER_HEADER)
        if expected is not None:
            described = self._catalog.described.get(brief.service or "")
            if described is None or hashes.offer_hash(described.offer) != expected:
                return Response(STATUS_REFUSED, b"the offer has changed; describe it again")
        by_rate = extensions.header_text(request.headers, rates.HEADER) is not None
        try:
            reply = await self._admission_control.prepare(
                caller.owner, caller, brief, by_rate=by_rate
            )
        except JournalUnavailable:
            reply = Busy()
        if isinstance(reply, Rejected):
            self._counters["refused_prepare"] += 1
            reply = Rejected(reasons.shorten(reply.reason))
        elif isinstance(reply, Busy):
            self._counters["refused_busy"] += 1
        return Response(OK, wrap(reply))

    async def _wait_for_slots(self, request: Request) -> Response:
        try:
            wanted = load(request.body, queue.QueueRequest)
        except Malformed as error:
            return Response(STATUS_BAD_REQUEST, self._undecodable(error).encode())
        caller = self._access.checked_caller(request)
        described = self._catalog.described.get(wanted.service)
        revision = described.offer.revision if described else None
        brief = Brief("-", "", service=wanted.service, revision=revision)
        if isinstance(terms := self._admission_control.terms_for(caller, brief), str):
            return Response(STATUS_REFUSED, reasons.shorten(terms).encode())
        reply = await self._admission_control.queue.wait(caller.owner, terms, wanted)
        return Response(OK, dump(reply))

    async def _submit(self, request: Request) -> Response:
        try:
            brief = unwrap(request.body, Brief)
        except Malformed as error:
            return Response(OK, wrap(Ack.refused(self._undecodable(error))))
        caller, proof = self._access.checked_caller(request), Proof.read(request.headers)
        try:
            reply = await self._admission_control.submit(caller.owner, caller, brief, proof)
        except JournalUnavailable:
            tool = documents.tool_id(reasons.shorten(brief.service or ""))
            reply = schematic.refusal("journal_unavailable", tool)
        if isinstance(reply, schematic.Schematic):
            self._counters[f"refused_{reply.reason}"] += 1
            header = schematic.HEADER, json_codec.encode(reply)
            return Response(STATUS_PAYMENT, reply.message.encode(), (header,))
        if reply.reason is not None:
            self._counters["refused_submit"] += 1
            reply = Ack.refused(reasons.shorten(reply.reason))
        return Response(OK, wrap(reply))

    async def _status(self, request: Request) -> Response:
        caller, key = self._access.checked_caller(request), self._key(request)
        try:
            if key is not None and key[1].startswith(reasons.MARKET_PREFIX):
                if self._market_record is None or profile_refusal(caller):
                    return Response(OK, wrap(None))
                return Response(OK, wrap(self._market_record(*key)))
            admission = await self._task_for_status(caller, key) if key else None
        except JournalUnavailable:
            return _UNREADABLE
        if admission is None or admission.brief is None or (state := wire_state(admission)) is None:
            return Response(OK, wrap(None))
        if state.state == "interrupted":
            terms = self._catalog.served.get(
                (admission.service, admission.revision), admission.terms
            )
            if terms is not None and terms.executor_spec.interrupted_as_failed:
                state = State("failed", error=f"interrupted: {state.detail}")
        if admission.owner_refused and admission.phase is Phase.FINISHED:
            try:
                await self._results.allow_download(admission)
            except Refused as refunded:
                state = State("failed", error=str(refunded))
            except JournalUnavailable:
                return _UNREADABLE
        self._results.note_status_sent(request.peer, admission)
        record = Record(admission.brief, state, admission.updated_at // SECOND)
        headers = _refund_header(admission, request)
        if (running := self._tasks.live.get(admission.key)) and running.question:
            headers += ((live.QUESTION_HEADER, dump(running.question)),)
        return Response(OK, wrap(record), headers)

    async def _task_for_status(self, caller: Caller, key: Key) -> Admission | None:
        """Return the caller's task. Before raising Denied, see to it that a payment is not lost."""
        admission = self._store.get(key)
        if admission is not None and task_refusal(caller, admission) == ELSEWHERE:
            terms = self._catalog.served.get((admission.service, admission.revision))
            secs = terms.executor_spec.refund_unresolved_after_secs if terms else None
            await self._results.note_owner_refused(admission, secs or REFUND_UNRESOLVED_AFTER_SECS)
        return owned(caller, admission)

    async def _cancel(self, request: Request) -> Response:
        caller = self._access.checked_caller(request)
        if (key := self._key(request)) is None:
            return Response(OK, wrap(False))
        try:
            if owned(caller, self._store.get(key)) is None:
                return Response(OK, wrap(False))
            # A claim may be committed while the release is queued, so a release that fails is
            # followed by a second attempt to cancel the running task.
            done = self._tasks.cancel(key) or await self._admission_control.release(key)
            if not done and owned(caller, self._store.get(key)):
                done = self._tasks.cancel(key)
            if done:
                await self._tasks.persist_cancel(key)
            return Response(OK, wrap(done))
        except JournalUnavailable:
            return _UNREADABLE

    def _key(self, request: Request) -> Key | None:
        try:
            return Owner.peer(request.peer), unwrap(request.body, str)
        except Malformed as error:
            self._undecodable(error)
            return None

    def _undecodable(self, error: Malformed) -> str:
        self._counters["refused_malformed"] += 1
        return reasons.shorten(reasons.undecodable(error))
