"""Tests the link to one peer for the `ping` command, and names the step at which it fails."""

import trio
from attrs import frozen

from tallynode.node.mesh.link.connection import STALLED_SECS, Connection
from tallynode.node.mesh.link.incompatible import NEWER_NET
from tallynode.node.mesh.link.link import DOWNGRADED, Link
from tallynode.wire.admin.peers import PingStep


@frozen
class PingResult:
    """The round-trip times of a ping, or the step at which the ping failed and the cause."""

    round_trips: list[float | None]  # Each is in seconds, or None for an echo that was lost.
    failed_at: PingStep | None = None
    cause: str | None = None


async def _echo(connection: Connection) -> float | None:
    answered, sent_at = trio.Event(), trio.current_time()
    connection.credentials.send_echo(answered.set)
    connection.session.expect_answer(sent_at)
    with trio.move_on_after(STALLED_SECS):
        await answered.wait()
        connection.session.round_trip.measured(seconds := trio.current_time() - sent_at)
        return seconds
    return None


def _diagnose(link: Link, now: float) -> tuple[PingStep, str]:
    dialer, targets = link.dialer, link.dialer.targets(now)
    if link.runs_newer_net(now):
        return "handshake", NEWER_NET
    if link.is_removed:
        return "identity", "the mesh's owner has removed the peer"
    if link.is_downgraded(now):
        return "identity", DOWNGRADED
    if any(each.sealed and each.dialed and not each.confirmed for each in link.connections()):
        return "identity", "the holder of that Noise key answers, but does not sign as this node"
    if link.current is not None and (link.is_up(now) or not targets):
        return "echo", "the peer does not answer on its session"
    if not dialer.noise_keys(now):
        return "key", (
            "the peer's Noise key is neither in [[peers]] nor announced, so only the peer can open "
            "a link"
        )
    if not targets:
        return "route", "the peer has no address, and no neighbour offers a route to the peer"
    if all(target.address in dialer.unresolved for target in targets):
        return "resolve", f"{targets[0].address} does not resolve to an address that we may dial"
    tried = ", ".join(f"{target.address} ({target.kind})" for target in targets)
    return "handshake", (
        f"no answer at {tried}; the peer is down or unreachable, has a different mesh key or "
        "Noise key, or runs Net 0.47 or later"
    )


async def ping(link: Link, count: int, timeout: float) -> PingResult:
    """Dial if necessary, and send `count` echoes, counted from the first that is answered."""
    first = None
    with link.needed():
        with trio.move_on_after(timeout):
            while first is None and (link.current or link.dialer.targets(trio.current_time())):
                if link.current is not None:
                    link.wake(trio.current_time() + STALLED_SECS)
                    first = await _echo(link.current)
                else:
                    await link.changed.wait()
        if first is None:
            return PingResult([], *_diagnose(link, trio.current_time()))
        round_trips: list[float | None] = [first]
        while len(round_trips) < count:
            round_trips.append(await _echo(link.current) if link.current else None)
        return PingResult(round_trips)
