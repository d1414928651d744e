"""The steps of an order at an x402 server. Each may be repeated, or cut short by a crash.

`prepare` sends the request unpaid, to learn the price. `send_payment` repeats the request with the
stored payment, which is on disk before it is first sent. After a lost reply the same payment is
sent again: that cannot move money twice, and a server that keeps its answers then gives the result.
Whether money has moved is otherwise decided by the chain, in `reconcile.py`.

No redirect is followed, and no request goes to any origin but the one that was asked.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from tallynode.config.model import Config
from tallynode.journal.database import Db
from tallynode.journal.orders import Order, OrderPhase, Quoted, RefundClaim, Refusal, WebRequest
from tallynode.journal.values import AT_ONCE, LOCAL, NEVER, SECOND, Money
from tallynode.node.artifacts.store import ArtifactStore
from tallynode.node.chain.authorization import confirmation_timeout_secs
from tallynode.node.chain.http import HttpReply, NoReply, ReplyTooLong, Web
from tallynode.node.requester import events, lifecycle, spend_policy
from tallynode.node.requester.payer import LONGEST_LIFETIME_SECS
from tallynode.node.requester.refusals import (
    PAYMENT_PENDING,
    UNREACHABLE,
    StepError,
    permanent_error,
    retryable_error,
)
from tallynode.node.requester.store import OrderStore
from tallynode.node.requester.web import replies
from tallynode.node.requester.web.request import require_same_request
from tallynode.node.support.errors import Refused
from tallynode.wire import json_codec
from tallynode.wire.a2a.documents import Brief, State
from tallynode.wire.artifacts import digest_of, ref_of
from tallynode.wire.payments import http, mock
from tallynode.wire.payments.signing import digest
from tallynode.wire.payments.x402 import Payload

MAX_RESULT_BYTES = 64 << 20
MAX_INLINE_RESULT_BYTES = 4 << 10  # A longer result is kept as an artifact.
UNPAID_TIMEOUT_SECS = 30
# Many servers do the work first and settle afterwards, for as long as the authorization lasts.
PAID_TIMEOUT_SECS = LONGEST_LIFETIME_SECS + 60
QUOTE_LIFE_NS = 300 * SECOND  # A price that is older than this is asked for again.
POLL_WAIT_SECS = 20  # A server that can wait for a task's end is asked to wait this long.

_SETTLING = Refusal(PAYMENT_PENDING, "the server is still settling the payment", retryable=True)


class WebSteps:
    """Makes one request for an order at a time, and commits what came of the request."""

    def __init__(
        self,
        config: Callable[[], Config],
        orders: OrderStore,
        artifacts: ArtifactStore,
        web: Web,
        random: Callable[[int], bytes],
    ) -> None:
        self._config = config
        self._orders = orders
        self._artifacts = artifacts
        self._web = web
        self._random = random

    async def begin(
        self, provider: int, brief: Brief, request: WebRequest, drive: events.Drive
    ) -> Order:
        """Return the order for a fetch. A new order that is refused is not stored."""
        key = provider, brief.task_id
        async with self._orders.lock(key):
            if (known := self._orders.find(key)) is not None:
                require_same_request(known, brief, request)
                return known
            blank = lifecycle.begin_fetch(provider, brief, request, drive, self._orders.now())
            try:
                return await self._store_answer(blank, await self._ask_price(blank))
            except StepError as error:
                return replace(blank, phase=OrderPhase.REFUSED, driven=False, refusal=error.refusal)

    async def prepare(self, order: Order) -> Order:
        """Ask for the price of a stored order again. The caller holds the order's lock."""
        try:
            return await self._store_answer(order, await self._ask_price(order))
        except StepError as error:
            return await self._orders.apply(order.key, events.AttemptRefused(error.refusal))

    async def _store_answer(self, order: Order, answer: list[events.Event]) -> Order:
        def record(db: Db, stored: Order | None, now: int) -> Order:
            changed = stored or order
            for event in answer:
                changed = lifecycle.step(changed, event, now)
            if not changed.driven:
                return changed
            return spend_policy.reserve_spend(self._config(), db, changed, now)

        return await self._orders.upsert(order.key, record)

    async def _ask_price(self, order: Order) -> list[events.Event]:
        """Send the request unpaid. Nothing is at stake yet, so no failure is retried."""
        try:
            reply = await self._request(order, {}, UNPAID_TIMEOUT_SECS)
            if 200 <= reply.status < 300:  # The server wants no payment.
                return [events.Prepared(order.brief, None, None), *await self._keep_result(reply)]
            if reply.status != 402:
                raise StepError(replies.refusal_of(reply))
        except StepError as error:
            raise StepError(replace(error.refusal, retryable=False)) from None
        return [events.Prepared(order.brief, None, self._quote(order, replies.challenge_in(reply)))]

    def _quote(self, order: Order, challenge: http.PaymentRequired) -> Quoted:
        """Choose one of the server's prices, within the limits. Raises StepError."""
        config, now = self._config(), self._orders.now()
        option, refusal = self._orders.read(
            partial(
                spend_policy.choose_among,
                config=config,
                provider=order.provider,
                options=spend_policy.payable_options(replies.price_options(challenge), config),
                cap=order.max_price,
                approval=order.approval,
                now=now,
            )
        )
        if refusal is not None:
            raise StepError(refusal)
        quote_id, price, payload, shown = self._random(32).hex(), option.price, b"", None
        if price.network == mock.NETWORK:
            payload = mock.payload(option.requirements, quote_id, config.identity.entity_id)
        else:
            shown = config.assets.show(price.network, price.asset, price.units)
        return Quoted(
            quote_id=quote_id,
            quote=replies.unsigned_payment(challenge, option, self._identifier(order)),
            payload=payload,
            shown=shown,
            payee=b"",
            price=price,
            expires_at=now + QUOTE_LIFE_NS,
            reserved_until=NEVER,
        )

    def _identifier(self, order: Order) -> str:
        """Derive a secret from the order's key, so that it is the same after a lost journal."""
        message = f"tally.fetch.identifier@1 {order.provider} {order.brief.task_id}"
        return digest(b"tally.fetch.identifier@1", self._config().identity.sign(message.encode()))

    async def send_payment(self, order: Order) -> Order:
        """Send the request with the order's one payment. The caller holds the order's lock."""
        try:
            reply = await self._request(order, _payment_header(order), PAID_TIMEOUT_SECS)
            answer = await self._events_of(order, reply)
        except StepError as error:
            answer = [events.failure(error.refusal)]
        return await self._orders.apply(order.key, *answer)

    async def status(self, order: Order) -> Order:
        """Ask for the result of a task that the server has accepted, or for its refund."""
        if order.web is None or order.restored or lifecycle.next_step(order) != "status":
            return order
        headers = {"prefer": f"wait={POLL_WAIT_SECS}"}
        if order.web.result_url is None:
            headers |= _payment_header(order)  # A paywall answers a repeat as it would a poll.
        try:
            reply = await self._request(order, headers, PAID_TIMEOUT_SECS, order.web.result_url)
            answer = await self._events_of(order, reply)
        except StepError as error:
            refusal = error.refusal
            answer = [events.Stalled(refusal) if refusal.retryable else events.Lost(refusal)]
        return await self._orders.apply(order.key, *answer)

    async def _events_of(self, order: Order, reply: HttpReply) -> list[events.Event]:
        """Return what a reply to a payment or a poll says. Raises StepError for a refusal."""
        request = _request_of(order)
        settled = replies.header(reply, http.RESPONSE, http.PaymentResponse)
        task = replies.header(reply, http.TASK, http.TaskStatus)
        is_paid = settled is not None and settled.success
        answer: list[events.Event] = []
        if order.phase is OrderPhase.PAYING or order.lacks_receipt:
            answer.append(events.ReceiptReceived(None, settled.transaction if settled else None))
        if replies.is_running(reply, request):
            if task is not None and task.state == "settling":
                raise StepError(_SETTLING)
            if url := replies.result_url(reply, request):
                answer.append(events.ResultUrlReceived(url))
            return [*answer, events.Observed(State("running"))]
        if 200 <= reply.status < 300:
            if order.state is None or order.state.state != "completed":
                answer += await self._keep_result(reply)
        elif is_paid or (order.accepted and reply.status == 500 and task is not None):
            answer.append(events.Observed(replies.failed_state(reply, task)))
        else:
            raise StepError(replies.refusal_of(reply))
        if order.quoted and task and task.refund:
            answer += self._refund_events(order.quoted.price, task.refund)
        return answer

    def _refund_events(self, price: Money, refund: http.TaskRefund) -> list[events.Event]:
        """Record the refund that a paywall reports. Only the chain can confirm a real one."""
        amount = int(refund.amount)
        if amount > price.units or (amount < price.units and not refund.is_remainder):
            return []
        if refund.transaction is None:
            return [events.RefundDue(amount)]
        note, remainder = (
            json_codec.encode(refund).decode(),
            refund.amount if refund.is_remainder else None,
        )
        if price.network == mock.NETWORK or not amount:
            return [events.Refunded(note, remainder)]
        asset, decided_by = self._config().assets.find(price.network, price.asset), AT_ONCE
        if asset and asset.rpc_url:
            decided_by = self._orders.now() + confirmation_timeout_secs(asset) * SECOND
        claim = RefundClaim(note, refund.transaction, decided_by, remainder)
        return [events.RefundDue(amount), events.RefundClaimed(claim)]

    async def _keep_result(self, reply: HttpReply) -> list[events.Event]:
        """Put the reply's body on disk, unless it is short enough for the order's own record."""
        if len(reply.body) <= MAX_INLINE_RESULT_BYTES:
            with suppress(UnicodeDecodeError):
                if digest_of(text := reply.body.decode()) is None:
                    return [events.Observed(State("completed", result_ref=text))]
        try:
            kept = await self._artifacts.keep(reply.body)
            if artifact := self._artifacts.find(LOCAL, kept):
                await self._artifacts.retain_result(artifact)
        except Refused as error:
            raise retryable_error(error.code, f"the result could not be kept: {error}") from None
        return [events.Observed(State("completed", result_ref=ref_of(kept))), events.Downloaded()]

    async def _request(
        self, order: Order, headers: dict[str, str], timeout: float, poll_url: str | None = None
    ) -> HttpReply:
        """Send the order's request, or else a GET of `poll_url`. Raises StepError."""
        request, body = _request_of(order), None
        if poll_url is None and request.content_type is not None:
            body = order.brief.prompt.encode()
            headers = headers | {"content-type": request.content_type}
        method, url = ("GET", poll_url) if poll_url else (request.method, request.url)
        try:
            return await self._web(method, url, body=body, headers=headers, timeout=timeout)
        except ReplyTooLong as error:
            raise permanent_error("reply_too_large", f"{request.origin}: {error}") from None
        except NoReply as error:
            raise retryable_error(UNREACHABLE, f"{request.origin}: {error}") from None


def _request_of(order: Order) -> WebRequest:
    if order.web is None:
        raise LookupError(f"order {order.brief.task_id!r} is not for a server on the web")
    return order.web


def _payment_header(order: Order) -> dict[str, str]:
    if (quoted := order.quoted) is None:
        raise LookupError(f"order {order.brief.task_id!r} has no payment")
    unsigned = json_codec.decode(quoted.quote, http.PaymentSignature)
    signed = replace(unsigned, payload=json_codec.decode(quoted.payload, Payload).payload)
    return {http.SIGNATURE: http.write_header(signed)}
