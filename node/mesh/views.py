"""Read-only descriptions of links and announcements, for the rest of the daemon."""

from collections.abc import Mapping

from attrs import field, frozen

from tallynode.config.model import HostPort
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.directory import DirectoryEntry
from tallynode.node.mesh.link.incompatible import NEWER_NET
from tallynode.node.mesh.link.link import Link
from tallynode.wire.transport.announcement import PARTIAL_TAG
from tallynode.wire.trust import Trust


@frozen
class PeerView:
    """The state of the link to one peer."""

    node_id: int
    name: str | None
    address: str | None  # This is the relay's address if `relayed` is set.
    connected: bool
    heard_secs_ago: float | None
    relayed: bool = field(default=False, eq=False)
    via: int | None = field(default=None, eq=False)  # The relay, if it is still our neighbour.
    round_trip_secs: float | None = field(default=None, eq=False)
    loss: float | None = field(default=None, eq=False)
    trust: Trust | None = field(default=None, eq=False)  # The trust level of the current session.
    pin: Trust | None = field(default=None, eq=False)
    incompatible: str | None = field(default=None, eq=False)  # Why no link is possible, if known.
    clock_ahead_secs: float | None = field(default=None, eq=False)
    duplicate: str | None = field(default=None, eq=False)  # Where a second process has its key.


@frozen
class AnnouncedNode:
    """What a node announces about itself. The text is signed by that node, but not trustworthy."""

    node_id: int
    reachable: bool  # We have a link to the node, or its Noise key and somewhere to dial.
    address: str | None
    metadata: Mapping[str, str]
    partial: bool  # Some metadata did not fit in the announcement, so ask the node directly.
    tallynode: bool
    name: str | None = None  # Any node can announce any name, so a name is only ever shown.


def clock_ahead_secs(context: MeshContext, link: Link, now: float) -> float | None:
    """Return how far the peer's clock is ahead of ours, or None if that is not known."""
    if link.current is None or link.current.peer_clock is None:
        return None
    ahead = link.current.peer_clock + now - context.now_ns() / 1e9
    # Net does not say how old its announcement is, so an early time in it proves nothing.
    return round(ahead, 1) if link.current.sealed or ahead > 0 else None


def peer_view(context: MeshContext, link: Link, now: float) -> PeerView:
    current = link.current
    address = HostPort(*current.address) if current else link.peer and link.peer.address
    return PeerView(
        node_id=link.node_id,
        name=link.peer.name if link.peer else None,
        address=str(address) if address else None,
        connected=link.is_up(now),
        heard_secs_ago=None if link.heard_at is None else now - link.heard_at,
        relayed=current is not None and current.relayed,
        via=context.neighbour_at.get(current.address) if current and current.relayed else None,
        round_trip_secs=current.session.round_trip.smoothed if current else None,
        loss=current.session.round_trip.loss if current else None,
        trust=current.trust if current else None,
        pin=context.peer_store.pins.get(link.node_id),
        clock_ahead_secs=clock_ahead_secs(context, link, now),
        duplicate=link.duplicates.place(now),
        incompatible=NEWER_NET if link.runs_newer_net(now) else None,
    )


def announced_node(
    context: MeshContext, entry: DirectoryEntry, link: Link | None, now: float
) -> AnnouncedNode:
    announcement = entry.announcement
    if link:
        reachable = bool(link.dialer.targets(now)) or link.is_up(now)
    else:
        has_path = bool(entry.address or context.routes.get(announcement.node_id, now))
        reachable = has_path and announcement.noise_key is not None
    return AnnouncedNode(
        node_id=announcement.node_id,
        reachable=reachable,
        address=str(entry.address) if entry.address else None,
        metadata=announcement.metadata,
        partial=PARTIAL_TAG in announcement.tags,
        tallynode=announcement.seals,
        name=entry.name,
    )
