"""Carrying packets between other nodes. Only their routing header is read."""

from tallynode.node.mesh.context import Context
from tallynode.node.mesh.transport import Address
from tallynode.wire.transport import packet
from tallynode.wire.transport.budget import Rate
from tallynode.wire.transport.packet import Dropped, Envelope

NEIGHBOUR_SHARE = 0.5  # So that one neighbour cannot crowd out the others.
MIN_COST_BYTES = 512  # A small datagram takes as much work as one of this size.
_LARGEST = packet.ENVELOPE_BYTES + packet.MAX_PACKET_BYTES


def _rate(bytes_per_sec: float) -> Rate:
    return Rate(bytes_per_sec, max(bytes_per_sec / 4, _LARGEST))


class Relay:
    def __init__(self, context: Context) -> None:
        self.bytes_per_sec = 0
        self._context = context
        self._total = _rate(0)
        self._shares: dict[int, Rate] = {}

    def set_rate(self, bytes_per_sec: int) -> None:
        if bytes_per_sec != self.bytes_per_sec:
            self.bytes_per_sec = bytes_per_sec
            self._total = _rate(bytes_per_sec)
            self._shares.clear()

    def forget(self, neighbour: int) -> None:
        self._shares.pop(neighbour, None)

    def forward(self, datagram: bytes, envelope: Envelope, source: Address, now: float) -> None:
        context = self._context
        sender = context.neighbour_at.get(source)
        if sender is None or not self.bytes_per_sec:
            raise Dropped("dropped_relayed")
        next_hop = context.next_hop(envelope.destination, now)
        if next_hop is None or next_hop == source or not envelope.ttl:
            raise Dropped("dropped_no_route")
        share = self._shares.get(sender)
        if share is None:
            share = self._shares[sender] = _rate(self.bytes_per_sec * NEIGHBOUR_SHARE)
        cost = max(len(datagram), MIN_COST_BYTES)
        if not (share.allows(now, cost) and self._total.allows(now, cost)):
            raise Dropped("dropped_relay_limit")
        context.transport.send(packet.passed_on(datagram, envelope), next_hop)
        context.counters["relayed_packets"] += 1
        context.counters["relayed_bytes"] += len(datagram)
