"""Links and announcements, as the rest of the daemon sees them."""

from collections.abc import Mapping

from attrs import field, frozen

from tallynode.config.model import HostPort
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.directory import Entry
from tallynode.node.mesh.link.link import Link
from tallynode.wire.transport.announcement import PARTIAL_TAG
from tallynode.wire.trust import Trust


@frozen
class PeerView:
    node_id: int
    name: str | None
    address: str | None  # The relay's, if `relayed`.
    connected: bool
    heard_secs_ago: float | None
    relayed: bool = field(default=False, eq=False)
    via: int | None = field(default=None, eq=False)  # The neighbour that relays, if still one.
    round_trip_secs: float | None = field(default=None, eq=False)
    loss: float | None = field(default=None, eq=False)
    trust: Trust | None = field(default=None, eq=False)  # Of the session in use.
    pin: Trust | None = field(default=None, eq=False)


@frozen
class AnnouncedNode:
    """What a node says of itself. It is signed, and otherwise anybody's text."""

    node_id: int
    reachable: bool  # We have a link to it, or its key and a way to dial it.
    address: str | None
    metadata: Mapping[str, str]
    partial: bool  # Some of its metadata did not fit; ask the node itself.
    tallynode: bool


def peer_view(context: MeshContext, link: Link, now: float) -> PeerView:
    it = link.current
    address = HostPort(*it.address) if it else link.peer and link.peer.address
    return PeerView(
        node_id=link.node_id,
        name=link.peer.name if link.peer else None,
        address=str(address) if address else None,
        connected=link.is_up(now),
        heard_secs_ago=None if link.heard_at is None else now - link.heard_at,
        relayed=it is not None and it.relayed,
        via=context.neighbour_at.get(it.address) if it and it.relayed else None,
        round_trip_secs=it.session.trip.smoothed if it else None,
        loss=it.session.trip.loss if it else None,
        trust=it.trust if it else None,
        pin=context.peer_store.pins.get(link.node_id),
    )


def announced(context: MeshContext, entry: Entry, link: Link | None, now: float) -> AnnouncedNode:
    said = entry.said
    has_way = bool(entry.address or context.routes.get(said.node_id, now))
    can_dial = bool(link.dialler.ways(now)) if link else has_way and said.noise_key is not None
    return AnnouncedNode(
        node_id=said.node_id,
        reachable=can_dial or (link is not None and link.is_up(now)),
        address=str(entry.address) if entry.address else None,
        metadata=said.metadata,
        partial=PARTIAL_TAG in said.tags,
        tallynode=said.seals,
    )
