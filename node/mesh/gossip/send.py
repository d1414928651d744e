"""Telling neighbours who is in the mesh, and whom we can reach.

To pass on an announcement is to offer a route to its author, so a node that does not relay passes
on none. A lost route is withdrawn. A neighbour that has another offers it after a pause, in which
the withdrawal can reach those whose route only leads back to us.
"""

import math
from collections.abc import Iterable
from itertools import islice

import trio

from tallynode.node.mesh.announcer import MIN_RENEW_SECS
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.connection import ANNOUNCE_SECS
from tallynode.node.mesh.link.link import Link
from tallynode.node.mesh.link.links import Links
from tallynode.node.mesh.neighbour import Neighbour
from tallynode.node.mesh.relay import Relay
from tallynode.wire.transport import announcement, packet, routing
from tallynode.wire.transport.routes import MAX_ROUTES, Route

PAUSE_SECS = 0.1
BATCH = 20  # For one neighbour, between pauses.
LATER_SECS = 1.0


class Gossip:
    def __init__(self, context: MeshContext, links: Links, relay: Relay) -> None:
        self.neighbours: dict[int, Neighbour] = {}
        self._context = context
        self._links = links
        self._relay = relay
        self._sequence = 0
        self._announce_at = self._wave_at = self._later_at = self._tell_at = math.inf
        self._announced_at = self._told_at = -math.inf
        self._alarm = trio.CancelScope()
        links.on_change = self._link_changed
        context.announcer.on_change = self._announce_soon

    def spread(self, node_ids: Iterable[int], *, but: int | None = None) -> None:
        """What we hold of these nodes, or our way to them, has changed."""
        news = dict.fromkeys(node_ids)
        for neighbour in self.neighbours.values():
            if neighbour.node_id != but and len(neighbour.owed) < MAX_ROUTES:
                neighbour.owed |= news
        self._tell_soon()

    def spread_all(self, now: float) -> None:
        self.spread(entry.said.node_id for entry in self._context.directory.entries(now))

    def offer_later(self, neighbour: Neighbour, node_ids: Iterable[int], now: float) -> None:
        neighbour.owed_later |= dict.fromkeys(node_ids)
        self._later_at = min(self._later_at, now + LATER_SECS)
        self._wake(self._later_at)

    def send_pingwave(self, neighbour: Neighbour, data: bytes) -> None:
        connection = neighbour.connection
        if connection.sealed:
            connection.tell(packet.PINGWAVE, data)
        else:
            self._context.transport.send(data, connection.address)

    async def run(self) -> None:
        self._sequence = self._context.announcer.version
        while True:
            now = trio.current_time()
            if now >= self._announce_at:
                self._announce(now)
            if now >= self._wave_at:
                self._wave(now)
            if now >= self._later_at:
                self._release()
            if now >= self._tell_at:
                self._tell(now)
            due = min(self._announce_at, self._wave_at, self._later_at, self._tell_at)
            with trio.CancelScope(deadline=due) as self._alarm:
                await trio.sleep_forever()

    def _wake(self, at: float) -> None:
        self._alarm.deadline = min(self._alarm.deadline, at)

    def _tell_soon(self) -> None:
        self._tell_at = self._told_at + PAUSE_SECS
        self._wake(self._tell_at)

    def _announce_soon(self) -> None:
        if self._announce_at < math.inf:
            self._announce_at = self._announced_at + MIN_RENEW_SECS
            self._wake(self._announce_at)

    def _link_changed(self, link: Link) -> None:
        context, now, it = self._context, trio.current_time(), link.current
        if it is not None and self._announce_at == math.inf:
            self._announce_at = now + context.jittered(0.8 * ANNOUNCE_SECS)
            self._wake(self._announce_at)
        held = self.neighbours.get(link.node_id)
        if address := context.neighbours.pop(link.node_id, None):
            context.neighbour_at.pop(address, None)
            if heir := next((k for k, at in context.neighbours.items() if at == address), None):
                context.neighbour_at[address] = heir
        if it is None or it.relayed or it.failed:
            if held is not None:
                del self.neighbours[link.node_id]
                self.spread(context.routes.lose(link.node_id))
            return
        context.neighbours[link.node_id] = it.address
        context.neighbour_at[it.address] = link.node_id
        if held is None or held.connection is not it:
            self._greet(Neighbour(it), now)

    def _greet(self, neighbour: Neighbour, now: float) -> None:
        context, node_id = self._context, neighbour.node_id
        self.neighbours[node_id] = neighbour
        if context.routes.learn(node_id, Route(node_id, 1, math.inf), now, announced=True):
            self.spread([node_id])
        neighbour.owed = dict.fromkeys(it.said.node_id for it in context.directory.entries(now))
        self._tell_soon()
        if context.announcer.given is None:
            neighbour.connection.tell(packet.REFLEX, b"")
        if not neighbour.connection.sealed:
            self.offer_later(neighbour, neighbour.owed, now)  # Nothing else makes up for a loss.
            self._wave_at = min(self._wave_at, now + routing.PINGWAVE_SECS)
            self._wake(self._wave_at)

    def _announce(self, now: float) -> None:
        context = self._context
        context.directory.sweep(now)
        context.routes.sweep(now)
        self._announced_at, self._announce_at = now, math.inf
        connections = [link.current for link in self._links.by_node.values() if link.current]
        if not connections:
            return
        self._announce_at = now + context.jittered(0.8 * ANNOUNCE_SECS)
        body = context.announcer.body(now)
        for connection in connections:
            if not connection.failed:
                connection.announce(now)
        for neighbour in self.neighbours.values():
            if not neighbour.connection.sealed:
                # Only a forwarded copy keeps Net's route to a peer that made a routed handshake.
                neighbour.connection.tell(packet.ANNOUNCEMENT, announcement.with_hops(body, 1))
            if context.announcer.given is None:
                neighbour.connection.tell(packet.REFLEX, b"")

    def _wave(self, now: float) -> None:
        """Only Net needs ours. Between tallynodes, announcements carry the routes."""
        context = self._context
        listeners = [it for it in self.neighbours.values() if not it.connection.sealed]
        self._wave_at = now + routing.PINGWAVE_SECS if listeners else math.inf
        self._sequence += 1
        wave = routing.encode_pingwave(context.identity.node_id, self._sequence, context.now_ns())
        for neighbour in listeners:
            self.send_pingwave(neighbour, wave)

    def _release(self) -> None:
        self._later_at = math.inf
        for neighbour in self.neighbours.values():
            neighbour.owed |= neighbour.owed_later
            neighbour.owed_later = {}
        self._tell_soon()

    def _tell(self, now: float) -> None:
        self._tell_at = math.inf
        for neighbour in self.neighbours.values():
            for node_id in list(islice(neighbour.owed, BATCH)):
                self._told_at = now
                if not self._tell_of(node_id, neighbour, now):
                    break
                del neighbour.owed[node_id]
            if neighbour.owed:
                self._tell_at = now + PAUSE_SECS

    def _tell_of(self, node_id: int, neighbour: Neighbour, now: float) -> bool:
        context, connection = self._context, neighbour.connection
        route, entry = context.routes.get(node_id, now), context.directory.get(node_id, now)
        if node_id == neighbour.node_id or connection.closed:
            return True
        self._sequence += 1
        if route is None or route.distance > announcement.MAX_HOPS or not self._relay.bytes_per_sec:
            event = routing.encode_withdrawal(routing.Withdrawal(node_id, self._sequence))
            return connection.deliver(packet.WITHDRAWAL, event, now)
        if entry is None or route.via == neighbour.node_id:
            return True
        said, hops = entry.said, route.distance
        if not connection.sealed:
            event = announcement.with_hops(said.body, hops)
            return connection.deliver(packet.ANNOUNCEMENT, event, now)
        age_ms = int((now - entry.born_at) * 1000)
        offer = routing.Offer(node_id, self._sequence, said.version, hops, age_ms, said.body)
        return connection.deliver(packet.OFFER, routing.encode_offer(offer), now)
