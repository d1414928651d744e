"""Our own announcement."""

import math
from collections.abc import Callable, Mapping

from tallynode.config.model import HostPort
from tallynode.wire.identity import Identity
from tallynode.wire.transport import announcement
from tallynode.wire.transport.routing import ip_of

MIN_RENEW_SECS = 1.0


class Announcer:
    def __init__(self, identity: Identity, now_ns: Callable[[], int], *, seals: bool) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.version = 0
        self.signed_at = -math.inf
        self.given: HostPort | None = None  # From the config.
        self._observed: HostPort | None = None  # Where a neighbour sees us.
        self._identity = identity
        self._now_ns = now_ns
        self._seals = seals
        self._tags = {announcement.SEALS_TAG} if seals else set()
        self._metadata: dict[str, str] = {}
        self._partial = False
        self._body = b""

    def begin(self, epoch: int) -> None:
        """Others ignore a version that is not above the last, even one from an earlier run."""
        self.version = epoch << 32 or min((max(0, self._now_ns()) << 32) // 10**9, 2**64 - 2**56)

    def add_tag(self, tag: str) -> None:
        self._tags.add(tag)
        self._changed()

    def set_metadata(self, metadata: Mapping[str, str]) -> list[str]:
        kept = announcement.fitting(metadata)
        left_out = [key for key in metadata if key not in kept]
        if (kept, bool(left_out)) != (self._metadata, self._partial):
            self._metadata, self._partial = kept, bool(left_out)
            self._changed()
        return left_out

    def set_address(self, address: HostPort | None) -> None:
        """One that stands for any address or port is of no use to others."""
        if address and (not address.port or ((ip := ip_of(address.host)) and ip.is_unspecified)):
            address = None
        if address != self.given:
            self.given = address
            self._changed()

    def observe(self, address: HostPort) -> None:
        if address != self._observed:
            self._observed = address
            self._changed()

    def body(self, now: float, max_age: float = MIN_RENEW_SECS) -> bytes:
        """The announcement, in a new version if it has changed or is that old."""
        if now >= self.signed_at + max_age:
            self.version += 1
            self.signed_at = now
            self._body = self._sign()
        return self._body

    def _changed(self) -> None:
        self.signed_at = -math.inf
        self.on_change()

    def _sign(self) -> bytes:
        identity, metadata, numeric = self._identity, dict(self._metadata), None
        if address := self.given or self._observed:
            numeric = announcement.socket_address(address.host, address.port)
            if numeric is None:
                metadata[announcement.ADDRESS_KEY] = str(address)
        return announcement.encode(
            identity,
            self.version,
            max(0, self._now_ns()),
            self._tags | {announcement.PARTIAL_TAG} if self._partial else self._tags,
            metadata,
            reflex_addr=numeric,
            noise_pubkey=list(identity.noise_public) if self._seals else None,
        )
