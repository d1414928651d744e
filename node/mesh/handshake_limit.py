"""How many handshake messages we read in a second, and from whom."""

from collections import Counter

from tallynode.node.mesh.transport import Address
from tallynode.wire.transport.packet import Dropped, Envelope

PER_SEC = 500
PER_SEC_KNOWN = 500  # Besides those: replies to our dials, and what comes from our neighbours.
PER_SEC_PER_HOST = 100
PER_SEC_PER_SOURCE = 20  # An address and port; through a relay, also the routing id.


class HandshakeLimit:
    def __init__(self) -> None:
        self._second = 0
        self._counts: Counter[object] = Counter()

    def spend(self, source: Address, envelope: Envelope | None, now: float, *, known: bool) -> None:
        if int(now) != self._second:
            self._second = int(now)
            self._counts.clear()
        sender = envelope.source if known and envelope and envelope.hops else None
        limits = (
            (known, PER_SEC_KNOWN if known else PER_SEC),
            ((known, source[0]), PER_SEC_PER_HOST),
            ((*source, sender), PER_SEC_PER_SOURCE),
        )
        if any(self._counts[key] >= limit for key, limit in limits):
            raise Dropped("dropped_handshake_limit")
        self._counts.update(key for key, _ in limits)
