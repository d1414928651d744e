"""Forwards packets between other nodes. Only a packet's routing envelope is read."""

from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.links import Links
from tallynode.node.mesh.udp import Address
from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.transport import packet
from tallynode.wire.transport.packet import Dropped, Envelope

NEIGHBOUR_SHARE = 0.5  # One neighbour gets at most this share, so that others still get through.
MIN_COST_BYTES = 512  # Forwarding a smaller datagram takes as much work as one of this size.
_LARGEST_DATAGRAM_BYTES = packet.ENVELOPE_BYTES + packet.MAX_PACKET_BYTES


def _limiter(bytes_per_sec: float) -> RateLimiter:
    return RateLimiter(bytes_per_sec, max(bytes_per_sec / 4, _LARGEST_DATAGRAM_BYTES))


class Relay:
    """Forwards neighbours' packets, up to a number of bytes a second. A rate of 0 forwards none."""

    def __init__(self, context: MeshContext, bytes_per_sec: int) -> None:
        self._context = context
        self.set_rate(bytes_per_sec)

    def set_rate(self, bytes_per_sec: int) -> None:
        self.bytes_per_sec = bytes_per_sec
        self._total = _limiter(bytes_per_sec)
        self._per_neighbour = _limiter(bytes_per_sec * NEIGHBOUR_SHARE)

    def forward(
        self, datagram: bytes, envelope: Envelope, source: Address, links: Links, now: float
    ) -> None:
        context = self._context
        sender = context.neighbour_at.get(source)
        if sender is None or not self.bytes_per_sec:
            raise Dropped("dropped_relayed")
        next_hop = self._next_hop(envelope.destination, source, links, now)
        if next_hop is None or not envelope.ttl:
            raise Dropped("dropped_no_route")
        cost = max(len(datagram), MIN_COST_BYTES)
        within_share = self._per_neighbour.allows(now, sender, cost=cost)
        if not (within_share and self._total.allows(now, cost=cost)):
            raise Dropped("dropped_relay_limit")
        context.transport.send(packet.forwarded(datagram, envelope), next_hop)
        context.counters["relayed_packets"] += 1
        context.counters["relayed_bytes"] += len(datagram)

    def _next_hop(self, node_id: int, source: Address, links: Links, now: float) -> Address | None:
        """Return the first neighbour with a route that still answers, or else the first of all."""
        silent = None
        for route in self._context.routes.candidates(node_id, now):
            neighbour = links.neighbour(route.via)
            if neighbour is None or neighbour.address == source:
                continue
            if route.distance == 1 or neighbour.check_alive(now):
                return neighbour.address
            silent = silent or neighbour.address
        return silent
