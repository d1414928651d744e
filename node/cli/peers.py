"""`peers`, `ping` and `unpin`: the links to other nodes."""

from collections.abc import Iterator

import click

from tallynode.client.failure import Failure
from tallynode.node.cli import completion
from tallynode.node.cli.format import Record, count, duration
from tallynode.node.cli.invocation import Invocation, command, text
from tallynode.node.cli.terminal import table

_HEADINGS = ("PEER", "NODE ID", "STATE", "PATH", "ROUND TRIP", "LOSS", "TRUST")


def _state(link: Record) -> str:
    if link["connected"]:
        return "up"
    silence = link["heard_secs_ago"]
    return "never linked" if silence is None else f"silent {duration(silence)}"


def _path(link: Record, names: dict[str, str | None]) -> str | None:
    if link["path"] == "relayed":
        return f"via {names.get(link['via']) or link['via'] or link['address']}"
    return link["path"] and f"direct {link['address']}"


def _trust(link: Record) -> str | None:
    if link["pin"] in (None, link["trust"]):
        trust: str | None = link["trust"]
        return trust
    return f"{link['trust'] or '-'} (must be {link['pin']})"


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f} ms"


def _links(found: Record) -> Iterator[str]:
    names = {it["node_id"]: it["name"] for it in found["items"]}
    rows = [
        (
            *(it["name"], it["node_id"], _state(it), _path(it, names), _ms(it["round_trip_ms"])),
            *(None if it["loss"] is None else f"{it['loss']:.0%}", _trust(it)),
        )
        for it in found["items"]
    ]
    yield from table(rows, _HEADINGS) if rows else ["No peer is configured or linked."]
    yield ""
    yield f"Announced on the mesh: {count(found['announced'], 'other node')}."


@command("peers")
def peers(invocation: Invocation) -> None:
    """List each link: its path, round trip, loss and trust."""
    found = invocation.daemon.get("/v1/peers")
    invocation.answer(found["items"], lambda _: _links(found))


def _echoes(done: Record, peer: str) -> Iterator[str]:
    if link := done["link"]:
        yield f"{peer}: {_path(link, {})}, {link['trust']}"
    for number, ms in enumerate(done["round_trips_ms"], 1):
        yield f"echo {number}: {'lost' if ms is None else _ms(ms)}"


@command("ping")
@click.argument("peer", type=text, shell_complete=completion.peers)
@click.option(
    "--count", "echoes", type=click.IntRange(1, 20), default=3, help="Echoes. Default: 3."
)
@click.option(
    "--timeout",
    type=click.IntRange(1, 60),
    default=5,
    metavar="SECONDS",
    help="How long to try for a first answer. Default: 5.",
)
def ping(invocation: Invocation, peer: str, echoes: int, timeout: int) -> None:
    """Link to a peer and time it, or say at which step that fails."""
    done = invocation.daemon.post("/v1/ping", peer=peer, count=echoes, timeout_secs=timeout)
    invocation.answer(done, lambda _: _echoes(done, peer) if done["ok"] else [])
    if not done["ok"]:
        step = done["failed_at"]
        raise Failure("unreachable", f"{peer} fails at the step `{step}`\n{done['cause']}")


def _unpinned(done: Record, peer: str) -> list[str]:
    if done["pin"] is None:
        return [f"{peer} had no pin."]
    return [f"{peer} no longer has to be {done['pin']}. Its next link may pin it again."]


@command("unpin")
@click.argument("peer", type=text, shell_complete=completion.peers)
def unpin(invocation: Invocation, peer: str) -> None:
    """Forget how well a peer has proved itself.

    For a peer that has gone back to Net under the same key. Until it proves itself again, any
    holder of the mesh key can link in its name.
    """
    invocation.answer(
        invocation.daemon.post("/v1/unpin", peer=peer), lambda it: _unpinned(it, peer)
    )


COMMANDS = [peers, ping, unpin]
