"""The node at a glance. It answers also while the journal cannot be read."""

from importlib.metadata import version
from typing import Any

import trio
from msgspec import Struct

from tallynode.config.model import HostPort
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import SECOND
from tallynode.node.admin.http.routing import NoParams, Raw, Route
from tallynode.node.admin.routes.metrics import scrape
from tallynode.node.admin.tokens import Token, tokens
from tallynode.node.daemon import Node
from tallynode.node.observe import exposition
from tallynode.node.observe.gauges import Readings, take_readings
from tallynode.node.recovery.unresolved import stake
from tallynode.wire.admin.common import PriceView


class PeerStatus(Struct):
    node_id: str
    name: str | None
    address: str | None
    connected: bool
    heard_secs_ago: float | None


class ServiceStatus(PriceView, kw_only=True):
    service_id: str
    revision: str
    in_flight: int | None
    max_in_flight: int


class QueueSizes(Struct):
    tasks: int
    orders: int
    oldest_secs: int | None


class Earned(Struct):
    """Payments less refunds."""

    network: str
    asset: str
    today: str
    total: str


class Spend(Struct):
    network: str
    asset: str
    today: str
    max_per_day: str


class Status(Struct, kw_only=True):
    version: str
    node_id: str
    entity_id: str
    noise_public_key: str
    listen: str
    settlement: str | None
    now: int
    uptime_secs: int
    stopping: bool
    running: int
    journal_error: str | None
    facilitator_error: str | None
    payouts_overdue: int
    peers: list[PeerStatus]
    services: list[ServiceStatus]
    earnings: list[Earned]
    spend: list[Spend]
    awaiting_approval: int
    unresolved: QueueSizes
    counters: dict[str, int]
    tokens: list[Token]


def _services(node: Node, read: Readings) -> list[ServiceStatus]:
    return [
        ServiceStatus(
            service_id=service,
            revision=revision,
            in_flight=read.in_flight.get(service),
            max_in_flight=terms.offer.bounds.max_in_flight,
            **stake(terms.price, node.config.assets),
        )
        for (service, revision), terms in node.provider.catalog.served.items()
    ]


def _earnings(node: Node, now: int) -> list[Earned]:
    priced = {(price.network, price.asset) for it in node.config.services for price in it.prices}
    net = node.journal.read(lambda db: node.observer.income.read(db, now))
    net = dict.fromkeys(priced, (0, 0)) | net
    return [Earned(*asset, str(today), str(total)) for asset, (today, total) in sorted(net.items())]


def routes(node: Node, address: HostPort) -> list[Route[Any, Any]]:
    started, release = trio.current_time(), version("tallynode")

    async def status(_: NoParams) -> Status:
        identity, read = node.config.identity, take_readings(node)
        journal_error = read.journal_error
        try:
            earnings = _earnings(node, read.now)
        except JournalUnavailable as error:
            earnings, journal_error = [], journal_error or str(error)
        ages = [it.oldest_secs for it in (read.sold, read.bought) if it.oldest_secs is not None]
        return Status(
            version=release,
            node_id=str(identity.node_id),
            entity_id=identity.entity_id.hex(),
            noise_public_key=identity.noise_public.hex(),
            listen=str(address),
            settlement=node.config.settlement,
            now=read.now // SECOND,
            uptime_secs=int(trio.current_time() - started),
            stopping=node.provider.stopping,
            running=node.provider.running_tasks,
            journal_error=journal_error,
            facilitator_error=node.provider.facilitator_error,
            payouts_overdue=read.payouts_overdue,
            peers=[
                PeerStatus(str(it.node_id), it.name, it.address, it.connected, it.heard_secs_ago)
                for it in node.mesh.peers()
            ],
            services=_services(node, read),
            earnings=earnings,
            spend=[
                Spend(limit.network, limit.asset, str(today), str(limit.max_per_day))
                for limit, today in read.spent_today.items()
            ],
            awaiting_approval=read.awaiting_approval,
            unresolved=QueueSizes(read.sold.count, read.bought.count, max(ages, default=None)),
            tokens=tokens(node.config, [*earnings, *read.spent_today]),
            counters=dict(
                sorted(node.world.counters.items()), journal_commits=node.journal.commits
            ),
        )

    async def metrics(_: NoParams) -> Raw:
        return Raw(scrape(node), exposition.CONTENT_TYPE)

    return [
        Route("GET", "/v1/status", "Identity, peers and load.", NoParams, Status, status, status),
        Route("GET", "/metrics", "Metrics for Prometheus.", NoParams, Raw, metrics, metrics),
    ]
