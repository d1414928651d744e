"""Commands about the running daemon and its peers: status, reload, describe."""

from collections.abc import Iterator, Sequence

import click

from tallynode.node.cli import completion
from tallynode.node.cli.format import Record, count, duration, in_units, price, section
from tallynode.node.cli.invocation import Invocation, command, text
from tallynode.node.cli.terminal import fields, table

# With both lists at their longest and nothing amiss, the status fits 24 lines.
MAX_ROWS = 5


def _attention(status: Record, invocation: Invocation) -> Iterator[str]:
    from importlib.metadata import version

    queues = status["unresolved"]
    if queues["tasks"] or queues["orders"]:
        waiting = f"{count(queues['tasks'], 'task')}, {count(queues['orders'], 'order')}"
        oldest = queues.get("oldest_secs")
        yield f"! Unresolved: {waiting}" + (
            f"; the oldest for {duration(oldest)}." if oldest else "."
        )
        yield f"  See:  {invocation.spell('unresolved')}"
    if held := status.get("awaiting_approval"):
        yield f"! Awaiting approval: {count(held, 'order')}. See:  {invocation.spell('order list')}"
    if error := status.get("journal_error"):
        yield f"! The journal cannot be used: {error}"
        yield f"  Nothing is sold or bought until it can. See:  {invocation.spell('doctor')}"
    if overdue := status.get("payouts_overdue"):
        yield f"! Not sent in time: {count(overdue, 'payout')}."
        yield f"  See:  {invocation.spell('unresolved')}"
    if error := status.get("facilitator_error"):
        yield f"! New quotes are refused: {error}"
    if status.get("stopping"):
        yield "! The daemon is stopping: it finishes what is running, and takes no new task."
    if status["version"] != (ours := version("tallynode")):
        yield f"! The daemon is version {status['version']}, and this command is {ours}."
        yield "  Restart the daemon from this installation."


def _summary(status: Record) -> list[str]:
    queues, settlement = status["unresolved"], status["settlement"]
    tokens = status.get("tokens", ())

    def of(it: Record, name: str) -> str:
        return in_units(it, name, tokens) or str(it[name])

    def today(it: Record) -> str:
        shown = in_units(it, "today", tokens) or f"{it['today']} {it['asset']}"
        return f"{shown} on {it['network']} today"

    money = [
        ("earned", f"{today(it)}, {of(it, 'total')} in all") for it in status.get("earnings", ())
    ] + [
        ("spent", f"{today(it)}, of at most {of(it, 'max_per_day')}")
        for it in status.get("spend", ())
    ]
    return fields(
        ("node id", status["node_id"]),
        ("daemon", f"tallynode {status['version']}, up {duration(status['uptime_secs'])}"),
        ("listening", status["listen"]),
        ("running", count(status["running"], "task") if "running" in status else None),
        ("unresolved", None if queues["tasks"] or queues["orders"] else "nothing"),
        ("settlement", "mock (moves no value)" if settlement == "mock" else settlement),
        *money,
    )


def _peer(peer: Record) -> tuple[object, ...]:
    heard = peer["heard_secs_ago"]
    link = "connected" if peer["connected"] else "down"
    ago = "never" if heard is None else f"{duration(heard)} ago"
    return peer["name"], peer["node_id"], peer["address"], link, ago


def _service(service: Record) -> tuple[object, ...]:
    held = service["in_flight"]  # None while the journal cannot be read.
    load = None if held is None else f"{held} of {service['max_in_flight']}"
    return service["service_id"], service["revision"], price(service), load


def _cut(rows: list[tuple[object, ...]], headings: Sequence[str], whole: str) -> list[str]:
    if len(rows) <= MAX_ROWS:
        return section(table(rows, headings)) if rows else []
    shown = rows[: MAX_ROWS - 1]
    rest = f"and {len(rows) - len(shown)} more ({whole}); --json lists all"
    return section([*table(shown, headings), rest])


def _status(status: Record, invocation: Invocation) -> list[str]:
    """What is down or busy comes first, so that it is not what gets cut."""
    attention = list(_attention(status, invocation))
    peers = sorted(status["peers"], key=lambda it: (it["connected"], it["name"] is None))
    services = sorted(status["services"], key=lambda it: -(it["in_flight"] or 0))
    return [
        *attention,
        *([""] if attention else []),
        *_summary(status),
        *_cut(
            [_peer(peer) for peer in peers],
            ("PEER", "NODE ID", "ADDRESS", "LINK", "HEARD"),
            f"{sum(peer['connected'] for peer in peers)} of {len(peers)} connected",
        ),
        *_cut(
            [_service(service) for service in services],
            ("SERVICE", "REVISION", "PRICE", "IN FLIGHT"),
            f"{len(services)} in all",
        ),
    ]


@command("status")
def status(invocation: Invocation) -> None:
    """Show the running node on one screen."""
    invocation.answer(invocation.daemon.get("/v1/status"), lambda it: _status(it, invocation))


@command("reload")
def reload(invocation: Invocation) -> None:
    """Apply the config, or keep the old one and say why."""
    invocation.answer(
        invocation.daemon.post("/v1/reload"),
        lambda r: [f"Reloaded: {count(r['services'], 'service')}, {count(r['peers'], 'peer')}."],
    )


def _offers(offers: list[Record]) -> list[str]:
    if not offers:
        return ["The peer offers no services."]
    rows = [
        (o["service_id"], o["revision"], price(o), o["max_prompt_bytes"], o["description"])
        for o in offers
    ]
    return table(rows, ("SERVICE", "REVISION", "PRICE", "MAX PROMPT BYTES", "DESCRIPTION"))


@command("describe")
@click.argument("peer", type=text, shell_complete=completion.peers)
def describe(invocation: Invocation, peer: str) -> None:
    """List what a peer sells.

    PEER is a name or a node id.
    """
    invocation.answer(invocation.daemon.get("/v1/describe", peer=peer)["items"], _offers)


COMMANDS = [status, reload, describe]
