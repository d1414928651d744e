"""The `status` command, which shows the running node on one screen."""

import shlex
from collections.abc import Iterator, Sequence

from tallynode import __version__
from tallynode.node.cli.support.format import count, duration, in_tokens, price, section
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.node.cli.support.terminal import fields, table
from tallynode.wire.admin.market_requests import MAX_COUNT
from tallynode.wire.admin.market_views import InboxSize
from tallynode.wire.admin.status import (
    STATUS,
    EarnedStatus,
    NodeStatus,
    PeerStatus,
    ServiceStatus,
    SpendStatus,
)

# With this many rows of peers and of services, a status without warnings fits in 24 lines.
MAX_ROWS = 5


def _market_warnings(inboxes: Sequence[InboxSize], invocation: Invocation) -> Iterator[str]:
    for size in inboxes[:MAX_ROWS]:
        tasks = f"{'at least ' * (size.inbox >= MAX_COUNT)}{count(size.inbox, 'task')}"
        market = "this node's market" if size.at is None else f"the market of {size.at}"
        unread = f" ({size.unread} unread)" if size.unread else ""
        yield f"! At {market}, the inbox of {size.profile or 'the operator'} has {tasks}{unread}."
        options = [f"--as={size.profile}"] if size.profile else []
        options.append("--local" if size.at is None else f"--at={size.at}")
        yield f"  See:  {invocation.command_line('market inbox')} {shlex.join(options)}"
    if len(inboxes) > MAX_ROWS:
        yield "! More market inboxes have tasks; --json lists them."


def _warnings(status: NodeStatus, invocation: Invocation) -> Iterator[str]:
    queues, command_line = status.unresolved, invocation.command_line
    if queues.total:
        oldest = f"; the oldest for {duration(queues.oldest_secs)}" if queues.oldest_secs else ""
        sizes = f"{count(queues.tasks, 'task')}, {count(queues.orders, 'order')}"
        sizes += f", {count(queues.payouts, 'payout')}" if queues.payouts else ""
        sizes += f", {count(queues.balances, 'balance')}" if queues.balances else ""
        yield f"! Unresolved: {sizes}{oldest}."
        yield f"  See:  {command_line('unresolved')}"
    if waiting := status.awaiting_approval:
        yield f"! Awaiting approval: {count(waiting, 'order')}. See:  {command_line('order list')}"
    yield from _market_warnings(status.market, invocation)
    if status.journal_error:
        yield f"! The journal cannot be used: {status.journal_error}"
        yield f"  Nothing is sold or bought until it can. See:  {command_line('doctor')}"
    if status.facilitator_error:
        yield f"! New quotes are refused: {status.facilitator_error}"
    if status.organisation and status.organisation.fault:
        yield f"! The organisation's members refuse this node: {status.organisation.fault}."
    for service in status.services:
        if service.state == "failing":
            yield f"! The service {service.service_id} is failing, and sells nothing:"
            yield f"  {service.error}"
    if status.stopping:
        yield "! The daemon is stopping: it finishes what is running, and takes no new task."
    if status.version != __version__:
        yield f"! The daemon is version {status.version}, and this command is {__version__}."
        yield "  Restart the daemon from this installation."


def _organisation_summary(status: NodeStatus) -> str | None:
    if (organisation := status.organisation) is None:
        return None
    heard = count(organisation.members_heard, "other member")
    return f"{organisation.id[:16]}…, sells to {organisation.sell_to}, has heard {heard}"


def _summary(status: NodeStatus) -> list[str]:
    def shown(atomic: str, money: EarnedStatus | SpendStatus, unit: str = "") -> str:
        return in_tokens(atomic, money.network, money.asset, status.tokens) or f"{atomic}{unit}"

    def today(money: EarnedStatus | SpendStatus) -> str:
        return f"{shown(money.today, money, f' {money.asset}')} on {money.network} today"

    queues, settlement = status.unresolved, status.settlement
    return fields(
        ("node id", status.node_id),
        ("daemon", f"tallynode {status.version}, up {duration(status.uptime_secs)}"),
        ("listening", status.listen),
        ("organisation", _organisation_summary(status)),
        ("running", count(status.running, "task")),
        ("unresolved", None if queues.total else "nothing"),
        ("settlement", "mock (moves no value)" if settlement == "mock" else settlement),
        *(
            ("earned", f"{today(earned)}, {shown(earned.total, earned)} in all")
            for earned in status.earnings
        ),
        *(
            ("spent", f"{today(spend)}, of at most {shown(spend.max_per_day, spend)}")
            for spend in status.spend
        ),
    )


def _peer_row(peer: PeerStatus) -> tuple[object, ...]:
    link = "connected" if peer.connected else "down"
    heard = "never" if peer.heard_secs_ago is None else f"{duration(peer.heard_secs_ago)} ago"
    return peer.name, peer.node_id, peer.address, link, heard


def _service_row(service: ServiceStatus) -> tuple[object, ...]:
    load = None if service.in_flight is None else f"{service.in_flight} of {service.max_in_flight}"
    if load and service.waiting:
        load += f", and {service.waiting} waiting"
    return service.service_id, service.revision, price(service), service.state, load


def _short_table(rows: list[tuple[object, ...]], headings: Sequence[str], total: str) -> list[str]:
    if len(rows) <= MAX_ROWS:
        return section(table(rows, headings)) if rows else []
    shown = rows[: MAX_ROWS - 1]
    rest = f"and {len(rows) - len(shown)} more ({total}); --json lists all"
    return section([*table(shown, headings), rest])


def _status_lines(status: NodeStatus, invocation: Invocation) -> list[str]:
    warnings = list(_warnings(status, invocation))
    # Peers that are down and services that are not ready or are busy come first, so that they
    # are not left out.
    peers = sorted(status.peers, key=lambda peer: (peer.connected, peer.name is None))
    services = sorted(
        status.services, key=lambda service: (service.state == "ready", -(service.in_flight or 0))
    )
    return [
        *warnings,
        *([""] if warnings else []),
        *_summary(status),
        *_short_table(
            [_peer_row(peer) for peer in peers],
            ("PEER", "NODE ID", "ADDRESS", "LINK", "HEARD"),
            f"{sum(peer.connected for peer in peers)} of {len(peers)} connected",
        ),
        *_short_table(
            [_service_row(service) for service in services],
            ("SERVICE", "REVISION", "PRICE", "STATE", "IN FLIGHT"),
            f"{len(services)} in all",
        ),
    ]


@command("status")
def show_status(invocation: Invocation) -> None:
    """Show the running node on one screen."""
    status = invocation.daemon.call(STATUS)
    invocation.answer(status, lambda _: _status_lines(status, invocation))
