"""A provider's RPC services as typed calls, for both kinds of provider.

`ProviderClients.get` is the one place that decides whether a peer is a Net node or a tallynode.
`NetProvider` makes one call for each step of Net's protocol. `NativeProvider` sends the same calls
in batches, so that a repeat purchase takes two round trips. The rest of the requester sees only
their common interface, `ProviderClient`.

Every call raises StepError for anything but the answer that was asked for.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import ClassVar, TypeVar

import trio
from attrs import Factory, frozen
from msgspec.structs import replace

from tallynode.config.model import Config
from tallynode.journal.orders import Quoted, Refusal
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.rpc.calls import CallFailed, NoSuchService
from tallynode.node.requester import checks, refusals, task_end
from tallynode.node.requester.checks import PriceOption
from tallynode.node.requester.events import Prepared
from tallynode.node.requester.refusals import StepError, permanent_error, retryable_error
from tallynode.wire import clocks, json_codec
from tallynode.wire.a2a import bodies, details, documents, extensions, hashes, live, queue
from tallynode.wire.a2a.bodies import unwrap, wrap
from tallynode.wire.a2a.details import OfferDetails
from tallynode.wire.a2a.documents import (
    Ack,
    Brief,
    Offer,
    Page,
    PageRequest,
    Record,
    Reservation,
)
from tallynode.wire.errors import Malformed
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.organisation import call_proof
from tallynode.wire.payments import funding, pay, prepaid, quote, rates
from tallynode.wire.payments.pay import Served
from tallynode.wire.payments.proof import Proof
from tallynode.wire.rpc import series
from tallynode.wire.rpc.frames import OK, Headers, Response
from tallynode.wire.rpc.series import SeriesCall

T = TypeVar("T")

CALL_TIMEOUT_SECS = 20.0  # This is above the 15 s for which Net ignores a peer that has restarted.
RELEASE_TIMEOUT_SECS = 2.0
LINK_WAIT_SECS = 5.0
MAX_REMEMBERED_OFFERS = 1024
_NOT_SERVED = "not_served"
_DENIED = call_proof.DENIED.status, call_proof.DENIED.body
_BEFORE_PAYMENT = (documents.DESCRIBE, documents.PREPARE, details.SERVICE, queue.SERVICE)
_CAUSED_BY_CLOCKS = (
    "rejected",
    "bad_quote",
    "provider_error",
    refusals.UNREACHABLE,
    refusals.NOT_ADMITTED,
)


@frozen
class Proposal:
    """Paid work to reserve: the brief as it is sent, the offer, and the price that was chosen."""

    brief: Brief
    offer: Offer  # This has the amounts for the brief's input.
    option: PriceOption
    described: Offer  # This is the offer as the provider lists it.

    @property
    def headers(self) -> Headers:
        """The headers of the prepare, which ask to pay by the offer's rates if it has any."""
        return ((rates.HEADER, b"1"),) if rates.has_rates(self.offer.pricing_terms) else ()


# This makes a proposal for a brief and a priced offer, and uploads the inputs. If a prepaid balance
# pays, the order is prepared already, because it needs no quote. Raises StepError.
Propose = Callable[[Brief, Offer], Awaitable[Proposal | Prepared]]


@frozen
class StatusReport:
    """A provider's record of a task, with what a tallynode adds in the headers of its reply."""

    record: Record
    refund_due: int = 0
    question: live.Question | None = None


@frozen
class SubmitOutcome:
    """What became of a submit. If it is neither accepted nor refused, it must be sent again."""

    accepted: bool = False
    report: StatusReport | None = None  # This is the task's status, if the same batch asked.
    error: StepError | None = None


@frozen
class ProviderClients:
    """Makes the client for each provider, and holds what all the clients share."""

    mesh: Mesh
    config: Callable[[], Config]
    now_ns: Callable[[], int]
    random: Callable[[int], bytes]
    remembered_offers: dict[tuple[int, str | None], Offer] = Factory(dict)  # By node and service.

    def get(self, node_id: int) -> "ProviderClient":
        """Return the client that suits what the peer announces on its current link.

        A peer that has no link yet gets Net's protocol, which every provider speaks. Keep a client
        for one step only, because a node can move from Net to tallynode and keep its id.
        """
        if self.mesh.announces(node_id, extensions.AWAIT):
            return NativeProvider(self, node_id)
        return NetProvider(self, node_id)


class ProviderClient(ABC):
    """The calls to one provider. The abstract methods are those that a tallynode does faster."""

    sends_end_notices: ClassVar[bool]

    def __init__(self, shared: ProviderClients, node_id: int) -> None:
        self._shared = shared
        self.node_id = node_id

    @abstractmethod
    def remember(self, offer: Offer) -> None:
        """Note a priced offer that the provider has just described, for `prepare_repeat`."""

    @abstractmethod
    async def prepare_repeat(self, wanted: Brief, propose: Propose) -> Prepared | None:
        """Prepare a new order on a remembered offer. None means that the catalog must be read."""

    @abstractmethod
    async def pay_and_start(
        self, quoted: Quoted, brief: Brief, sign_proof: Callable[[], Proof], *, await_end: bool
    ) -> tuple[Served, SubmitOutcome]:
        """Pay, and do as much of `start` as the same round trip allows.

        An error of the payment is raised, and an error of the submit is returned.
        """

    @abstractmethod
    async def start(self, brief: Brief, proof: Proof, *, await_end: bool) -> SubmitOutcome:
        """Submit a task to a provider that has a journal.

        With `await_end`, the call may wait a moment for the task to end and return its state.
        """

    def forget_offer(self, service: str | None) -> None:
        self._shared.remembered_offers.pop((self.node_id, service), None)

    def naming_clocks(self, refusal: Refusal) -> Refusal:
        """Add the difference between the clocks to a refusal that such a difference can cause."""
        ahead = self._shared.mesh.clock_ahead_secs(self.node_id)
        cause = clocks.difference("this node", "the provider", ahead and -ahead)
        if (
            cause is None
            or refusal.reason not in _CAUSED_BY_CLOCKS
            or "'s clock" in refusal.message
        ):
            return refusal
        return replace(refusal, message=f"{refusal.message}; {cause}")

    async def require_acceptable(self) -> None:
        """Raise unless the rules of this node's organisation allow buying from the provider."""
        if why := await self._shared.mesh.provider_refusal(self.node_id):
            raise StepError(Refusal(refusals.NOT_A_MEMBER, why, retryable=False), sent=False)

    async def describe(self) -> list[Offer] | None:
        """Read the catalog. A provider that has only Net's plain task services gives None."""
        offers: list[Offer] = []
        after = None
        for _ in range(bodies.MAX_PAGES):
            try:
                body = await self._call(documents.DESCRIBE, json_codec.encode(PageRequest(after)))
            except StepError as error:
                if error.refusal.reason == _NOT_SERVED:
                    return None
                raise
            page = _read_page(body)
            offers += page.offers
            if page.next is None:
                if len(offers) != page.services:
                    why = "the catalog changed while it was read"
                    raise retryable_error("catalog_changed", why)
                return offers
            if after is not None and page.next <= after:
                break
            after = page.next
        raise permanent_error("bad_reply", "the provider's catalog never ends")

    async def details(self, offer: Offer) -> OfferDetails | None:
        """Ask for the rest of an offer's terms. None means that the provider does not say."""
        if not self._shared.mesh.announces(self.node_id, details.SERVICE):
            return None
        body = await self._call(details.SERVICE, details.write_request(offer.service_id))
        found: OfferDetails | None = _read(load, body, details.ANY_REPLY)
        return found if found and found.revision == offer.revision else None

    async def funding_offer(self, wanted: funding.FundingRequest) -> Offer:
        """Ask a market's host for the offer that pays an amount into a profile's balance."""
        try:
            body = await self._call(funding.OFFER_SERVICE, dump(wanted))
        except StepError as error:
            if error.refusal.reason == _NOT_SERVED:
                raise permanent_error("no_market", "the peer hosts no market") from None
            raise
        return _read(load, body, Offer)

    @property
    def keeps_balances(self) -> bool:
        """Whether the provider is linked, and knows of prepaid balances."""
        return self._shared.mesh.announces(self.node_id, prepaid.SERVICE)

    async def links_for_balances(self) -> bool:
        """Link to the provider if necessary, and then do what `keeps_balances` does."""
        with suppress(CallFailed):
            return await self._shared.mesh.supports(self.node_id, prepaid.SERVICE, LINK_WAIT_SECS)
        return False

    async def entity(self) -> bytes:
        """Return the provider's public key, which a link to a tallynode proves."""
        if await self.links_for_balances() and (entity := self._shared.mesh.entity(self.node_id)):
            return entity
        why = "the provider is not linked, or keeps no prepaid balances"
        raise retryable_error(refusals.UNREACHABLE, why)

    async def top_up_offer(self, brief: Brief) -> Offer:
        body = await self._call(prepaid.SERVICE, dump(prepaid.TopUpRequest(brief)))
        return _read(load, body, Offer)

    async def compare(self, comparison: prepaid.Comparison) -> prepaid.AccountReply:
        body = await self._call(prepaid.SERVICE, dump(comparison))
        return _read(load, body, prepaid.AccountReply)

    async def send_voucher(
        self, call: prepaid.VoucherCall, *, await_end: bool, retry: bool
    ) -> tuple[Served, SubmitOutcome] | prepaid.VoucherRefusal:
        """Pay from a prepaid balance, which also starts the task."""
        calls = [SeriesCall(prepaid.SERVICE, dump(call))]
        if await_end and self.sends_end_notices:
            calls += task_end.await_calls(call.brief.task_id)
        debited, *later = await self._batch(calls, retry=retry)
        if debited.status == prepaid.STATUS_VOUCHER_REFUSED:
            return _read(load, debited.body, prepaid.VoucherRefusal)
        receipt = _body_of(debited).decode(errors="replace")
        return Served(receipt, prepaid.TRANSACTION), _accepted(later, call.brief)

    async def reserve(self, brief: Brief, headers: Headers = ()) -> Reservation:
        return _read_reservation(await self._call(documents.PREPARE, wrap(brief), headers))

    async def reserve_without_quote(
        self, brief: Brief, offer: Offer, headers: Headers = ()
    ) -> None:
        reservation = await self.reserve(brief, headers)
        async with self._releasing_on_error(brief.task_id):
            checks.require_reservation(reservation, self.node_id, brief, offer)

    async def wait_for_slots(self, request: queue.QueueRequest) -> queue.QueueReply | None:
        """Ask for turns in the queue of a busy service. A provider without queues gives None."""
        if not self._shared.mesh.announces(self.node_id, queue.SERVICE):
            return None
        return _read(load, await self._call(queue.SERVICE, dump(request)), queue.QueueReply)

    async def reserve_and_quote(self, proposal: Proposal) -> Prepared:
        """Reserve a slot, and then get a quote for that reservation."""
        reservation = await self.reserve(proposal.brief, proposal.headers)
        async with self._releasing_on_error(proposal.brief.task_id):
            checks.require_reservation(reservation, self.node_id, proposal.brief, proposal.offer)
            # Each retry signs a new request, because the provider accepts a nonce only once.
            body = await self._call(
                quote.SERVICE, lambda: self._quote_request(proposal, reservation.purchase_hash)
            )
            return self._read_quote(body, proposal, reservation)

    async def pay(self, quoted: Quoted) -> Served:
        return _read_verdict(await self._call(pay.SERVICE, _pay_request(quoted)))

    async def submit(self, brief: Brief, proof: Proof, *, durable: bool) -> SubmitOutcome:
        """Submit a task, and raise unless the provider accepts it.

        A provider that is not `durable` forgets what it has run when it restarts, so the call is
        not repeated after a failure.
        """
        body = await self._call(documents.SUBMIT, wrap(brief), proof.headers(), retry=durable)
        _require_accepted(body, brief)
        return SubmitOutcome(accepted=True)

    async def status(self, task_id: str) -> Record | None:
        report = await self.report(task_id)
        return report.record if report else None

    async def report(self, task_id: str) -> StatusReport | None:
        return _read_report(await self._exchange(documents.STATUS, wrap(task_id)))

    async def follow(
        self, task_id: str, position: live.Position, *, wait: bool
    ) -> live.News | None:
        """Return what a task has reported after a position. None means that nothing will come."""
        try:
            if not await self._shared.mesh.supports(self.node_id, live.FOLLOW, CALL_TIMEOUT_SECS):
                return None
        except CallFailed as error:
            raise retryable_error(refusals.UNREACHABLE, str(error)) from None
        body = await self._call(live.FOLLOW, dump(live.FollowRequest(task_id, position, wait)))
        news: live.News | None = _read(load, body, live.NEWS_OR_NULL)
        return news

    async def reply(self, task_id: str, number: int, text: str) -> None:
        """Answer a task's question, and raise unless the task has got this reply."""
        body = await self._call(live.REPLY, dump(live.ReplyRequest(task_id, number, text)))
        verdict: str = _read(load, body, live.REPLY_VERDICT)
        if verdict == "other_reply":
            raise permanent_error("already_replied", "the task has got another reply already")
        if verdict == "no_question":
            raise permanent_error("no_question", "the task has stopped waiting for a reply")

    async def cancel(self, task_id: str) -> bool:
        return _read(unwrap, await self._call(documents.CANCEL, wrap(task_id)), bool)

    async def release(self, task_id: str) -> None:
        """Try to free the slot of an order that is given up. The slot would expire in any case."""
        with suppress(StepError):
            if await self.status(task_id) is None:  # A cancel would also stop a running task.
                await self.cancel(task_id)

    @asynccontextmanager
    async def _releasing_on_error(self, task_id: str) -> AsyncIterator[None]:
        """Free the slot that has just been reserved, if the body cannot make use of that slot."""
        try:
            yield
        except StepError as error:
            if error.refusal.reason not in (refusals.STILL_SETTLING, "already_paid"):
                is_silent = error.refusal.reason == refusals.UNREACHABLE
                with trio.move_on_after(RELEASE_TIMEOUT_SECS if is_silent else CALL_TIMEOUT_SECS):
                    await self.release(task_id)
            raise

    def _quote_request(self, proposal: Proposal, input_hash: str) -> bytes:
        shared = self._shared
        request = quote.write_request(
            shared.config().identity,
            provider=proposal.option.payee,
            capability=documents.capability(self.node_id, proposal.offer.service_id),
            template=proposal.option.template,
            input_hash=input_hash,
            nonce=shared.random(16).hex(),
            now_ns=shared.now_ns(),
        )
        return json_codec.encode(request)

    def _read_quote(self, body: bytes, proposal: Proposal, reservation: Reservation) -> Prepared:
        signed = _read(json_codec.decode, body, quote.QuoteReply).quote_b64
        config, now = self._shared.config(), self._shared.now_ns()
        quoted = checks.check_quote(signed, config, proposal.option, reservation, now)
        return Prepared(proposal.brief, proposal.offer, quoted)

    async def _batch(self, calls: list[SeriesCall], *, retry: bool = True) -> list[Response]:
        """Send calls to a tallynode together. Return the responses to the first one or more."""
        body = await self._call(series.SERVICE, series.write_request(calls), retry=retry)
        return _read(lambda data, _: series.read_reply(data), body, list[Response])

    async def _call(
        self,
        service: str,
        body: bytes | Callable[[], bytes],
        headers: Headers = (),
        *,
        retry: bool = True,
    ) -> bytes:
        return _body_of(await self._exchange(service, body, headers, retry=retry))

    async def _exchange(
        self,
        service: str,
        body: bytes | Callable[[], bytes],
        headers: Headers = (),
        *,
        retry: bool = True,
    ) -> Response:
        """Return the reply. With `retry`, a failed call is repeated until the timeout."""
        deadline = trio.current_time() + CALL_TIMEOUT_SECS
        timeout, sent = CALL_TIMEOUT_SECS, False
        while True:
            try:
                response = await self._shared.mesh.call(
                    self.node_id, service, body, headers=headers, timeout=timeout
                )
            except NoSuchService:
                # This is retryable because a Net node joins the mesh before its services start.
                refusal = Refusal(_NOT_SERVED, f"the provider does not serve {service}", True)
                raise StepError(refusal, sent=sent) from None
            except CallFailed as error:
                sent |= error.sent
                timeout = deadline - trio.current_time()
                if timeout < 1 or not retry:
                    refusal = Refusal(refusals.UNREACHABLE, str(error), retryable=True)
                    raise StepError(refusal, sent=sent) from None
            else:
                if (response.status, response.body) == _DENIED:
                    why = self._shared.mesh.organisation.explain_denial()
                    is_retryable = service not in _BEFORE_PAYMENT
                    raise StepError(Refusal(refusals.NOT_ADMITTED, why, is_retryable))
                return response


class NetProvider(ProviderClient):
    """A provider that speaks only Net's protocol, in which each step is a call of its own."""

    sends_end_notices = False

    def remember(self, offer: Offer) -> None:
        """Do nothing, because Net cannot be asked to check that an offer is still current."""

    async def prepare_repeat(self, wanted: Brief, propose: Propose) -> Prepared | None:
        return None

    async def pay_and_start(
        self, quoted: Quoted, brief: Brief, sign_proof: Callable[[], Proof], *, await_end: bool
    ) -> tuple[Served, SubmitOutcome]:
        return await self.pay(quoted), SubmitOutcome()

    async def start(self, brief: Brief, proof: Proof, *, await_end: bool) -> SubmitOutcome:
        return await self.submit(brief, proof, durable=True)


class NativeProvider(ProviderClient):
    """A tallynode, which serves a batch of calls in order until one of them is refused."""

    sends_end_notices = True

    def remember(self, offer: Offer) -> None:
        offers = self._shared.remembered_offers
        offers[self.node_id, offer.service_id] = offer
        if len(offers) > MAX_REMEMBERED_OFFERS:
            del offers[next(iter(offers))]

    async def prepare_repeat(self, wanted: Brief, propose: Propose) -> Prepared | None:
        offer = self._shared.remembered_offers.get((self.node_id, wanted.service))
        if offer is None or wanted.context_refs:
            return None
        try:
            proposal = await propose(replace(wanted, revision=offer.revision), offer)
            if isinstance(proposal, Prepared):
                return proposal
            return await self._reserve_and_quote_if_offered(proposal)
        except StepError as error:
            if error.refusal.retryable and error.refusal.reason != refusals.NOT_ADMITTED:
                raise
        # The cause may be that the offer is out of date, so this refusal is not reported.
        self.forget_offer(wanted.service)
        return None

    async def pay_and_start(
        self, quoted: Quoted, brief: Brief, sign_proof: Callable[[], Proof], *, await_end: bool
    ) -> tuple[Served, SubmitOutcome]:
        payment = SeriesCall(pay.SERVICE, _pay_request(quoted), ((extensions.START_HEADER, b"1"),))
        paid, *started = await self._batch([payment, *_start_calls(brief, sign_proof(), await_end)])
        return _read_verdict(_body_of(paid)), _read_start(started, brief)

    async def start(self, brief: Brief, proof: Proof, *, await_end: bool) -> SubmitOutcome:
        outcome = _read_start(await self._batch(_start_calls(brief, proof, await_end)), brief)
        if outcome.error is not None:
            raise outcome.error
        return outcome

    async def _reserve_and_quote_if_offered(self, proposal: Proposal) -> Prepared:
        """Reserve and get a quote in one batch, which is refused if the offer has changed.

        The reservation's hash is not known yet, so the quote request names the task id and the
        commitment instead.
        """
        brief, offer = proposal.brief, proposal.offer
        if_offered = extensions.OFFER_HEADER, hashes.offer_hash(proposal.described).encode()
        for_task = extensions.TASK_HEADER, brief.task_id.encode()
        commitment = hashes.commitment(offer, brief)
        reserved, *quoted = await self._batch(
            [
                SeriesCall(documents.PREPARE, wrap(brief), (if_offered, *proposal.headers)),
                SeriesCall(quote.SERVICE, self._quote_request(proposal, commitment), (for_task,)),
            ]
        )
        reservation = _read_reservation(_body_of(reserved))
        if not quoted:  # The quote is asked for again, so the reservation is kept.
            raise permanent_error("no_quote", "the provider's quote was slow to come")
        async with self._releasing_on_error(brief.task_id):
            body = _body_of(quoted[0])
            checks.require_reservation(reservation, self.node_id, brief, offer, commitment)
            return self._read_quote(body, proposal, reservation)


def _pay_request(quoted: Quoted) -> bytes:
    return json_codec.encode(pay.PayCall(quoted.quote, quoted.payload))


def _start_calls(brief: Brief, proof: Proof, await_end: bool) -> list[SeriesCall]:
    submit = SeriesCall(documents.SUBMIT, wrap(brief), proof.headers())
    return [submit, *task_end.await_calls(brief.task_id)] if await_end else [submit]


def _read_start(responses: list[Response], brief: Brief) -> SubmitOutcome:
    """Read the responses to `_start_calls`, of which the provider may have served only some."""
    if not responses:
        return SubmitOutcome()
    try:
        _require_accepted(_body_of(responses[0]), brief)
    except StepError as error:
        return SubmitOutcome(error=error)
    return _accepted(responses[1:], brief)


def _accepted(responses: list[Response], brief: Brief) -> SubmitOutcome:
    """Return the outcome of an accepted task, from any responses to `task_end.await_calls`."""
    with suppress(StepError):  # If the status call failed, the next poll reports why.
        report = _read_report(responses[1]) if len(responses) == 2 else None
        if report is not None and report.record.brief == brief:
            return SubmitOutcome(accepted=True, report=report)
    return SubmitOutcome(accepted=True)


def _body_of(response: Response) -> bytes:
    if response.status != OK:
        raise refusals.from_status(response)
    return response.body


@lru_cache(16)  # Many purchases read the catalog, which seldom changes.
def _read_page(body: bytes) -> Page:
    return _read(json_codec.decode, body, Page)


def _read_reservation(body: bytes) -> Reservation:
    reply: documents.PrepareReply = _read(unwrap, body, documents.ANY_PREPARE_REPLY)
    if not isinstance(reply, Reservation):
        raise refusals.from_prepare_reply(reply)
    return reply


def _read_verdict(body: bytes) -> Served:
    verdict: pay.Verdict = _read(json_codec.decode, body, pay.ANY_VERDICT)
    if not isinstance(verdict, Served):
        raise refusals.from_verdict(verdict)
    return verdict


def _require_accepted(body: bytes, brief: Brief) -> None:
    ack = _read(unwrap, body, Ack)
    if not ack.accepted:
        raise refusals.from_reason(ack.reason or "the provider gave no reason")
    if ack.task_id != brief.task_id:
        raise permanent_error("bad_reply", "the provider accepted a task with another id")


def _read_report(response: Response) -> StatusReport | None:
    record: Record | None = _read(unwrap, _body_of(response), documents.RECORD_OR_NULL)
    if record is None:
        return None
    due = extensions.header_text(response.headers, extensions.REFUND_HEADER) or ""
    refund_due = int(due) if re.fullmatch("[0-9]{1,39}", due) else 0
    return StatusReport(record, refund_due, live.question_in(response.headers))


def _read(decode: Callable[[bytes, type[T]], T], body: bytes, kind: type[T]) -> T:
    try:
        return decode(body, kind)
    except Malformed as error:
        why = f"the provider's reply cannot be read: {error}"
        raise permanent_error("bad_reply", why) from None
