"""What peers tell us of themselves and of others: announcements, pingwaves and withdrawals."""

from tallynode.config.model import HostPort
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.gossip.send import Gossip
from tallynode.node.mesh.link.connection import Connection
from tallynode.node.mesh.link.link import Link
from tallynode.node.mesh.link.links import Links
from tallynode.node.mesh.neighbour import Neighbour
from tallynode.node.mesh.relay import Relay
from tallynode.node.mesh.udp import Address
from tallynode.wire.errors import Malformed
from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.transport import announcement, packet, routing
from tallynode.wire.transport.announcement import Announcement
from tallynode.wire.transport.packet import Dropped
from tallynode.wire.transport.routes import Route
from tallynode.wire.trust import Trust

ANNOUNCED_ROUTE_SECS = 200.0  # Net announces every 150 s.
PINGWAVE_ROUTE_SECS = 90.0
CHECKS_PER_SEC = 1000  # Of forwarded announcements from all peers, and as many of their own.
CHECKS_AT_ONCE = 4096
REMEMBERED_PINGWAVES = 8192

_FORWARDED = b'"hop_count"'


def _read(event: bytes) -> tuple[Announcement, int]:
    try:
        return announcement.read(event)
    except Malformed:
        raise Dropped("dropped_bad_announcement") from None


def _is_local(address: Address) -> bool:
    ip = routing.ip_of(address[0])
    return ip is not None and ip.is_loopback


class Hearsay:
    def __init__(self, context: MeshContext, links: Links, gossip: Gossip, relay: Relay) -> None:
        self._context = context
        self._links = links
        self._gossip = gossip
        self._relay = relay
        self._checks = RateLimiter(CHECKS_PER_SEC, CHECKS_AT_ONCE)
        self._own_checks = RateLimiter(CHECKS_PER_SEC, CHECKS_AT_ONCE)
        self._waves: dict[tuple[int, int], None] = {}
        self._observer: tuple[int, tuple[bool, bool]] | None = None  # And how good a witness.

    def announcement(self, link: Link, connection: Connection, event: bytes, now: float) -> None:
        """In Net's form."""
        if event == connection.introduction:
            return
        if _FORWARDED in event:  # Only a guess, of which limit its reading counts against.
            self._spend_check(self._neighbour(connection, now), now)
        else:
            self._spend_own_check(connection, now)
        said, hops = _read(event)
        if not hops:
            self._introduce(link, connection, said, now, now)
            connection.introduction = event
        elif said.node_id != self._context.identity.node_id:
            neighbour = self._neighbour(connection, now)
            born_at = now - said.age_secs(self._context.now_ns())
            is_news = self._store(said, connection, born_at, now)
            self._learn(said.node_id, neighbour, hops, is_news, now)

    def offer(self, link: Link, connection: Connection, event: bytes, now: float) -> None:
        """In the form that tallynodes use."""
        offer = routing.decode_offer(event)
        born_at = now - offer.age_ms / 1000
        if not offer.hops:
            self._spend_own_check(connection, now)
            self._introduce(link, connection, _read(offer.body)[0], born_at, now)
            connection.introduction = offer.body
            return
        neighbour = self._neighbour(connection, now)
        if offer.node_id == self._context.identity.node_id:
            return
        held, is_news = self._context.directory.get(offer.node_id, now), False
        if held is None or held.said.version != offer.version:
            self._spend_check(neighbour, now)
            said, _ = _read(offer.body)
            if said.node_id != offer.node_id:
                raise Dropped("dropped_bad_announcement")
            is_news = self._store(said, connection, born_at, now)
        if neighbour.is_in_order(offer.node_id, offer.sequence):
            self._learn(offer.node_id, neighbour, offer.hops, is_news, now)

    def withdrawal(self, _: Link, connection: Connection, event: bytes, now: float) -> None:
        neighbour = self._neighbour(connection, now)
        node_id, sequence = routing.decode_withdrawal(event)
        if node_id == neighbour.node_id or not neighbour.is_in_order(node_id, sequence):
            return
        if self._context.routes.withdraw(node_id, neighbour.node_id):
            self._gossip.spread([node_id], but=neighbour.node_id)
        elif self._context.routes.get(node_id, now):
            self._gossip.offer_later(neighbour, [node_id], now)

    def bare_pingwave(self, data: bytes, source: Address, now: float) -> None:
        """Anyone can forge one, so it counts only from the address of a Net neighbour."""
        neighbour = self._gossip.neighbours.get(self._context.neighbour_at.get(source, -1))
        if neighbour is None or neighbour.connection.sealed:
            raise Dropped("ignored_pingwave")
        neighbour.spend_message(now)
        self._pingwave(neighbour, data, now)

    def pingwave(self, _: Link, connection: Connection, event: bytes, now: float) -> None:
        self._pingwave(self._neighbour(connection, now), event, now)

    def reflex(self, link: Link, connection: Connection, event: bytes, now: float) -> None:
        """A question, where we see the peer, or the answer to ours."""
        self._neighbour(connection, now)
        if not event:
            if answer := routing.encode_address(*connection.address):
                connection.tell(packet.REFLEX, answer)
            return
        seen = routing.decode_address(event)
        observer, merit = self._observer, (not _is_local(seen), link.peer is not None)
        if self._context.announcer.given is None and (
            observer is None
            or observer[0] == link.node_id
            or observer[0] not in self._gossip.neighbours
            or merit > observer[1]
        ):
            self._observer = link.node_id, merit
            self._context.announcer.observe(HostPort(*seen))

    def _neighbour(self, connection: Connection, now: float) -> Neighbour:
        """Only a neighbour may speak of others, and not on a session of lower standing."""
        if link := self._links.by_node.get(connection.node_id):
            link.publish()  # It may just have come back.
        neighbour = self._gossip.neighbours.get(connection.node_id)
        if neighbour is None or connection.standing < neighbour.connection.standing:
            raise Dropped("ignored_hearsay")
        neighbour.spend_message(now)
        return neighbour

    def _spend_check(self, neighbour: Neighbour, now: float) -> None:
        if not (neighbour.checks.allows(now) and self._checks.allows(now)):
            raise Dropped("dropped_gossip_limit")

    def _spend_own_check(self, connection: Connection, now: float) -> None:
        """A session's first is as rare as handshakes, and others' excess must not bar it."""
        connection.credentials.spend_check(now)
        if connection.introduction and not self._own_checks.allows(now):
            raise Dropped("dropped_gossip_limit")

    def _introduce(
        self, link: Link, connection: Connection, said: Announcement, born_at: float, now: float
    ) -> None:
        if said.node_id != link.node_id:
            raise Dropped("dropped_bad_announcement")
        connection.credentials.establish(Trust.ANNOUNCED, said.entity_id)
        connection.tags = said.tags
        is_live = connection.sealed and not connection.introduction and connection is link.current
        is_news = self._store(said, connection, born_at, now, is_live=is_live)
        link.identified(connection, now)
        if is_news:  # Also from a relayed peer: the copy that a neighbour brings will be no news.
            self._gossip.spread([link.node_id])

    def _store(
        self,
        said: Announcement,
        bearer: Connection,
        born_at: float,
        now: float,
        *,
        is_live: bool = False,
    ) -> bool:
        is_local = _is_local(bearer.address)
        directory = self._context.directory
        if not directory.add(said, bearer.node_id, born_at, now, live=is_live, local=is_local):
            return False
        if link := self._links.by_node.get(said.node_id):
            link.raise_floor(now)
            link.wake(now)
        return True

    def _learn(self, node_id: int, via: Neighbour, hops: int, is_news: bool, now: float) -> None:
        if node_id == via.node_id:
            is_new_way = False
        elif hops > announcement.MAX_HOPS:
            is_new_way = self._context.routes.withdraw(node_id, via.node_id)
        else:
            route = Route(via.node_id, hops + 1, now + ANNOUNCED_ROUTE_SECS)
            is_new_way = self._context.routes.learn(node_id, route, now, announced=True)
        if is_news or is_new_way:
            self._gossip.spread([node_id], but=via.node_id)
        if is_new_way and (link := self._links.by_node.get(node_id)):
            link.wake(now)

    def _pingwave(self, sender: Neighbour, data: bytes, now: float) -> None:
        context = self._context
        wave = routing.decode_pingwave(data)
        if wave.origin == context.identity.node_id or wave.hops > announcement.MAX_HOPS:
            return
        held = context.routes.get(wave.origin, now)
        is_repeat = wave[:2] in self._waves
        # A repeat may have gone round a loop, so it only keeps alive what we have.
        if wave.origin != sender.node_id and not (is_repeat and held is None):
            route = Route(sender.node_id, max(2, wave.hops + 1), now + PINGWAVE_ROUTE_SECS)
            announced = context.directory.get(wave.origin, now) is not None
            if context.routes.learn(wave.origin, route, now, announced=announced) and held is None:
                self._gossip.spread([wave.origin], but=sender.node_id)
        if is_repeat:
            return
        self._waves[wave.origin, wave.sequence] = None
        if len(self._waves) > REMEMBERED_PINGWAVES:
            del self._waves[next(iter(self._waves))]
        way = context.routes.get(wave.origin, now)
        if way and wave.ttl and self._relay.bytes_per_sec:
            onward = routing.pingwave_passed_on(data, wave)
            for neighbour in self._gossip.neighbours.values():
                if neighbour.node_id not in (sender.node_id, way.via, wave.origin):
                    self._gossip.send_pingwave(neighbour, onward)
