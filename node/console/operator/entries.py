"""An entry is a sale, a purchase or a payout, in the one form in which lists and buttons use it."""

from collections.abc import Iterable
from typing import Generic, Literal, TypeVar

import msgspec
from attrs import field, frozen

from tallynode.journal import admissions, orders, payouts
from tallynode.journal.admissions import Admission
from tallynode.journal.market import tasks as market_tasks
from tallynode.journal.orders import Order
from tallynode.journal.payouts import Payout
from tallynode.journal.values import LOCAL, SECOND, Money, Owner
from tallynode.node.admin.views import peer_name, sold_at
from tallynode.node.console import records
from tallynode.node.console.amounts import Unit
from tallynode.node.console.context import PageRequest
from tallynode.node.console.render import headline
from tallynode.node.market.runs import is_run, remote_run_id
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import Brief

R = TypeVar("R")
Kind = Literal["sale", "purchase", "payout"]

_TONES = {
    "completed": "success",
    "running": "busy",
    "failed": "failure",
    "refused": "failure",
    **dict.fromkeys(("interrupted", "needs_approval", "question"), "attention"),
}


@frozen
class Sum:
    """An amount of atomic units, with the unit in which it is shown."""

    amount: int
    unit: Unit

    def __str__(self) -> str:
        return self.unit.show(self.amount)


def sum_of(request: PageRequest, money: Money | None) -> Sum | None:
    return None if money is None else Sum(money.units, request.unit(money.network, money.asset))


def total(sums: Iterable[Sum]) -> str:
    """Add up sums that may be in several units. No sums give an empty text."""
    totals: dict[Unit, int] = {}
    for part in sums:
        totals[part.unit] = totals.get(part.unit, 0) + part.amount
    return " and ".join(unit.show(amount) for unit, amount in totals.items())


@frozen(kw_only=True)
class Entry(Generic[R]):
    """What a row shows. `id` is safe in a URL and in markup, whatever the task's own id is."""

    kind: Kind
    id: str
    record: R = field(repr=False)
    title: str
    service: str | None
    party: str  # The name of the buyer or of the seller, or the profile that is paid out.
    at: int  # The time of the sale or the purchase, in Unix seconds.
    status: str
    tone: str  # The class of the status's badge.
    price: Sum | None
    payment: str
    error: str | None = None
    hire: str | None = None  # The id of the market task, if this sale is an agent's run.
    peer_hire_url: str | None = None  # The hire's page, if the agent works at a peer's market.
    is_unresolved: bool


def node_name(request: PageRequest, node_id: int) -> str:
    """Return a node's name from the config. An announced name is unproved, so its id is added."""
    if name := peer_name(request.backend.config(), node_id):
        return name
    announced = request.backend.mesh.announced_name(node_id)
    return f"{announced} ({node_id})" if announced else str(node_id)


def _title(service: str | None, brief: Brief | None) -> str:
    return records.TRANSFER_TITLES.get(service) or headline(records.input_text(brief))


def _is_unresolved(request: PageRequest, queue_from: int | None) -> bool:
    return queue_from is not None and queue_from <= request.backend.now_ns()


def _peer_hire_url(request: PageRequest, run: Admission) -> str | None:
    """Return the URL of a run's hire at a peer's market, while the config has that run's agent."""
    task_id = run.task_id.rpartition("@")[0]
    for agent in request.backend.config().remote_agents:
        if agent.service == run.service and remote_run_id(task_id, agent.at) == run.task_id:
            return request.url(f"/tasks/{task_id}", **{"as": agent.profile, "at": agent.at})
    return None


def sale_entry(request: PageRequest, admission: Admission) -> Entry[Admission]:
    backend, owner = request.backend, admission.owner
    buyer, status = records.buyer_id(admission), records.sale_status(admission)
    party = str(owner) if buyer is None else node_name(request, buyer)
    price = sum_of(request, admission.payment.price if admission.payment else admission.price)
    hire = None
    if is_run(admission) and (market := backend.config().market):
        hire = backend.journal.read(lambda db: market_tasks.get(db, admission.task_id))
        if hire is not None:
            party = hire.client
            price = Sum(int(hire.price), request.unit(market.network, market.asset))
    elif owner == LOCAL:
        party = "a client at a peer's market"
        if agreed := admission.hire_price:
            price = Sum(agreed.units, request.unit(agreed.network or None, agreed.asset or None))
    error = records.sale_error(admission)
    return Entry(
        kind="sale",
        id=f"{owner.kind}-{owner.id.hex()}-{admission.task_id.encode().hex()}",
        record=admission,
        title=_title(admission.service, admission.brief) or admission.task_id,
        service=admission.service,
        party=party,
        at=sold_at(admission) // SECOND,
        status=records.SALE_STATUSES[status],
        tone=_TONES.get(status, ""),
        price=price,
        payment=records.SALE_PAYMENTS[records.sale_payment(admission)],
        error=error and headline(error),
        hire=hire.id if hire else None,
        peer_hire_url=_peer_hire_url(request, admission) if owner == LOCAL else None,
        is_unresolved=_is_unresolved(request, admission.queue_from),
    )


def purchase_id(key: orders.Key) -> str:
    return f"{key[0]}-{key[1].encode().hex()}"


def purchase_entry(request: PageRequest, order: Order) -> Entry[Order]:
    status, error = records.purchase_status(order), records.purchase_error(order)
    return Entry(
        kind="purchase",
        id=purchase_id(order.key),
        record=order,
        title=_title(order.brief.service, order.brief) or order.brief.task_id,
        service=order.brief.service,
        party=order.web.origin if order.web else node_name(request, order.provider),
        at=records.bought_at(order) // SECOND,
        status=records.PURCHASE_STATUSES[status],
        tone=_TONES.get(status, ""),
        price=sum_of(request, order.quoted.price if order.quoted else None),
        payment=records.PAYMENTS[records.purchase_payment(order)],
        error=headline(error) if error and status != "needs_approval" else None,
        is_unresolved=_is_unresolved(request, order.queue_from),
    )


def payout_entry(request: PageRequest, payout: Payout) -> Entry[Payout]:
    return Entry(
        kind="payout",
        id=payout.id,
        record=payout,
        title=f"To {payout.to}",
        service=None,
        party=payout.profile,
        at=payout.asked_at // SECOND,
        status="Being cancelled" if payout.cancel_asked else "Not sent",
        tone="attention",
        price=sum_of(request, payout.money),
        payment="Owed",
        is_unresolved=payout.is_owed,
    )


def _no_such(kind: Kind) -> Refused:
    return Refused(f"no_such_{kind}", f"this node has no such {kind}")


def find_sale(request: PageRequest, entry_id: str) -> Entry[Admission]:
    try:
        kind, owner_id, task_id = entry_id.split("-")
        owner = msgspec.convert({"kind": kind, "id": bytes.fromhex(owner_id)}, Owner)
        key = owner, bytes.fromhex(task_id).decode()
    except (ValueError, msgspec.ValidationError):
        raise _no_such("sale") from None
    if (admission := request.backend.journal.read(lambda db: admissions.get(db, key))) is None:
        raise _no_such("sale")
    return sale_entry(request, admission)


def find_purchase(request: PageRequest, entry_id: str) -> Entry[Order]:
    try:
        provider, task_id = entry_id.split("-")
        key = int(provider), bytes.fromhex(task_id).decode()
        order = request.backend.journal.read(lambda db: orders.get(db, key))
    except (ValueError, OverflowError):
        order = None
    if order is None:
        raise _no_such("purchase")
    return purchase_entry(request, order)


def find_payout(request: PageRequest, entry_id: str) -> Entry[Payout]:
    if (payout := request.backend.journal.read(lambda db: payouts.payout(db, entry_id))) is None:
        raise _no_such("payout")
    return payout_entry(request, payout)
