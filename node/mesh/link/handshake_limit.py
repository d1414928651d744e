"""Limits how many handshake messages are read, since each costs a key agreement."""

from tallynode.node.mesh.udp import Address
from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.transport.packet import Dropped, Envelope

PER_SEC = 500
PER_SEC_PER_HOST = 100
PER_SEC_PER_SOURCE = 20  # A source is an address and port, and behind a relay also a routing id.


class HandshakeLimit:
    """The limits on handshake messages in total, for each host, and for each source.

    A message is `known` if it may answer one of our dials or comes from a neighbour's address.
    Known messages have totals of their own, so that a flood from strangers cannot block them.
    """

    def __init__(self) -> None:
        self._total = RateLimiter(PER_SEC, PER_SEC)
        self._per_host = RateLimiter(PER_SEC_PER_HOST, PER_SEC_PER_HOST)
        self._per_source = RateLimiter(PER_SEC_PER_SOURCE, PER_SEC_PER_SOURCE)

    def spend(self, source: Address, envelope: Envelope | None, now: float, *, known: bool) -> None:
        """Count one message against all three limits, or raise Dropped and count nothing."""
        sender = envelope.source if known and envelope and envelope.hops else None
        limits = (
            (self._total, known),
            (self._per_host, (known, source[0])),
            (self._per_source, (*source, sender)),
        )
        if any(limiter.available(now, key) < 1 for limiter, key in limits):
            raise Dropped("dropped_handshake_limit")
        for limiter, key in limits:
            limiter.allows(now, key)
