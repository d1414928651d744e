"""Builds and signs this node's announcement, which tells the mesh what the node serves."""

import math
from collections.abc import Callable, Mapping

from tallynode.config.model import HostPort, OrganisationSettings
from tallynode.wire.identity import Identity
from tallynode.wire.organisation import private_announcement
from tallynode.wire.transport import announcement
from tallynode.wire.transport.routing import ip_of

MIN_RENEW_SECS = 1.0


def _dialable(address: HostPort | None) -> HostPort | None:
    """Return the address, or None if its host or port is a wildcard that others cannot dial."""
    if address and (not address.port or ((ip := ip_of(address.host)) and ip.is_unspecified)):
        return None
    return address


class Announcer:
    """Holds the contents of our announcement, and calls `on_change` when the contents change."""

    def __init__(
        self,
        identity: Identity,
        address: HostPort | None,
        now_ns: Callable[[], int],
        random: Callable[[int], bytes],
        on_change: Callable[[], None],
    ) -> None:
        self.version = 0
        self.signed_at = -math.inf
        # Our private announcement, which `body` renews too. It is empty outside an organisation.
        self.private_event = b""
        self.configured_address = _dialable(address)
        self._observed_address: HostPort | None = None  # Where a neighbour sees us.
        self._nat_tag: str | None = None
        self._identity = identity
        self._now_ns = now_ns
        self._random = random
        self._on_change = on_change
        self._organisation: OrganisationSettings | None = None
        self._private_tags: set[str] = set()
        self._tags = {announcement.SEALS_TAG}
        self._metadata: dict[str, str] = {}
        self._name: str | None = None
        self._partial = False
        self._body = b""

    def start(self, epoch: int) -> None:
        """Choose a first version above every version of an earlier run.

        Other nodes ignore an announcement whose version is not above the last that they saw. If
        the journal could not record an epoch (it is 0), the clock takes the epoch's place.
        """
        self.version = epoch << 32 or min((max(0, self._now_ns()) << 32) // 10**9, 2**64 - 2**56)

    def add_tag(self, tag: str) -> None:
        self._tags.add(tag)
        self._changed()

    def add_private_tag(self, tag: str) -> None:
        """Announce a tag to our organisation, and publicly unless we sell only to members."""
        self._private_tags.add(tag)
        self._changed()

    def set_organisation(self, settings: OrganisationSettings | None) -> None:
        if settings != self._organisation:
            self._organisation = settings
            self._changed()

    def set_metadata(self, metadata: Mapping[str, str]) -> list[str]:
        """Replace the metadata. Return the keys that are left out for lack of room."""
        kept = announcement.metadata_that_fits(metadata)
        left_out = [key for key in metadata if key not in kept]
        if (kept, bool(left_out)) != (self._metadata, self._partial):
            self._metadata, self._partial = kept, bool(left_out)
            self._changed()
        return left_out

    def set_name(self, name: str | None) -> None:
        if name != self._name:
            self._name = name
            self._changed()

    def set_configured_address(self, address: HostPort | None) -> None:
        address = _dialable(address)
        if address != self.configured_address:
            self.configured_address = address
            self._changed()

    def set_observed_address(self, address: HostPort, nat_tag: str | None) -> None:
        """Set what is announced while there is no configured address."""
        if (address, nat_tag) != (self._observed_address, self._nat_tag):
            self._observed_address, self._nat_tag = address, nat_tag
            if self.configured_address is None:
                self._changed()

    def body(self, now: float, max_age: float = MIN_RENEW_SECS) -> bytes:
        """Return the signed announcement. A change, or an age of `max_age`, makes a new version."""
        if now >= self.signed_at + max_age:
            self.version += 1
            self.signed_at = now
            self._body, self.private_event = self._sign(), self._sign_private()
        return self._body

    def _changed(self) -> None:
        self.signed_at = -math.inf
        self._on_change()

    def _sign_private(self) -> bytes:
        if self._organisation is None or not self._private_tags:
            return b""
        envelope = private_announcement.encode(
            self._identity,
            self._organisation.authority,
            self._private_tags,
            self.version,
            self._random(private_announcement.NONCE_BYTES),
            self._now_ns(),
        )
        return private_announcement.as_event(envelope, hops=0)

    def _sign(self) -> bytes:
        identity, numeric = self._identity, None
        # The metadata describes the catalog, so members must ask for a catalog that is private.
        is_private = self._organisation is not None and self._organisation.sells_only_to_members
        metadata = {} if is_private else dict(self._metadata)
        if self._name is not None:
            metadata[announcement.NAME_KEY] = self._name
        if address := self.configured_address or self._observed_address:
            numeric = announcement.socket_address(address.host, address.port)
            if numeric is None:
                metadata[announcement.ADDRESS_KEY] = str(address)
        tags = self._tags if is_private else self._tags | self._private_tags
        if self._partial or is_private:
            tags = tags | {announcement.PARTIAL_TAG}
        if self._nat_tag and self.configured_address is None:
            tags = tags | {self._nat_tag}
        return announcement.encode(
            identity,
            self.version,
            max(0, self._now_ns()),
            tags,
            metadata,
            reflex_addr=numeric,
            noise_pubkey=list(identity.noise_public),
        )
