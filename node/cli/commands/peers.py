"""The commands `peers`, `ping` and `unpin`, which show and test the links to other nodes."""

from collections.abc import Iterator

import click

from tallynode.client.failure import Failure
from tallynode.node.cli.support.arguments import peer_argument
from tallynode.node.cli.support.format import count, duration, named_node
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.node.cli.support.terminal import table
from tallynode.wire import clocks
from tallynode.wire.admin.peers import (
    PEERS,
    PING,
    UNPIN,
    LinkList,
    LinkView,
    PingReply,
    PingRequest,
    UnpinReply,
    UnpinRequest,
)

_HEADINGS = ("PEER", "NODE ID", "STATE", "PATH", "ROUND TRIP", "LOSS", "TRUST")


def _state(link: LinkView) -> str:
    if link.connected:
        return "up"
    silence = link.heard_secs_ago
    return "never linked" if silence is None else f"silent {duration(silence)}"


def _path(link: LinkView, names: dict[str, str | None]) -> str | None:
    if link.path == "relayed":
        return f"via {names.get(link.via or '') or link.via or link.address}"
    return link.path and f"direct {link.address}"


def _trust(link: LinkView) -> str | None:
    if link.pin in (None, link.trust):
        return link.trust
    return f"{link.trust or '-'} (must be {link.pin})"


def _milliseconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f} ms"


def _link_lines(links: LinkList) -> Iterator[str]:
    names = {link.node_id: link.name for link in links.items}
    rows = [
        (
            link.name,
            named_node(link.node_id, link.announced_name),
            _state(link),
            _path(link, names),
            _milliseconds(link.round_trip_ms),
            None if link.loss is None else f"{link.loss:.0%}",
            _trust(link),
        )
        for link in links.items
    ]
    yield from table(rows, _HEADINGS) if rows else ["No peer is configured or linked."]
    yield ""
    yield f"Announced on the mesh: {count(links.announced, 'other node')}."


@command("peers")
def peers(invocation: Invocation) -> None:
    """List each link with its path, round trip, loss and trust."""
    links = invocation.daemon.call(PEERS)
    invocation.answer(links.items, lambda _: _link_lines(links))


def _echo_lines(reply: PingReply, peer: str) -> Iterator[str]:
    if reply.link:
        yield f"{peer}: {_path(reply.link, {})}, {reply.link.trust}"
        ahead = reply.link.clock_ahead_secs
        if difference := clocks.difference("this node", peer, ahead and -ahead):
            yield f"warning: {difference}, so quotes may be refused"
    for number, round_trip in enumerate(reply.round_trips_ms, 1):
        yield f"echo {number}: {'lost' if round_trip is None else _milliseconds(round_trip)}"


@command("ping")
@peer_argument
@click.option(
    "--count",
    "echoes",
    type=click.IntRange(1, 20),
    default=3,
    help="How many echoes to ask for. Default: 3.",
)
@click.option(
    "--timeout",
    type=click.IntRange(1, 60),
    default=5,
    metavar="SECONDS",
    help="How long to try for a first answer. Default: 5.",
)
def ping(invocation: Invocation, peer: str, echoes: int, timeout: int) -> None:
    """Time the link to a peer, or say at which step linking fails."""
    reply = invocation.daemon.call(PING, PingRequest(peer, echoes, timeout))
    invocation.answer(reply, lambda _: _echo_lines(reply, peer) if reply.ok else [])
    if not reply.ok:
        raise Failure("unreachable", f"{peer} fails at the step `{reply.failed_at}`\n{reply.cause}")


def _unpin_lines(reply: UnpinReply, peer: str) -> list[str]:
    if reply.pin is None:
        return [f"{peer} had no pin."]
    return [f"{peer} no longer has to be {reply.pin}. Its next link may pin it again."]


@command("unpin")
@peer_argument
def unpin(invocation: Invocation, peer: str) -> None:
    """Forget the level of trust that a peer has proved.

    Use this when a peer has gone back from tallynode to Net with the same key. Until the peer
    proves its identity again, anyone who has the mesh key can impersonate it.
    """
    reply = invocation.daemon.call(UNPIN, UnpinRequest(peer))
    invocation.answer(reply, lambda _: _unpin_lines(reply, peer))
