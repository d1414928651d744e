"""Tells neighbours which nodes are in the mesh, and which of those nodes we can reach.

Forwarding an announcement also offers a route to its author, so a node that does not relay
forwards no announcements. When we lose a route, we send a withdrawal. A neighbour that has another
route offers that route after a pause. The pause lets the withdrawal first reach the nodes whose
route only leads back through us.
"""

import math
from collections.abc import Iterable
from itertools import islice

import trio

from tallynode.node.mesh.announcer import MIN_RENEW_SECS
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.connection import ANNOUNCE_SECS, Connection
from tallynode.node.mesh.link.link import Link
from tallynode.node.mesh.relay import Relay
from tallynode.wire.organisation import private_announcement
from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.transport import announcement, packet, routing
from tallynode.wire.transport.packet import Dropped
from tallynode.wire.transport.routes import MAX_ROUTES, Route

PAUSE_SECS = 0.1
BATCH = 20  # Each neighbour gets at most this many updates between two pauses.
DELAY_SECS = 1.0

# These limit what one neighbour may send. The bursts are large because Net sends all at once.
MESSAGES_PER_SEC = 1000
MESSAGE_BURST = 4096
SIGNATURES_PER_SEC = 250
SIGNATURE_BURST = 1024
REMEMBERED_SEQUENCES = 512  # Only recent messages can still arrive out of order.


class Neighbour:
    """The gossip state of one peer that we reach without a relay."""

    def __init__(self, connection: Connection) -> None:
        self.node_id = connection.node_id
        self.connection = connection
        # The node ids about which this neighbour needs an update, as an ordered set. An update is
        # composed only when it is sent, so any number of changes to one node take one place.
        self.pending: dict[int, None] = {}
        self.delayed: dict[int, None] = {}  # These become pending after DELAY_SECS.
        self.signature_rate = RateLimiter(SIGNATURES_PER_SEC, SIGNATURE_BURST)
        self.sequences: dict[int, int] = {}  # The last sequence received about each node.
        self._message_rate = RateLimiter(MESSAGES_PER_SEC, MESSAGE_BURST)

    def limit_messages(self, now: float) -> None:
        """Count one received message, or raise Dropped if the neighbour has sent too many."""
        if not self._message_rate.allows(now):
            raise Dropped("dropped_gossip_limit")

    def accept_sequence(self, node_id: int, sequence: int) -> bool:
        """Record a message's sequence, and return whether it is the newest about that node."""
        if sequence <= self.sequences.get(node_id, -1):
            return False
        self.sequences.pop(node_id, None)
        self.sequences[node_id] = sequence
        if len(self.sequences) > REMEMBERED_SEQUENCES:
            del self.sequences[next(iter(self.sequences))]
        return True


class GossipSender:
    """Keeps the table of neighbours, and sends announcements, withdrawals and pingwaves."""

    def __init__(self, context: MeshContext, relay: Relay) -> None:
        self.neighbours: dict[int, Neighbour] = {}
        self._context = context
        self._relay = relay
        self._connections: dict[int, Connection] = {}  # Each link's current one, relayed or not.
        self._sequence = 0
        self._announce_at = self._pingwave_at = self._delay_ends_at = self._update_at = math.inf
        self._announced_at = self._updated_at = -math.inf
        self._timer = trio.CancelScope()

    def queue_updates(self, node_ids: Iterable[int], *, skip: int | None = None) -> None:
        """Tell every neighbour but `skip` that these nodes' announcements or routes changed."""
        changed = dict.fromkeys(node_ids)
        for neighbour in self.neighbours.values():
            if neighbour.node_id != skip and len(neighbour.pending) < MAX_ROUTES:
                neighbour.pending |= changed
        self._update_soon()

    def queue_all_updates(self, now: float) -> None:
        self.queue_updates(self._announced_nodes(now))

    def repeat_updates_to(self, node_id: int, now: float) -> None:
        """Send every announcement that we hold to this node again, if the node is a neighbour."""
        if neighbour := self.neighbours.get(node_id):
            neighbour.pending |= dict.fromkeys(self._announced_nodes(now))
            self._update_soon()

    def queue_delayed_updates(
        self, neighbour: Neighbour, node_ids: Iterable[int], now: float
    ) -> None:
        neighbour.delayed |= dict.fromkeys(node_ids)
        self._delay_ends_at = min(self._delay_ends_at, now + DELAY_SECS)
        self._wake(self._delay_ends_at)

    def send_pingwave(self, neighbour: Neighbour, data: bytes) -> None:
        connection = neighbour.connection
        if connection.sealed:
            connection.session.send_unacknowledged(packet.PINGWAVE, data)
        else:
            self._context.transport.send(data, connection.address)

    def announce_soon(self) -> None:
        """Send our changed announcement early, if there is any link to send it on."""
        if self._announce_at < math.inf:
            self._announce_at = self._announced_at + MIN_RENEW_SECS
            self._wake(self._announce_at)

    def link_changed(self, link: Link) -> None:
        """Update the neighbours and routes after a link's current connection has changed."""
        context, now, current = self._context, trio.current_time(), link.current
        if current is None:
            self._connections.pop(link.node_id, None)
        else:
            self._connections[link.node_id] = current
            if self._announce_at == math.inf:
                self._announce_at = now + context.jittered(0.8 * ANNOUNCE_SECS)
                self._wake(self._announce_at)
        neighbour = self.neighbours.get(link.node_id)
        if old_address := context.neighbours.pop(link.node_id, None):
            context.neighbour_at.pop(old_address, None)
            for node_id, address in context.neighbours.items():
                if address == old_address:  # Another neighbour has the same address.
                    context.neighbour_at[address] = node_id
                    break
        if current is None or current.relayed or current.failed:
            if neighbour is not None:
                del self.neighbours[link.node_id]
                context.reflex.forget(link.node_id)
                self.queue_updates(context.routes.remove_via(link.node_id))
            return
        context.neighbours[link.node_id] = current.address
        context.neighbour_at[current.address] = link.node_id
        if neighbour is None or neighbour.connection is not current:
            self._add_neighbour(Neighbour(current), now)

    async def run(self) -> None:
        self._sequence = self._context.announcer.version
        while True:
            now = trio.current_time()
            if now >= self._announce_at:
                self._announce(now)
            if now >= self._pingwave_at:
                self._send_own_pingwave(now)
            if now >= self._delay_ends_at:
                self._release_delayed_updates()
            if now >= self._update_at:
                self._send_updates(now)
            due = min(self._announce_at, self._pingwave_at, self._delay_ends_at, self._update_at)
            with trio.CancelScope(deadline=due) as self._timer:
                await trio.sleep_forever()

    def _wake(self, at: float) -> None:
        self._timer.deadline = min(self._timer.deadline, at)

    def _update_soon(self) -> None:
        self._update_at = self._updated_at + PAUSE_SECS
        self._wake(self._update_at)

    def _announced_nodes(self, now: float) -> Iterable[int]:
        return (entry.announcement.node_id for entry in self._context.directory.entries(now))

    def _add_neighbour(self, neighbour: Neighbour, now: float) -> None:
        context, node_id = self._context, neighbour.node_id
        self.neighbours[node_id] = neighbour
        if context.routes.learn(node_id, Route(node_id, 1, math.inf), now, announced=True):
            self.queue_updates([node_id])
        neighbour.pending = dict.fromkeys(self._announced_nodes(now))
        self._update_soon()
        self._ask_for_our_address(neighbour)
        if not neighbour.connection.sealed:
            # Gossip to Net is not acknowledged, so send everything twice in case of loss.
            self.queue_delayed_updates(neighbour, neighbour.pending, now)
            self._pingwave_at = min(self._pingwave_at, now + routing.PINGWAVE_SECS)
            self._wake(self._pingwave_at)

    def _ask_for_our_address(self, neighbour: Neighbour) -> None:
        neighbour.connection.session.send_unacknowledged(packet.REFLEX, b"")

    def _announce(self, now: float) -> None:
        context = self._context
        context.directory.remove_expired(now)
        context.routes.remove_expired(now)
        self._announced_at, self._announce_at = now, math.inf
        if not self._connections:
            return
        self._announce_at = now + context.jittered(0.8 * ANNOUNCE_SECS)
        body = context.announcer.body(now)
        for connection in self._connections.values():
            if not connection.failed:
                connection.announce(now)
        for neighbour in self.neighbours.values():
            if not neighbour.connection.sealed:
                # Only a forwarded copy keeps Net's route to a peer that made a routed handshake.
                forwarded = announcement.with_hops(body, 1)
                neighbour.connection.session.send_unacknowledged(packet.ANNOUNCEMENT, forwarded)
            self._ask_for_our_address(neighbour)

    def _send_own_pingwave(self, now: float) -> None:
        """Only Net neighbours need our pingwave. Tallynodes learn routes from announcements."""
        context = self._context
        net_neighbours = [each for each in self.neighbours.values() if not each.connection.sealed]
        self._pingwave_at = now + routing.PINGWAVE_SECS if net_neighbours else math.inf
        self._sequence += 1
        data = routing.encode_pingwave(context.identity.node_id, self._sequence, context.now_ns())
        for neighbour in net_neighbours:
            self.send_pingwave(neighbour, data)

    def _release_delayed_updates(self) -> None:
        self._delay_ends_at = math.inf
        for neighbour in self.neighbours.values():
            neighbour.pending |= neighbour.delayed
            neighbour.delayed = {}
        self._update_soon()

    def _send_updates(self, now: float) -> None:
        self._update_at = math.inf
        for neighbour in self.neighbours.values():
            for node_id in list(islice(neighbour.pending, BATCH)):
                self._updated_at = now
                if not self._send_update(node_id, neighbour, now):
                    break
                del neighbour.pending[node_id]
            if neighbour.pending:
                self._update_at = now + PAUSE_SECS

    def _send_update(self, node_id: int, neighbour: Neighbour, now: float) -> bool:
        """Send a node's announcements or withdrawal. Return False if the send queue is full."""
        context, connection = self._context, neighbour.connection
        route, entry = context.routes.get(node_id, now), context.directory.get(node_id, now)
        if node_id == neighbour.node_id or connection.closed:
            return True
        self._sequence += 1
        if route is None or route.distance > announcement.MAX_HOPS or not self._relay.bytes_per_sec:
            event = routing.encode_withdrawal(routing.Withdrawal(node_id, self._sequence))
            return connection.session.send_gossip(packet.WITHDRAWAL, event, now)
        if entry is None or route.via == neighbour.node_id:
            return True
        body, version, hops = entry.announcement.body, entry.announcement.version, route.distance
        if private := context.organisation.announcement_of(node_id):
            event = private_announcement.as_event(private.envelope, hops)
            if not connection.session.send_gossip(packet.PRIVATE_ANNOUNCEMENT, event, now):
                return False
        if not connection.sealed:
            event = announcement.with_hops(body, hops)
            return connection.session.send_gossip(packet.ANNOUNCEMENT, event, now)
        age_ms = int((now - entry.created_at) * 1000)
        offer = routing.RouteOffer(node_id, self._sequence, version, hops, age_ms, body)
        return connection.session.send_gossip(packet.OFFER, routing.encode_offer(offer), now)
