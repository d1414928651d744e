"""Opening sessions with one peer: at its configured address, its announced one, or by a relay."""

import logging
import math
from collections import deque
from typing import Literal

import trio
from attrs import frozen

from tallynode.config.model import HostPort, Peer
from tallynode.journal.peers import Contact
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.udp import Address
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import KEY_BYTES
from tallynode.wire.transport.noise import Initiator, Keys
from tallynode.wire.transport.packet import Envelope, encode_handshake, routing_id
from tallynode.wire.transport.routing import ip_of

log = logging.getLogger(__name__)

EAGER_SECS = 1.0
EAGER_DIALS = 40  # After our restart Net can ignore us for 30 s.
PATIENT_SECS = 4.0
HEAD_START_SECS = 0.25  # Of each way over the next.
RESOLVE_SECS = 10.0
OPEN_ATTEMPTS = 12  # A reply may be slower than the next dial.


@frozen
class Way:
    kind: Literal["configured", "remembered", "announced", "relay"]
    address: HostPort
    key: bytes


@frozen
class _Attempt:
    initiator: Initiator
    sender: int | Address  # Of the reply: a routing id if routed, else an address.
    sent_at: float


class Dialer:
    """A configured address gets the routed and the direct handshake in turn: a started Net node
    answers only the first kind, and one that waits in `accept()` only the second."""

    def __init__(self, context: MeshContext, node_id: int) -> None:
        self.due = -math.inf
        self.peer: Peer | None = None
        self.contact: Contact | None = None  # From before our restart.
        self.unresolved: set[HostPort] = set()
        self._context = context
        self._node_id = node_id
        self._attempts: deque[_Attempt] = deque(maxlen=OPEN_ATTEMPTS)
        self._dials = 0
        self._spell = 0  # Changes when the dials that are under way are no longer wanted.
        self._busy: set[Way] = set()

    def keys(self, now: float) -> list[bytes]:
        """The peer's Noise key. Its own signed word is next to the config's, which may be stale."""
        entry = self._context.directory.get(self._node_id, now)
        found = (
            self.peer and self.peer.noise_public_key,
            entry and entry.said.noise_key,
            self.contact and self.contact.noise_key,
        )
        return [key for key in found if key]

    def ways(self, now: float) -> list[Way]:
        """The best first."""
        context, peer, contact = self._context, self.peer, self.contact
        if not (keys := self.keys(now)):
            return []
        entry = context.directory.get(self._node_id, now)
        key = (entry and entry.said.noise_key) or keys[0]
        ways = []
        if peer and peer.address:
            ways.append(Way("configured", peer.address, keys[0]))
        if contact and contact.noise_key:
            ways.append(Way("remembered", HostPort(contact.host, contact.port), key))
        if entry and entry.address:
            ways.append(Way("announced", entry.address, key))
        route = context.routes.get(self._node_id, now)
        if route and route.distance > 1:
            ways.append(Way("relay", HostPort(*context.neighbours[route.via]), key))
        distinct: dict[tuple[HostPort, bytes], Way] = {}
        for way in ways:
            distinct.setdefault((way.address, way.key), way)
        return list(distinct.values())

    def start(self, ways: list[Way], nursery: trio.Nursery, now: float, *, seals: bool) -> None:
        late = self._dials - EAGER_DIALS
        pause = EAGER_SECS if late < 0 else min(PATIENT_SECS, EAGER_SECS * (2 + late))
        self.due = now + self._context.jittered(pause)
        if self._dials == 0 and ways[0].kind == "configured" and self.contact is None:
            ways = ways[:1]
        for place, way in enumerate(ways):
            if way not in self._busy:
                self._busy.add(way)
                routed = seals or way.kind != "configured" or self._dials % 2 == 0
                nursery.start_soon(self._dial, way, routed, place * HEAD_START_SECS, self._spell)
        self._dials += 1

    def hurry(self) -> None:
        """Someone waits for this peer, or its entry has changed."""
        if self._dials >= EAGER_DIALS:
            self._dials %= 2
            self.due = -math.inf

    def rest(self) -> None:
        """The link works. Attempts stay open: Net drops its old session if it answers one."""
        self._dials = 0

    def abandon(self) -> None:
        self._attempts.clear()
        self._spell += 1

    def awaits(self, sender: int | Address) -> bool:
        return any(attempt.sender == sender for attempt in self._attempts)

    def finish(self, reply: bytes, sender: int | Address, now: float) -> tuple[Keys, float] | None:
        """The keys and the round trip, if this answers one of our attempts."""
        for index, attempt in enumerate(self._attempts):
            if attempt.sender == sender and (keys := attempt.initiator.finish(reply)):
                for _ in range(len(self._attempts) if keys.sealed else index + 1):
                    self._attempts.popleft()
                self._spell += 1
                return keys, now - attempt.sent_at
        return None

    async def _dial(self, way: Way, routed: bool, delay: float, spell: int) -> None:
        context = self._context
        address = None
        if delay:
            await trio.sleep(delay)
        if way.kind in ("relay", "remembered"):
            address = way.address.host, way.address.port
        elif spell == self._spell:
            with trio.move_on_after(RESOLVE_SECS):
                address = await context.transport.resolve(way.address.host, way.address.port)
        self._busy.remove(way)
        if spell != self._spell:
            return
        if address is None or (way.kind == "announced" and not self._may_dial(address[0])):
            self.unresolved = {way.address, *list(self.unresolved)[:1]}
            context.counters["resolve_failures"] += 1
            return
        self.unresolved.discard(way.address)
        ids, secret = (context.identity.node_id, self._node_id), context.random(KEY_BYTES)
        try:
            initiator = Initiator(
                *ids, way.key, context.psk, secret, routed=routed, seal=context.seals
            )
        except Malformed:
            if self.peer and way.key == self.peer.noise_public_key:
                name = self.peer.name
                log.warning("cannot dial %r: its noise_public_key is not a usable key", name)
            return
        sender = routing_id(self._node_id) if routed else address
        self._attempts.append(_Attempt(initiator, sender, trio.current_time()))
        hint = routing_id(ids[0]) if context.seals and not routed else 0
        context.transport.send(
            encode_handshake(initiator.opening, ids if routed else None, hint), address
        )
        context.counters["dials"] += 1

    def _may_dial(self, host: str) -> bool:
        """Any member can announce any address. It gets no say over this host or its local link."""
        if (ip := ip_of(host)) is None:
            return True
        if ip.is_loopback:
            entry = self._context.directory.get(self._node_id, trio.current_time())
            return entry is not None and entry.is_local
        return not (ip.is_link_local or ip.is_multicast or ip.is_unspecified or ip.is_reserved)


def sender_of(envelope: Envelope | None, source: Address) -> int | Address:
    return source if envelope is None else envelope.source
