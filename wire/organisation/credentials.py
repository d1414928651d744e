"""What an organisation signs: membership certificates, dispatcher grants and revocations.

Each is a body that begins with the organisation's key, followed by that key's signature.
"""

import struct
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Self

from attrs import Factory, field, frozen
from blake3 import blake3

from tallynode.wire.errors import Malformed
from tallynode.wire.identity import KEY_BYTES, SIGNATURE_BYTES, verify
from tallynode.wire.transport.announcement import service_tag

# All fixed by Net.
MEMBERSHIP_DOMAIN = b"net-org-cert-v1"
DISPATCHER_DOMAIN = b"net-org-dispatcher-grant-v1"
FLOORS_DOMAIN = b"net-org-floors-v1"
REVOKED_GRANTS_DOMAIN = b"net-org-grant-revocation-v1"
MAX_MEMBERSHIP_SECS = 2 * 366 * 86400
MAX_GRANT_SECS = 30 * 86400
MAX_FLOORS = 65_536
MAX_REVOKED_GRANTS = 4096
_MEMBERSHIP = struct.Struct("<32s32sQQI8x")
_DISPATCHER = struct.Struct("<32s32sB32sQQ8x")
_BUNDLE_HEAD = struct.Struct("<32s8xI")
_FLOOR = struct.Struct("<32sI")
_REVOKED_GRANT = struct.Struct("<B32s8x")
_ONE_CAPABILITY, _ANY_CAPABILITY = 1, 2
_DISPATCHER_KIND = 2
MEMBERSHIP_BYTES = _MEMBERSHIP.size + SIGNATURE_BYTES
DISPATCHER_BYTES = _DISPATCHER.size + SIGNATURE_BYTES

# Chosen by us. A member sends the same credentials with every call, so each is verified once.
_REMEMBERED_CREDENTIALS = 4096


def derive(context: str, material: bytes) -> bytes:
    return blake3(material, derive_key_context=context).digest()


def capability_of(service: str) -> bytes:
    """Return the id by which grants and proofs name an RPC service."""
    return derive("net-org-capability-v1", service_tag(service).encode())


@frozen
class Membership:
    """A certificate that an entity belongs to an organisation. The times are in Unix seconds."""

    organisation: bytes
    member: bytes
    not_before: int
    not_after: int
    generation: int
    encoded: bytes = field(repr=False)


@frozen
class DispatcherGrant:
    """An organisation's permission for a member to make calls in the organisation's name."""

    organisation: bytes
    member: bytes
    not_before: int
    not_after: int
    capability: bytes | None  # None permits every RPC service.
    id: bytes
    encoded: bytes = field(repr=False)


@frozen
class Revocations:
    """What one organisation has revoked."""

    # A member's floor is the lowest generation of its certificates that is still valid.
    floors: Mapping[bytes, int] = Factory(dict)
    grant_ids: frozenset[bytes] = frozenset()

    def merged(self, other: Self) -> Self:
        """Return what either has revoked. A floor never falls, so the order does not matter."""
        floors = dict(self.floors)
        for member, floor in other.floors.items():
            floors[member] = max(floor, floors.get(member, 0))
        return type(self)(floors, self.grant_ids | other.grant_ids)

    def revokes(self, member: bytes, generation: int) -> bool:
        return generation < self.floors.get(member, 0)


def _is_signed(domain: bytes, data: bytes) -> bool:
    return verify(data[:KEY_BYTES], domain + data[:-SIGNATURE_BYTES], data[-SIGNATURE_BYTES:])


def _require_lifetime(not_before: int, not_after: int, max_secs: int) -> None:
    if not 0 < not_after - not_before <= max_secs:
        raise Malformed("a credential's period of validity is empty or too long")


@lru_cache(_REMEMBERED_CREDENTIALS)
def read_membership(data: bytes) -> Membership:
    if len(data) != MEMBERSHIP_BYTES or not _is_signed(MEMBERSHIP_DOMAIN, data):
        raise Malformed("this is not a membership certificate that its organisation has signed")
    organisation, member, not_before, not_after, generation = _MEMBERSHIP.unpack_from(data)
    _require_lifetime(not_before, not_after, MAX_MEMBERSHIP_SECS)
    return Membership(organisation, member, not_before, not_after, generation, data)


@lru_cache(_REMEMBERED_CREDENTIALS)
def read_dispatcher_grant(data: bytes) -> DispatcherGrant:
    if len(data) != DISPATCHER_BYTES or not _is_signed(DISPATCHER_DOMAIN, data):
        raise Malformed("this is not a dispatcher grant that its organisation has signed")
    organisation, member, scope, capability, not_before, not_after = _DISPATCHER.unpack_from(data)
    _require_lifetime(not_before, not_after, MAX_GRANT_SECS)
    if scope not in (_ONE_CAPABILITY, _ANY_CAPABILITY):
        raise Malformed("a dispatcher grant has an unknown scope")
    limited_to = capability if scope == _ONE_CAPABILITY else None
    grant_id = derive("net-org-dispatcher-grant-id-v1", data)
    return DispatcherGrant(organisation, member, not_before, not_after, limited_to, grant_id, data)


def read_bundle(data: bytes, organisation: bytes) -> Revocations:
    """Read a bundle of floors or of revoked grants, which the organisation must have signed."""
    if data[:KEY_BYTES] != organisation:
        raise Malformed("this bundle is not from this node's organisation")
    if _is_signed(FLOORS_DOMAIN, data):
        return Revocations(floors=dict(_FLOOR.iter_unpack(_entries(data, _FLOOR, MAX_FLOORS))))
    if _is_signed(REVOKED_GRANTS_DOMAIN, data):
        grants = _REVOKED_GRANT.iter_unpack(_entries(data, _REVOKED_GRANT, MAX_REVOKED_GRANTS))
        ids = (grant_id for kind, grant_id in grants if kind == _DISPATCHER_KIND)
        return Revocations(grant_ids=frozenset(ids))
    raise Malformed("this is not a bundle of revocations that the organisation has signed")


def _entries(bundle: bytes, entry: struct.Struct, max_count: int) -> bytes:
    body = bundle[:-SIGNATURE_BYTES]
    if len(body) < _BUNDLE_HEAD.size:
        raise Malformed("a bundle is cut short")
    _, count = _BUNDLE_HEAD.unpack_from(body)
    entries = body[_BUNDLE_HEAD.size :]
    if count > max_count or len(entries) != count * entry.size:
        raise Malformed("a bundle has too many entries, or not as many as it states")
    if any(first >= second for first, second in pairwise(entry.iter_unpack(entries))):
        raise Malformed("a bundle's entries are not in ascending order")
    return entries
