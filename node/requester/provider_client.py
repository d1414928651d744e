"""A provider's services as typed calls. Anything but the answer asked for raises a Setback."""

from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum

import trio

from tallynode.journal.orders import Quoted, Refusal
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.rpc.calls import CallFailed, NoSuchService
from tallynode.node.requester import refusals, replies
from tallynode.node.requester.refusals import StepError, permanent_error, retryable_error
from tallynode.node.requester.replies import Started
from tallynode.wire import json_codec
from tallynode.wire.a2a import bodies, documents, extensions, hashes
from tallynode.wire.a2a.bodies import unwrap, wrap
from tallynode.wire.a2a.documents import Brief, Offer, PageRequest, Record, Reservation
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.payments import funding, pay, quote
from tallynode.wire.payments.pay import Served
from tallynode.wire.payments.proof import Proof
from tallynode.wire.payments.quote import QuoteCall
from tallynode.wire.rpc import series
from tallynode.wire.rpc.frames import Headers, Response
from tallynode.wire.rpc.series import SeriesCall

CALL_TIMEOUT_SECS = 20.0  # Above the 15 s for which Net ignores a peer that has restarted.
_NOT_SERVED = "not_served"


class Onward(IntEnum):
    """How far past its own step a call to a tallynode goes."""

    NO = 0
    TO_START = 1
    TO_END = 2  # If that comes within a moment.


class Remote:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

    async def describe(self, provider: int) -> list[Offer] | None:
        """None for a provider that has only Net's plain services, and so no catalog."""
        offers: list[Offer] = []
        after = None
        for _ in range(bodies.MAX_PAGES):
            request = json_codec.encode(PageRequest(after))
            try:
                body = await self._call(provider, documents.DESCRIBE, request)
            except StepError as setback:
                if setback.refusal.reason == _NOT_SERVED:
                    return None
                raise
            page = replies.page(body)
            offers += page.offers
            if page.next is None:
                if len(offers) != page.services:
                    raise retryable_error(
                        "catalog_changed", "the catalog changed while it was read"
                    )
                return offers
            if after is not None and page.next <= after:
                break
            after = page.next
        raise permanent_error("bad_reply", "the provider's catalog never ends")

    async def funding_offer(self, provider: int, wanted: funding.FundingRequest) -> Offer:
        try:
            body = await self._call(provider, funding.OFFER_SERVICE, dump(wanted))
        except StepError as setback:
            if setback.refusal.reason == _NOT_SERVED:
                raise permanent_error("no_market", "the peer hosts no market") from None
            raise
        return replies.read(load, body, Offer)

    async def prepare(self, provider: int, brief: Brief) -> Reservation:
        return replies.reservation(await self._call(provider, documents.PREPARE, wrap(brief)))

    async def quote(self, provider: int, request: Callable[[], QuoteCall]) -> bytes:
        """`request` is asked anew for each repeat, since a nonce is taken only once."""
        return replies.signed_quote(
            await self._call(provider, quote.SERVICE, lambda: json_codec.encode(request()))
        )

    async def prepare_and_quote(
        self, provider: int, brief: Brief, offer: Offer, request: QuoteCall
    ) -> tuple[Reservation, bytes]:
        """Refused unless `offer` is still the one that the provider describes."""
        if_offered = extensions.OFFER_HEADER, hashes.offer_hash(offer).encode()
        for_task = extensions.TASK_HEADER, brief.task_id.encode()
        calls = [
            SeriesCall(documents.PREPARE, wrap(brief), (if_offered,)),
            SeriesCall(quote.SERVICE, json_codec.encode(request), (for_task,)),
        ]
        prepared, *quoted = await self._series(provider, calls)
        reservation = replies.reservation(replies.body_of(prepared))
        if not quoted:
            raise permanent_error("no_quote", "the provider's quote was slow to come")
        return reservation, replies.signed_quote(replies.body_of(quoted[0]))

    async def pay(self, provider: int, quoted: Quoted) -> Served:
        return replies.served(await self._call(provider, pay.SERVICE, _pay_call(quoted)))

    async def submit(self, provider: int, brief: Brief, proof: Proof, *, durable: bool) -> None:
        """Unless the provider is `durable`, a restart makes it forget what it has run."""
        body = await self._call(
            provider, documents.SUBMIT, wrap(brief), proof.headers(), across_restarts=durable
        )
        replies.require_accepted(body, brief)

    async def status(self, provider: int, task_id: str) -> Record | None:
        return replies.record(await self._call(provider, documents.STATUS, wrap(task_id)))

    def pushes(self, provider: int) -> bool:
        """Whether it takes a series of calls, and tells us when a task ends."""
        return self._mesh.announces(provider, extensions.AWAIT)

    async def start(self, provider: int, brief: Brief, proof: Proof, onward: Onward) -> Started:
        """As `submit`, in one call with what may follow."""
        started = replies.started(
            await self._series(provider, _start_calls(brief, proof, onward)), brief
        )
        if started.setback is not None:
            raise started.setback
        return started

    async def pay_and_start(
        self, provider: int, quoted: Quoted, brief: Brief, proof: Proof, onward: Onward
    ) -> tuple[Served, Started]:
        """Raises a Setback as `pay` does. That of the submit is returned."""
        calls = [SeriesCall(pay.SERVICE, _pay_call(quoted)), *_start_calls(brief, proof, onward)]
        paid, *rest = await self._series(provider, calls)
        return replies.served(replies.body_of(paid)), replies.started(rest, brief)

    async def _series(self, provider: int, calls: list[SeriesCall]) -> list[Response]:
        body = await self._call(provider, series.SERVICE, series.write_request(calls))
        return replies.read(lambda data, _: series.read_reply(data), body, list[Response])

    async def cancel(self, provider: int, task_id: str) -> bool:
        return replies.read(
            unwrap, await self._call(provider, documents.CANCEL, wrap(task_id)), bool
        )

    async def release(self, provider: int, task_id: str) -> None:
        """A courtesy for an order that will never be paid: its reservation would lapse anyway."""
        with suppress(StepError):
            await self.cancel(provider, task_id)

    async def _call(
        self,
        provider: int,
        service: str,
        body: bytes | Callable[[], bytes],
        headers: Headers = (),
        *,
        across_restarts: bool = True,
    ) -> bytes:
        deadline = trio.current_time() + CALL_TIMEOUT_SECS
        timeout, sent = CALL_TIMEOUT_SECS, False
        while True:
            try:
                response = await self._mesh.call(
                    provider, service, body, headers=headers, timeout=timeout
                )
            except NoSuchService:
                # It may be starting: a Net node is on the mesh before its services are.
                refusal = Refusal(_NOT_SERVED, f"the provider does not serve {service}", True)
                raise StepError(refusal, sent=sent) from None
            except CallFailed as error:
                sent |= error.sent
                timeout = deadline - trio.current_time()
                if timeout < 1 or not across_restarts:
                    refusal = Refusal(refusals.UNREACHABLE, str(error), retryable=True)
                    raise StepError(refusal, sent=sent) from None
            else:
                return replies.body_of(response)


def _pay_call(quoted: Quoted) -> bytes:
    return json_codec.encode(pay.PayCall(quoted.quote, quoted.payload))


def _start_calls(brief: Brief, proof: Proof, onward: Onward) -> list[SeriesCall]:
    calls = [SeriesCall(documents.SUBMIT, wrap(brief), proof.headers())]
    if onward is Onward.TO_END:
        calls.append(SeriesCall(extensions.AWAIT, extensions.write_task(brief.task_id)))
        calls.append(SeriesCall(documents.STATUS, wrap(brief.task_id)))
    return calls
