"""The operator's first page: what needs attention, services, peers and money."""

from collections.abc import Iterator

from attrs import frozen

from tallynode.journal import earnings, orders
from tallynode.journal.values import day_of
from tallynode.node.console.context import PageData, PageRequest
from tallynode.node.console.operator.chart import charts
from tallynode.node.console.operator.entries import node_name
from tallynode.node.console.operator.prices import Price, best_price
from tallynode.node.market import operations
from tallynode.node.mesh.views import PeerView
from tallynode.node.observe.gauges import Gauges
from tallynode.node.support.errors import Refused
from tallynode.wire.admin.market_requests import CountInboxes

PERIODS = ("7", "30", "90", "365")  # In days.
MAX_PEERS_SHOWN = 20
MAX_INBOXES_SHOWN = 5


@frozen
class Alert:
    """One thing that needs attention, with the page that deals with it if there is one."""

    text: str
    detail: str | None = None
    url: str | None = None


@frozen
class ServiceRow:
    """One service that this node sells."""

    id: str
    state: str
    error: str | None
    busy: int
    slots: int
    waiting: int
    price: Price | None


@frozen
class PeerRow:
    """The link to one peer."""

    node_id: int
    name: str
    is_connected: bool
    path: str
    problem: str | None


def _services(request: PageRequest, gauges: Gauges) -> list[ServiceRow]:
    provider = request.backend.provider
    return [
        ServiceRow(
            id=service,
            state=state.kind,
            error=state.error,
            busy=gauges.in_flight.get(service, 0),
            slots=terms.offer.bounds.max_in_flight,
            waiting=provider.admission.queue.waiting(service),
            price=best_price(request, terms.offer),
        )
        for (service, _), terms in provider.catalog.served.items()
        for state in [provider.health.state(terms)]
    ]


def _peer(request: PageRequest, peer: PeerView) -> PeerRow:
    path = f"{'through the relay ' * peer.relayed}{peer.address or 'no known address'}"
    duplicate = peer.duplicate and f"A second process uses this peer's key, at {peer.duplicate}."
    name = node_name(request, peer.node_id)
    return PeerRow(peer.node_id, name, peer.connected, path, peer.incompatible or duplicate)


def _alerts(request: PageRequest, gauges: Gauges, services: list[ServiceRow]) -> Iterator[Alert]:
    provider = request.backend.provider
    if gauges.journal_error:
        yield Alert("The journal cannot be written, so nothing is sold", gauges.journal_error)
    if provider.facilitator_error:
        yield Alert("Payments cannot be settled", provider.facilitator_error)
    if duplicate := request.backend.mesh.duplicate_reports.latest():
        yield Alert("A second process uses this node's key", duplicate)
    if provider.stopping:
        yield Alert("The node is stopping", "It takes no new tasks, and finishes those that run.")
    approvals = request.url("/purchases", status="needs_approval")
    for count, kind, state, url in (
        (gauges.awaiting_approval, "purchase", "waiting for your approval", approvals),
        (gauges.unresolved_tasks.count, "sale", "unresolved", None),
        (gauges.unresolved_orders.count, "purchase", "unresolved", None),
        (gauges.unresolved_payouts.count, "payout", "overdue", None),
        (
            gauges.unresolved_balances.count,
            "prepaid balance",
            "unresolved",
            request.url("/unresolved"),
        ),
    ):
        if count:
            text = f"1 {kind} is {state}" if count == 1 else f"{count:,} {kind}s are {state}"
            yield Alert(text, url=url or request.url("/unresolved", kind=kind))
    for service in services:
        if service.state == "failing":
            yield Alert(f"The service {service.id} is failing, and sells nothing", service.error)
    for limit, spent in gauges.spent_today.items():
        if spent and spent >= limit.max_per_day:
            unit = request.unit(limit.network, limit.asset)
            yield Alert(f"Today's spend has reached its limit of {unit.show(limit.max_per_day)}")


async def _market_alerts(request: PageRequest) -> list[Alert]:
    """Name the inboxes at this node's own market that are not empty."""
    if (market := request.backend.market) is None:
        return []
    waiting = await market.perform(operations.ATTENTION, CountInboxes(), None, None)
    return [
        Alert(
            f"Market tasks are waiting for {inbox.profile or 'your ruling'}",
            url=request.url("/inbox", **{"as": inbox.profile, "at": None}),
        )
        for inbox in waiting.items[:MAX_INBOXES_SHOWN]
    ]


async def read(request: PageRequest) -> PageData:
    backend = request.backend
    if (period := request.query.get("days", "30")) not in PERIODS:
        raise Refused("bad_request", f"the period is one of {', '.join(PERIODS)} days")
    gauges = backend.read_gauges()
    today = day_of(gauges.now)
    days = range(today + 1 - int(period), today + 1)
    earned = backend.journal.read(lambda db: earnings.between(db, days[0], today))
    spent = backend.journal.read(lambda db: orders.spent_between(db, days[0], today))
    services = _services(request, gauges)
    peers = sorted(backend.mesh.peers(), key=lambda peer: (peer.name is None, peer.connected))
    return {
        "node_id": backend.config().identity.node_id,
        "alerts": [*_alerts(request, gauges, services), *await _market_alerts(request)],
        "services": services,
        "peers": [_peer(request, peer) for peer in peers[:MAX_PEERS_SHOWN]],
        "peer_count": len(peers),
        "connected_count": sum(peer.connected for peer in peers),
        "running": backend.provider.running_tasks,
        "charts": charts(earned, spent, days, backend.config().assets),
        "period": period,
        "periods": PERIODS,
    }
