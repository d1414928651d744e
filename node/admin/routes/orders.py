"""The routes for buying, and for the orders that record each purchase.

The requester finishes a step that has begun, even if the client disconnects.
"""

import logging
import math
from collections.abc import Callable
from functools import partial

from msgspec.structs import asdict

from tallynode.config.model import Config
from tallynode.journal import orders, task_claims
from tallynode.journal.orders import Key, Order, OrderPhase
from tallynode.journal.values import SECOND
from tallynode.journal.writer import Journal
from tallynode.node.admin.following import MovingFollower, stream_of
from tallynode.node.admin.http.routing import (
    EXPECTED_ERRORS,
    LineStream,
    Route,
    Routes,
    problem_for,
)
from tallynode.node.admin.params import filtered_page, peer_id
from tallynode.node.admin.routes.artifacts import read_range
from tallynode.node.admin.views import (
    current_order_view,
    history_view,
    order_state,
    order_view,
    without_text,
)
from tallynode.node.recovery.unresolved import order_advice
from tallynode.node.requester import lifecycle
from tallynode.node.requester.requester import Requester
from tallynode.node.requester.waiting import Place
from tallynode.node.requester.web.request import read_request
from tallynode.node.support import logs
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.admin import follow
from tallynode.wire.admin import orders as api
from tallynode.wire.admin.artifacts import MAX_READ_BYTES
from tallynode.wire.admin.fetch import FETCH_URL, FetchRequest
from tallynode.wire.artifacts import digest_of

log = logging.getLogger(__name__)

_NOT_PREPARED = (OrderPhase.WAITING, OrderPhase.REFUSED, OrderPhase.DENIED, OrderPhase.AMBIGUOUS)
_PAYMENT_NOT_CONFIRMED = (OrderPhase.PAYING, OrderPhase.AMBIGUOUS, OrderPhase.CLOSED)


def buy_reply(config: Config, order: Order, place: Place | None = None) -> api.BuyReply:
    """Return the reply to a purchase, without the contents of its result."""
    view = order_view(config, order, prefer_task_state=True, place=place)
    keeps_trying = bool(order.refusal and order.refusal.retryable and lifecycle.next_step(order))
    if keeps_trying:
        view.error = f"{view.error}; the daemon keeps trying"
    return api.BuyReply(**asdict(view), accepted=order.accepted, keeps_trying=keeps_trying)


def _is_paid(order: Order) -> bool:
    """A free order has nothing to pay, so it counts as paid unless it was refused."""
    if order.quoted is None:
        return order.phase not in (OrderPhase.WAITING, OrderPhase.REFUSED)
    return order.spent_on is not None and order.phase not in _PAYMENT_NOT_CONFIRMED


class _Handlers:
    def __init__(
        self,
        config: Callable[[], Config],
        journal: Journal,
        requester: Requester,
        random: Callable[[int], bytes],
    ) -> None:
        self._config = config
        self._journal = journal
        self._requester = requester
        self._random = random

    # Buying.

    async def buy(self, request: api.BuyRequest) -> api.BuyReply:
        requester, wait = self._requester, request.wait
        try:
            provider, brief = await self._provider_and_brief(request)
            buy = requester.buy_any if provider is None else partial(requester.buy, provider)
            order = await buy(
                brief,
                wait=wait,
                max_price=request.max_price,
                max_wait_secs=request.max_wait_secs,
                until_question=request.until_question,
            )
            return await self._buy_reply(order, with_result=wait)
        except EXPECTED_ERRORS as error:
            # Scripts read a task id and a state from every reply, even when there is no order.
            problem = problem_for(error)
            state = "refused" if problem.status < 500 else "unknown"
            problem.extensions = {"task_id": request.task_id, "state": state, "result_ref": None}
            raise problem from None

    async def fetch_url(self, request: FetchRequest) -> api.BuyReply:
        task_id = self._random(16).hex() if request.task_id is None else request.task_id
        order = await self._requester.fetch(
            *read_request(request, task_id), wait=request.wait, max_price=request.max_price
        )
        reply = buy_reply(self._config(), order)
        if order.state is not None and order.state.state == "completed":
            await self._add_result(reply, order)
        return reply

    async def _buy_reply(self, order: Order, *, with_result: bool) -> api.BuyReply:
        reply = buy_reply(self._config(), order, self._requester.place(order.key))
        if with_result and order.state is not None and order.state.state == "completed":
            await self._add_result(reply, order)
        return reply

    async def follow(self, request: follow.FollowOrder) -> LineStream:
        async def current_key() -> Key:
            if request.peer == api.ANY_PEER:
                await self._requester.wait_for_choice(request.task_id)
            return self._key(request)

        follow_key = partial(self._requester.follow, output=request.output, offset=request.offset)
        follower = MovingFollower(await current_key(), current_key, follow_key)

        async def ended() -> follow.OrderEndedEvent:
            order = self._requester.orders.require(follower.key)
            return follow.OrderEndedEvent(await self._buy_reply(order, with_result=True))

        return stream_of(follower, ended)

    async def claim(self, request: api.TaskClaim) -> api.TaskClaimReply:
        owner = partial(task_claims.client_of, task_id=request.task_id)
        if request.take and self._journal.read(owner) is None:
            await self._journal.write(
                lambda db: task_claims.claim(db, request.task_id, request.client)
            )
        return api.TaskClaimReply(self._journal.read(owner) in (None, request.client))

    async def reply(self, request: api.OrderReply) -> api.OrderView:
        order = await self._requester.reply(self._key(request), request.text, request.question)
        return self._view(order)

    async def prepare(self, request: api.PrepareRequest) -> api.StepReply:
        provider, brief = await self._provider_and_brief(request)
        if provider is None:
            order = await self._requester.prepare_any(brief)
        else:
            order = await self._requester.prepare(provider, brief)
        return self._step_reply(order, order.phase not in _NOT_PREPARED, "prepare")

    async def purchase(self, request: api.OrderKey) -> api.StepReply:
        order = await self._requester.purchase(self._key(request))
        return self._step_reply(order, _is_paid(order), "purchase")

    async def submit(self, request: api.OrderKey) -> api.StepReply:
        order = await self._requester.submit(self._key(request))
        return self._step_reply(order, order.accepted, "submit")

    async def status(self, request: api.OrderKey) -> api.StepReply:
        order = await self._requester.status(self._key(request))
        stale = order.refusal is not None and order.refusal.reason in ("unreachable", "not_served")
        return self._step_reply(order, not stale, "look up")

    async def cancel(self, request: api.OrderKey) -> api.StepReply:
        order, stopped = await self._requester.cancel(self._key(request))
        return self._step_reply(order, stopped, "cancel")

    async def _provider_and_brief(self, request: api.PrepareRequest) -> tuple[int | None, Brief]:
        """The provider is None if the requester is to choose one."""
        provider = None if request.peer == api.ANY_PEER else peer_id(self._config(), request.peer)
        task_id = self._random(16).hex() if request.task_id is None else request.task_id
        brief = Brief(task_id, request.prompt, service=request.service)
        attachments = [(attachment.ref, attachment.name) for attachment in request.attachments]
        brief = await self._requester.with_inputs(provider, brief, attachments, request.prompt_ref)
        return provider, brief

    def _step_reply(self, order: Order, ok: bool, verb: str) -> api.StepReply:
        view = self._view(order, prefer_task_state=True)
        if not ok and view.error is None:
            view.error = f"cannot {verb} an order that is {order.phase}"
        return api.StepReply(**asdict(view), ok=ok)

    def _view(self, order: Order, *, prefer_task_state: bool = False) -> api.OrderView:
        return current_order_view(
            self._config(), self._requester, order, prefer_task_state=prefer_task_state
        )

    def _key(self, request: api.OrderKey | api.ResultRange) -> Key:
        if request.peer == api.ANY_PEER:
            return self._requester.chosen_key(request.task_id)
        return peer_id(self._config(), request.peer), request.task_id

    # The operator's decisions. No front end for agents may be allowed to call these routes.

    async def approve(self, request: api.OrderApproval) -> api.OrderView:
        order = await self._requester.approve(self._key(request), request.note, request.price)
        return self._log_decision(order, "approved")

    async def deny(self, request: api.ApprovalDecision) -> api.OrderView:
        order = await self._requester.deny(self._key(request), request.note)
        return self._log_decision(order, "denied")

    async def resolve(self, request: api.OrderResolution) -> api.OrderView:
        order = await self._requester.resolve(self._key(request), request.resolution, request.note)
        return self._log_decision(order, "resolved")

    async def resolve_many(self, request: api.BulkResolution) -> api.BulkResolved:
        wanted = api.OrderFilter(
            peer=request.peer, service=request.service, state=request.state, unresolved=True
        )
        done = api.BulkResolved(0, 0)
        while True:
            found, after = self._matching(wanted)
            keys = [order.key for order in found]
            resolved = await self._requester.resolve_many(keys, request.resolution, request.note)
            done = api.BulkResolved(done.resolved + resolved, done.skipped + len(keys) - resolved)
            if after is None:
                break
            wanted.after = after
        about = logs.fields(resolution=request.resolution, count=done.resolved, peer=request.peer)
        log.info("the operator resolved orders", extra=about)
        return done

    def _log_decision(self, order: Order, verb: str) -> api.OrderView:
        view = order_view(self._config(), order)
        about = logs.fields(peer=view.peer, task_id=view.task_id, price=view.price)
        log.info("the operator %s an order", verb, extra=about)
        return view

    # Reading orders and their results.

    def _matching(self, wanted: api.OrderFilter) -> tuple[list[Order], int | None]:
        """Return one page of the matching orders, and the cursor of the next page if it has one."""
        provider = None if wanted.peer is None else peer_id(self._config(), wanted.peer)
        at = self._requester.orders.now() if wanted.unresolved else None

        def read(after: int, limit: int) -> list[tuple[int, Order]]:
            return self._journal.read(lambda db: orders.page(db, after, limit, provider, at))

        def is_wanted(order: Order) -> bool:
            states = None, order.phase.value, order_state(order)
            return wanted.service in (None, order.brief.service) and wanted.state in states

        return filtered_page(read, is_wanted, wanted.after, wanted.limit)

    async def page(self, request: api.OrderFilter) -> api.OrderPage:
        found, after = self._matching(request)
        return api.OrderPage(list(map(self._view, found)), None if after is None else str(after))

    async def page_without_text(self, request: api.OrderFilter) -> api.OrderPage:
        page = await self.page(request)
        return api.OrderPage([without_text(view) for view in page.items], page.next)

    async def show(self, request: api.OrderKey) -> api.OrderDetail:
        order = self._requester.orders.require(self._key(request))
        now, retries = self._requester.orders.now(), self._requester.retries(order)
        retry_secs = retries.next_in_secs if order.refusal else None
        return api.OrderDetail(
            **asdict(self._view(order)),
            attempts=retries.attempts,
            next_retry_at=None if retry_secs is None else math.ceil(now / SECOND + retry_secs),
            advice=order_advice(order, now, is_retried=retries.next_in_secs is not None),
            prompt=order.brief.prompt,
            billing_event=order.billing_event,
            refund_note=order.refund_note,
            history=history_view(order.history),
        )

    async def fetch(self, request: api.OrderKey) -> api.FetchedResult:
        return await self._fetch_result(await self._current_order(request))

    async def result(self, request: api.ResultRange) -> bytes:
        content = await self._requester.fetch_result(await self._current_order(request))
        return await read_range(content, request)

    async def _current_order(self, request: api.OrderKey | api.ResultRange) -> Order:
        """Ask the provider for the task's state, unless the task is known to have completed."""
        key = self._key(request)
        order = self._requester.orders.require(key)
        if order.state is not None and order.state.state == "completed":
            return order
        return await self._requester.status(key)

    async def _fetch_result(self, order: Order) -> api.FetchedResult:
        content, text = await self._requester.fetch_result(order, recheck=True), None
        if content.size <= MAX_READ_BYTES:
            try:
                text = (await content.read(0, content.size)).decode()
            except UnicodeDecodeError:
                text = None
        ref = order.state.result_ref if order.state else None
        file = None if content.path is None else str(content.path)
        return api.FetchedResult(order.brief.task_id, ref, text, content.size, file)

    async def _add_result(self, reply: api.BuyReply, order: Order) -> None:
        """Add a completed order's result. A reference that names no artifact is the result."""
        ref = reply.result_ref or ""
        if digest_of(ref) is None:
            reply.result, reply.result_bytes = ref, len(ref.encode())
            return
        try:
            fetched = await self._fetch_result(order)
        except Refused as error:
            reply.result_error = str(error)
        else:
            reply.result, reply.result_bytes = fetched.result, fetched.result_bytes
            reply.result_file = fetched.result_file


def routes(
    config: Callable[[], Config],
    journal: Journal,
    requester: Requester,
    random: Callable[[int], bytes],
) -> Routes:
    handlers = _Handlers(config, journal, requester, random)
    return [
        Route(api.BUY, handlers.buy),
        Route(FETCH_URL, handlers.fetch_url),
        Route(api.PREPARE, handlers.prepare),
        Route(api.PURCHASE, handlers.purchase),
        Route(api.SUBMIT, handlers.submit),
        Route(api.STATUS, handlers.status),
        Route(api.CANCEL, handlers.cancel),
        Route(follow.ORDER, handlers.follow),
        Route(api.CLAIM, handlers.claim),
        Route(api.REPLY, handlers.reply),
        Route(api.APPROVE, handlers.approve),
        Route(api.DENY, handlers.deny),
        Route(api.RESOLVE, handlers.resolve),
        Route(api.RESOLVE_MANY, handlers.resolve_many),
        Route(api.LIST, handlers.page, read_only_handler=handlers.page_without_text),
        Route(api.SHOW, handlers.show),
        Route(api.FETCH, handlers.fetch),
        Route(api.RESULT, handlers.result),
    ]
