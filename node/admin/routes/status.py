"""The route that summarizes the node. It answers even while the journal cannot be read."""

from collections import Counter
from collections.abc import Callable

import trio
from msgspec.structs import replace

from tallynode import __version__
from tallynode.config.model import Config, HostPort
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import SECOND
from tallynode.journal.writer import Journal
from tallynode.node.admin.http.routing import Route, Routes
from tallynode.node.admin.views import token_views
from tallynode.node.market.markets import Markets
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.organisation import Organisation
from tallynode.node.observe.gauges import Gauges
from tallynode.node.observe.income import Income
from tallynode.node.provider.provider import Provider
from tallynode.node.recovery.unresolved import stake
from tallynode.wire.admin import status as api
from tallynode.wire.admin.endpoint import NoFields


def _services(config: Config, provider: Provider, gauges: Gauges) -> list[api.ServiceStatus]:
    return [
        api.ServiceStatus(
            service_id=service,
            revision=revision,
            state=state.kind,
            error=state.error,
            in_flight=gauges.in_flight.get(service),
            max_in_flight=terms.offer.bounds.max_in_flight,
            waiting=provider.admission.queue.waiting(service),
            **stake(terms.price, config.assets),
        )
        for (service, revision), terms in provider.catalog.served.items()
        for state in [provider.health.state(terms)]
    ]


def _peers(mesh: Mesh) -> list[api.PeerStatus]:
    return [
        api.PeerStatus(
            str(peer.node_id),
            peer.name,
            peer.address,
            peer.connected,
            peer.heard_secs_ago,
            peer.incompatible,
            clock_ahead_secs=peer.clock_ahead_secs,
            duplicate=peer.duplicate,
        )
        for peer in mesh.peers()
    ]


def _organisation(organisation: Organisation) -> api.OrganisationStatus | None:
    if (settings := organisation.settings) is None:
        return None
    membership, grant = settings.authority.membership, settings.authority.grant
    return api.OrganisationStatus(
        id=membership.organisation.hex(),
        sell_to="members" if settings.sells_only_to_members else "anyone",
        buy_from="members" if settings.buys_only_from_members else "anyone",
        membership_expires_at=membership.not_after,
        dispatcher_grant_expires_at=grant.not_after if grant else None,
        members_heard=organisation.member_count(),
        fault=organisation.own_fault(),
    )


def _earnings(config: Config, journal: Journal, income: Income, now: int) -> list[api.EarnedStatus]:
    """List each asset that was ever earned, and each asset that a service is priced in."""
    priced = {
        (price.network, price.asset) for service in config.services for price in service.prices
    }
    net = dict.fromkeys(priced, (0, 0)) | journal.read(lambda db: income.read(db, now))
    return [
        api.EarnedStatus(*asset, str(today), str(total))
        for asset, (today, total) in sorted(net.items())
    ]


def _queue_sizes(gauges: Gauges) -> api.QueueSizes:
    tasks, orders = gauges.unresolved_tasks, gauges.unresolved_orders
    payouts, balances = gauges.unresolved_payouts, gauges.unresolved_balances
    ages = [size.oldest_secs for size in (tasks, orders, payouts, balances)]
    oldest_secs = max((age for age in ages if age is not None), default=None)
    return api.QueueSizes(tasks.count, orders.count, oldest_secs, payouts.count, balances.count)


def routes(
    *,
    config: Callable[[], Config],
    journal: Journal,
    mesh: Mesh,
    mesh_address: HostPort,
    provider: Provider,
    markets: Markets,
    income: Income,
    read_gauges: Callable[[], Gauges],
    counters: Counter[str],
) -> Routes:
    started = trio.current_time()

    async def status(_: NoFields) -> api.NodeStatus:
        await provider.health.refresh()
        current, gauges = config(), read_gauges()
        journal_error = gauges.journal_error
        try:
            earnings = _earnings(current, journal, income, gauges.now)
        except JournalUnavailable as error:
            earnings, journal_error = [], journal_error or str(error)
        spend = [
            api.SpendStatus(limit.network, limit.asset, str(today), str(limit.max_per_day))
            for limit, today in gauges.spent_today.items()
        ]
        assets = [(row.network, row.asset) for row in earnings]
        assets += [(row.network, row.asset) for row in spend]
        return api.NodeStatus(
            version=__version__,
            node_id=str(current.identity.node_id),
            entity_id=current.identity.entity_id.hex(),
            noise_public_key=current.identity.noise_public.hex(),
            listen=str(mesh_address),
            settlement=current.settlement,
            now=gauges.now // SECOND,
            uptime_secs=int(trio.current_time() - started),
            stopping=provider.stopping,
            running=provider.running_tasks,
            journal_error=journal_error,
            facilitator_error=provider.facilitator_error,
            payouts_overdue=gauges.unresolved_payouts.count,
            peers=_peers(mesh),
            duplicate=mesh.duplicate_reports.latest(),
            organisation=_organisation(mesh.organisation),
            services=_services(current, provider, gauges),
            earnings=earnings,
            spend=spend,
            awaiting_approval=gauges.awaiting_approval,
            unresolved=_queue_sizes(gauges),
            tokens=token_views(current, assets),
            counters=dict(sorted(counters.items()), journal_commits=journal.commits),
        )

    async def status_with_market(request: NoFields) -> api.NodeStatus:
        inboxes = await markets.attention()
        return replace(await status(request), market=tuple(inboxes))

    return [Route(api.STATUS, status_with_market, read_only_handler=status)]
