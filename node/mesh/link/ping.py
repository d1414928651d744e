"""Trying the link to one peer, and naming the step at which it fails."""

from typing import Literal

import trio
from attrs import frozen

from tallynode.node.mesh.link.connection import STALLED_SECS, Connection
from tallynode.node.mesh.link.link import DOWNGRADED, Link

PingStep = Literal["key", "route", "resolve", "handshake", "identity", "echo"]


@frozen
class PingResult:
    round_trips: list[float | None]  # In seconds; None for an echo that was lost.
    failed_at: PingStep | None = None
    cause: str | None = None


async def _echo(connection: Connection) -> float | None:
    answered, sent_at = trio.Event(), trio.current_time()
    connection.credentials.echo(answered.set)
    connection.session.expect_answer(sent_at)
    with trio.move_on_after(STALLED_SECS):
        await answered.wait()
        connection.session.trip.measured(seconds := trio.current_time() - sent_at)
        return seconds
    return None


def _diagnosis(link: Link, now: float) -> tuple[PingStep, str]:
    dialler, ways = link.dialler, link.dialler.ways(now)
    if link.is_downgraded(now):
        return "identity", DOWNGRADED
    if any(it.sealed and it.dialled and not it.confirmed for it in link.connections()):
        return "identity", "the holder of that Noise key answers, but does not sign as this node"
    if link.current is not None and (link.is_up(now) or not ways):
        return "echo", "its session is silent"
    if not dialler.keys(now):
        return "key", (
            "its Noise key is neither in [[peers]] nor announced, so only it can open a link"
        )
    if not ways:
        return "route", "it has no address, and no neighbour offers a route to it"
    if all(way.address in dialler.unresolved for way in ways):
        return "resolve", f"{ways[0].address} does not resolve to an address that we may dial"
    tried = ", ".join(f"{way.address} ({way.kind})" for way in ways)
    return "handshake", (
        f"no answer at {tried}; it is down or cut off, or its mesh key or Noise key is another"
    )


async def ping(link: Link, count: int, timeout: float) -> PingResult:
    """Links if need be. Echoes are counted from the first that is answered."""
    first = None
    with link.awaited():
        with trio.move_on_after(timeout):
            while first is None and (link.current or link.dialler.ways(trio.current_time())):
                if link.current is not None:
                    link.wake(trio.current_time() + STALLED_SECS)
                    first = await _echo(link.current)
                else:
                    await link.changed.wait()
        if first is None:
            return PingResult([], *_diagnosis(link, trio.current_time()))
        trips: list[float | None] = [first]
        while len(trips) < count:
            trips.append(await _echo(link.current) if link.current else None)
        return PingResult(trips)
