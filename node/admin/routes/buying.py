"""Routes for buying. A step, once begun, is finished even if its client goes away."""

import logging
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from tallynode.config.tokens import Assets
from tallynode.journal import orders
from tallynode.journal.orders import Key, Order, OrderPhase
from tallynode.node.admin.http.routing import Route
from tallynode.node.admin.params import PageParams, Params, Text, cursor, order_key, peer_id
from tallynode.node.admin.routes.artifacts import Attached, result_fields
from tallynode.node.admin.views import OrderDetail, OrderView, moments, order_fields, without_text
from tallynode.node.daemon import Node
from tallynode.node.recovery.unresolved import stake
from tallynode.node.requester import checks, lifecycle
from tallynode.node.requester.requester import ANY
from tallynode.node.requester.spend_policy import Cap
from tallynode.wire.a2a.documents import Brief, Offer
from tallynode.wire.admin.common import PriceView
from tallynode.wire.artifacts import MAX_INPUTS, Ref

log = logging.getLogger(__name__)

_UNPREPARED = (OrderPhase.REFUSED, OrderPhase.DENIED, OrderPhase.AMBIGUOUS)


class PeerParams(Params):
    peer: Text


class Work(PeerParams):
    service: Text
    prompt: str
    task_id: Text | None = None
    attachments: Annotated[tuple[Attached, ...], Meta(max_length=MAX_INPUTS)] = ()
    prompt_ref: Ref | None = None  # For a prompt that no request can hold.


class Purchase(Work):
    wait: bool = True
    max_price: Cap | None = None


class OrderKey(PeerParams):
    task_id: Text


class OrderResolution(OrderKey):
    resolution: Literal["paid", "not_paid", "closed"]
    note: Text = ""


class OfferView(PriceView, kw_only=True):
    service_id: str
    revision: str
    description: str | None
    max_prompt_bytes: int
    max_in_flight: int
    other_prices: list[PriceView]


class Offers(Struct):
    items: list[OfferView]


class Bought(OrderView, kw_only=True):
    accepted: bool
    result: str | None = None
    result_bytes: int | None = None
    result_file: str | None = None
    result_error: str | None = None  # Why a `blob:` result could not be fetched.


class Stepped(OrderView, kw_only=True):
    ok: bool


class OrderPage(Struct):
    items: list[OrderView]
    next: str | None


def _offer_view(offer: Offer, assets: Assets) -> OfferView:
    price, prices = stake(None, assets), []
    if offer.pricing_terms is not None:
        prices = [stake(it.price, assets) for it in checks.price_options(offer.pricing_terms)]
        price = prices[0] if prices else dict.fromkeys(price, "unreadable")
    return OfferView(
        service_id=offer.service_id,
        revision=offer.revision,
        description=offer.description,
        max_prompt_bytes=offer.bounds.max_prompt_bytes,
        max_in_flight=offer.bounds.max_in_flight,
        other_prices=[PriceView(**it) for it in prices[1:]],
        **price,
    )


def _is_paid(it: Order) -> bool:
    if it.quoted is None:
        return it.phase is not OrderPhase.REFUSED
    return it.spent_on is not None and it.phase not in (
        OrderPhase.PAYING,
        OrderPhase.AMBIGUOUS,
        OrderPhase.CLOSED,
    )


def bought(node: Node, order: Order) -> Bought:
    fields = order_fields(node.config, order, of_task=True)
    if order.refusal and order.refusal.retryable and lifecycle.next_step(order):
        fields["error"] += "; the daemon keeps trying"
    return Bought(**fields, accepted=order.accepted)


class _Handlers:
    def __init__(self, node: Node) -> None:
        self._node = node

    def _key(self, params: OrderKey) -> Key:
        return order_key(self._node, params.peer, params.task_id)

    async def _brief(self, params: Work) -> Brief:
        task_id = self._node.world.random(16).hex() if params.task_id is None else params.task_id
        brief = Brief(task_id, params.prompt, service=params.service)
        provider = None if params.peer == ANY else peer_id(self._node.config, params.peer)
        attachments = [(attached.ref, attached.name) for attached in params.attachments]
        return await self._node.requester.with_inputs(
            provider, brief, attachments, params.prompt_ref
        )

    async def _wanted(self, params: Work) -> tuple[int, Brief]:
        return peer_id(self._node.config, params.peer), await self._brief(params)

    def _stepped(self, order: Order, ok: bool, step: str) -> Stepped:
        fields = order_fields(self._node.config, order, of_task=True)
        if not ok and fields["error"] is None:
            fields["error"] = f"cannot {step} an order that is {order.phase}"
        return Stepped(**fields, ok=ok)

    async def describe(self, params: PeerParams) -> Offers:
        offers = await self._node.requester.describe(peer_id(self._node.config, params.peer))
        return Offers([_offer_view(offer, self._node.config.assets) for offer in offers])

    async def buy(self, params: Purchase) -> Bought:
        if params.peer == ANY:
            work = partial(self._node.requester.buy_any, await self._brief(params))
        else:
            work = partial(self._node.requester.buy, *await self._wanted(params))
        order = await work(wait=params.wait, max_price=params.max_price)
        result = await result_fields(self._node, order) if params.wait else {}
        return replace(bought(self._node, order), **result)

    async def prepare(self, params: Work) -> Stepped:
        if params.peer == ANY:
            order = await self._node.requester.prepare_any(await self._brief(params))
        else:
            order = await self._node.requester.prepare(*await self._wanted(params))
        return self._stepped(order, order.phase not in _UNPREPARED, "prepare")

    async def purchase(self, params: OrderKey) -> Stepped:
        order = await self._node.requester.purchase(self._key(params))
        return self._stepped(order, _is_paid(order), "purchase")

    async def submit(self, params: OrderKey) -> Stepped:
        order = await self._node.requester.submit(self._key(params))
        return self._stepped(order, order.accepted, "submit")

    async def status(self, params: OrderKey) -> Stepped:
        order = await self._node.requester.status(self._key(params))
        stale = order.refusal is not None and order.refusal.reason in ("unreachable", "not_served")
        return self._stepped(order, not stale, "look up")

    async def cancel(self, params: OrderKey) -> Stepped:
        order, stopped = await self._node.requester.cancel(self._key(params))
        return self._stepped(order, stopped, "cancel")

    async def resolve(self, params: OrderResolution) -> OrderView:
        key = self._key(params)
        order = await self._node.requester.resolve(key, params.resolution, params.note)
        log.info("order %r with %d: the operator resolved it", key[1], key[0])
        return OrderView(**order_fields(self._node.config, order))

    async def page(self, params: PageParams) -> OrderPage:
        rows = self._node.journal.read(lambda db: orders.page(db, params.after, params.limit))
        items = [OrderView(**order_fields(self._node.config, it)) for _, it in rows]
        return OrderPage(items, cursor(rows, params))

    async def bare_page(self, params: PageParams) -> OrderPage:
        page = await self.page(params)
        return OrderPage([without_text(it) for it in page.items], page.next)

    async def show(self, params: OrderKey) -> OrderDetail:
        it = self._node.requester.orders.require(self._key(params))
        return OrderDetail(
            **order_fields(self._node.config, it),
            prompt=it.brief.prompt,
            billing_event=it.billing_event,
            refund_note=it.refund_note,
            history=moments(it.history),
        )


def routes(node: Node) -> list[Route[Any, Any]]:
    do = _Handlers(node)
    steps = (
        ("purchase", "Pay an order's stored quote, or send the same payment again.", do.purchase),
        ("submit", "Submit an order that is free or paid for.", do.submit),
        ("status", "Ask the provider for the state of an order's task.", do.status),
        ("cancel", "Stop an order's task, or withdraw an unpaid order.", do.cancel),
    )
    return [
        Route("GET", "/v1/describe", "A peer's services.", PeerParams, Offers, do.describe),
        Route("POST", "/v1/buy", "Buy a task and follow it to its end.", Purchase, Bought, do.buy),
        Route("POST", "/v1/orders/prepare", "Reserve and get a quote.", Work, Stepped, do.prepare),
        *(
            Route("POST", f"/v1/orders/{name}", doc, OrderKey, Stepped, it)
            for name, doc, it in steps
        ),
        Route(
            "POST",
            "/v1/orders/resolve",
            "Record what the operator established about an order.",
            OrderResolution,
            OrderView,
            do.resolve,
        ),
        Route(
            "GET",
            "/v1/orders",
            "Tasks bought, oldest first.",
            PageParams,
            OrderPage,
            do.page,
            do.bare_page,
        ),
        Route("GET", "/v1/orders/show", "One order's history.", OrderKey, OrderDetail, do.show),
    ]
