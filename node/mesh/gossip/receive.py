"""Handles what peers say about themselves and others: announcements, withdrawals and pingwaves."""

from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.gossip.send import GossipSender, Neighbour
from tallynode.node.mesh.link.connection import Connection
from tallynode.node.mesh.link.link import Link
from tallynode.node.mesh.link.links import Links
from tallynode.node.mesh.relay import Relay
from tallynode.node.mesh.udp import Address
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import node_id_of
from tallynode.wire.organisation import private_announcement
from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.transport import announcement, packet, routing
from tallynode.wire.transport.announcement import Announcement
from tallynode.wire.transport.packet import Dropped
from tallynode.wire.transport.routes import Route
from tallynode.wire.trust import Trust

ANNOUNCED_ROUTE_SECS = 200.0  # Net announces every 150 s.
PINGWAVE_ROUTE_SECS = 90.0
# These limit the signature checks for all peers together. Forwarded announcements and peers' own
# announcements each get this many.
SIGNATURES_PER_SEC = 1000
SIGNATURE_BURST = 4096
REMEMBERED_PINGWAVES = 8192

_HOP_COUNT_KEY = b'"hop_count"'


def _read(event: bytes) -> tuple[Announcement, int]:
    try:
        return announcement.read(event)
    except Malformed:
        raise Dropped("dropped_bad_announcement") from None


class GossipReceiver:
    """Updates the directory and the routes from gossip, and queues the changes for neighbours."""

    def __init__(
        self, context: MeshContext, links: Links, sender: GossipSender, relay: Relay
    ) -> None:
        self._context = context
        self._links = links
        self._sender = sender
        self._relay = relay
        self._signature_rate = RateLimiter(SIGNATURES_PER_SEC, SIGNATURE_BURST)
        self._seen_pingwaves: dict[tuple[int, int], None] = {}

    def receive_announcement(
        self, link: Link, connection: Connection, event: bytes, now: float
    ) -> None:
        """Handle an announcement in the form that Net sends."""
        if event == connection.peer_announcement:
            return
        # The limit must apply before parsing, so this search only guesses which limit is right.
        if _HOP_COUNT_KEY in event:
            self._limit_forwarded(self.require_neighbour(connection, now), now)
        else:
            self._limit_own(connection, now)
        announced, hops = _read(event)
        if not hops:
            self._accept_own_announcement(link, connection, announced, now, now)
            connection.peer_announcement = event
        elif announced.node_id != self._context.identity.node_id:
            neighbour = self.require_neighbour(connection, now)
            created_at = now - announced.age_secs(self._context.now_ns())
            is_new = self._store(announced, connection, created_at, now)
            self._learn_route(announced.node_id, neighbour, hops, is_new, now)

    def receive_offer(self, link: Link, connection: Connection, event: bytes, now: float) -> None:
        """Handle an announcement in the form that tallynodes send."""
        offer = routing.decode_offer(event)
        created_at = now - offer.age_ms / 1000
        if not offer.hops:
            self._limit_own(connection, now)
            self._accept_own_announcement(link, connection, _read(offer.body)[0], created_at, now)
            connection.peer_announcement = offer.body
            return
        neighbour = self.require_neighbour(connection, now)
        if offer.node_id == self._context.identity.node_id:
            return
        known, is_new = self._context.directory.get(offer.node_id, now), False
        if known is None or known.announcement.version != offer.version:
            self._limit_forwarded(neighbour, now)
            announced, _ = _read(offer.body)
            if announced.node_id != offer.node_id:
                raise Dropped("dropped_bad_announcement")
            is_new = self._store(announced, connection, created_at, now)
        if neighbour.accept_sequence(offer.node_id, offer.sequence):
            self._learn_route(offer.node_id, neighbour, offer.hops, is_new, now)

    def receive_private_announcement(
        self, link: Link, connection: Connection, event: bytes, now: float
    ) -> None:
        """Store an announcement for the members of an organisation, whether or not we are one."""
        context, envelope = self._context, private_announcement.envelope_of(event)
        node_id = node_id_of(private_announcement.author_of(envelope))
        known = context.organisation.announcement_of(node_id)
        if node_id == context.identity.node_id or (known and known.envelope == envelope):
            return
        if node_id == link.node_id:
            self._limit_own(connection, now)
        else:
            self._limit_forwarded(self.require_neighbour(connection, now), now)
        try:
            announced = private_announcement.read(envelope)
        except Malformed:
            raise Dropped("dropped_bad_announcement") from None
        if announced is None or node_id in context.keyring.removed:
            return
        if not 0 < announced.expires - context.now_ns() // 10**9 <= announcement.MAX_TTL_SECS:
            raise Dropped("dropped_expired_announcement")
        if context.organisation.add(announced):
            self._sender.queue_updates([node_id], skip=link.node_id)
            if author := self._links.by_node.get(node_id):
                author.notify_waiters()

    def receive_withdrawal(self, _: Link, connection: Connection, event: bytes, now: float) -> None:
        neighbour = self.require_neighbour(connection, now)
        withdrawal = routing.decode_withdrawal(event)
        node_id, sequence = withdrawal.node_id, withdrawal.sequence
        if node_id == neighbour.node_id or not neighbour.accept_sequence(node_id, sequence):
            return
        if self._context.routes.withdraw(node_id, neighbour.node_id):
            self._sender.queue_updates([node_id], skip=neighbour.node_id)
        elif self._context.routes.get(node_id, now):
            self._sender.queue_delayed_updates(neighbour, [node_id], now)

    def receive_unencrypted_pingwave(self, data: bytes, source: Address, now: float) -> None:
        """Anyone can forge such a pingwave, so it counts only from a Net neighbour's address."""
        neighbour = self._sender.neighbours.get(self._context.neighbour_at.get(source, -1))
        if neighbour is None or neighbour.connection.sealed:
            raise Dropped("ignored_pingwave")
        neighbour.limit_messages(now)
        self._accept_pingwave(neighbour, data, now)

    def receive_pingwave(self, _: Link, connection: Connection, event: bytes, now: float) -> None:
        self._accept_pingwave(self.require_neighbour(connection, now), event, now)

    def receive_reflex(self, link: Link, connection: Connection, event: bytes, now: float) -> None:
        """An empty event asks at which address we see the peer. Any other event tells us ours."""
        self.require_neighbour(connection, now)
        if not event:
            if answer := routing.encode_address(*connection.address):
                connection.session.send_unacknowledged(packet.REFLEX, answer)
            return
        seen = routing.decode_address(event)
        self._context.reflex.report(link.node_id, seen, configured=link.peer is not None)

    def require_neighbour(self, connection: Connection, now: float) -> Neighbour:
        """Return the neighbour that sent a message about other nodes, or raise Dropped.

        Only a neighbour may send such a message, and not on a session that ranks below the
        neighbour's current one.
        """
        if link := self._links.by_node.get(connection.node_id):
            link.report_changes()  # This very packet may have revived a failed session.
        neighbour = self._sender.neighbours.get(connection.node_id)
        if neighbour is None or connection.rank < neighbour.connection.rank:
            raise Dropped("ignored_hearsay")
        neighbour.limit_messages(now)
        return neighbour

    def _limit_forwarded(self, neighbour: Neighbour, now: float) -> None:
        signature_rate = self._signature_rate
        if not (neighbour.signature_rate.allows(now) and signature_rate.allows(now, "forwarded")):
            raise Dropped("dropped_gossip_limit")

    def _limit_own(self, connection: Connection, now: float) -> None:
        """Count the signature check for a peer's announcement about itself.

        A session's first announcement is exempt from the shared limit, so that other peers cannot
        block it. The handshake limit already bounds how many of those arrive.
        """
        connection.credentials.limit_signatures(now)
        if connection.peer_announcement and not self._signature_rate.allows(now, "own"):
            raise Dropped("dropped_gossip_limit")

    def _accept_own_announcement(
        self,
        link: Link,
        connection: Connection,
        announced: Announcement,
        created_at: float,
        now: float,
    ) -> None:
        if announced.node_id != link.node_id:
            raise Dropped("dropped_bad_announcement")
        connection.credentials.establish(Trust.ANNOUNCED, announced.entity_id)
        connection.tags = announced.tags
        connection.peer_clock = announced.timestamp_ns / 1e9 - created_at
        live = connection.sealed and not connection.peer_announcement and connection is link.current
        is_new = self._store(announced, connection, created_at, now, live=live)
        link.identity_updated(connection, now)
        # Do this for a relayed peer too. The copy that a neighbour forwards later will not be new,
        # and so would never be passed on.
        if is_new:
            self._sender.queue_updates([link.node_id])

    def _store(
        self,
        announced: Announcement,
        sender: Connection,
        created_at: float,
        now: float,
        *,
        live: bool = False,
    ) -> bool:
        """Add an announcement to the directory, and return whether it was new."""
        if announced.node_id in self._context.keyring.removed:
            return False
        directory, local = self._context.directory, routing.is_loopback(sender.address[0])
        if not directory.add(announced, sender.node_id, created_at, now, live=live, local=local):
            return False
        if link := self._links.by_node.get(announced.node_id):
            link.update_required_trust(now)
            link.wake(now)
        return True

    def _learn_route(
        self, node_id: int, via: Neighbour, hops: int, is_new_announcement: bool, now: float
    ) -> None:
        if node_id == via.node_id:
            route_changed = False
        elif hops > announcement.MAX_HOPS:
            route_changed = self._context.routes.withdraw(node_id, via.node_id)
        else:
            route = Route(via.node_id, hops + 1, now + ANNOUNCED_ROUTE_SECS)
            route_changed = self._context.routes.learn(node_id, route, now, announced=True)
        if is_new_announcement or route_changed:
            self._sender.queue_updates([node_id], skip=via.node_id)
        if route_changed and (link := self._links.by_node.get(node_id)):
            link.wake(now)

    def _accept_pingwave(self, sender: Neighbour, data: bytes, now: float) -> None:
        context = self._context
        wave = routing.decode_pingwave(data)
        if wave.origin == context.identity.node_id or wave.hops > announcement.MAX_HOPS:
            return
        known = context.routes.get(wave.origin, now)
        is_repeat = (wave.origin, wave.sequence) in self._seen_pingwaves
        # A repeat may have gone round a loop, so it may refresh a route but not create one.
        if wave.origin != sender.node_id and not (is_repeat and known is None):
            route = Route(sender.node_id, max(2, wave.hops + 1), now + PINGWAVE_ROUTE_SECS)
            announced = context.directory.get(wave.origin, now) is not None
            if context.routes.learn(wave.origin, route, now, announced=announced) and known is None:
                self._sender.queue_updates([wave.origin], skip=sender.node_id)
        if is_repeat:
            return
        self._seen_pingwaves[wave.origin, wave.sequence] = None
        if len(self._seen_pingwaves) > REMEMBERED_PINGWAVES:
            del self._seen_pingwaves[next(iter(self._seen_pingwaves))]
        best = context.routes.get(wave.origin, now)
        if best and wave.ttl and self._relay.bytes_per_sec:
            forwarded = routing.forwarded_pingwave(data, wave)
            for neighbour in self._sender.neighbours.values():
                if neighbour.node_id not in (sender.node_id, best.via, wave.origin):
                    self._sender.send_pingwave(neighbour, forwarded)
