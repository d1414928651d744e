"""The header with which a member proves, for one call to one provider, who is calling."""

import struct
from collections import Counter
from heapq import heappop, heappush

from attrs import evolve, frozen
from blake3 import blake3

from tallynode.wire.errors import Malformed
from tallynode.wire.identity import SIGNATURE_BYTES, Identity, node_id_of, verify
from tallynode.wire.organisation import credentials, leb128
from tallynode.wire.organisation.authority import Authority
from tallynode.wire.organisation.credentials import (
    DISPATCHER_BYTES,
    MEMBERSHIP_BYTES,
    DispatcherGrant,
    Membership,
    capability_of,
    derive,
)
from tallynode.wire.rpc import frames
from tallynode.wire.rpc.frames import RequestFrame, Response

# Fixed by Net.
HEADER = "net-org-admission"
DENIED = Response(frames.ADMISSION_DENIED, b"\x00")
UNAVAILABLE = Response(frames.ADMISSION_DENIED, b"\x02")  # The caller may try again later.
MAX_LIFE_SECS = 30
_NO_GRANT_BETWEEN_ORGANISATIONS = b"\x00"
_U64 = struct.Struct("<Q")

# Chosen by us. Net accepts a proof of this life if our clock is at most 10 s ahead of its own, and
# we allow a caller's clock as much.
LIFE_SECS = 20
CLOCK_SKEW_SECS = 10
MAX_REMEMBERED_CALLS = 1 << 17
MAX_REMEMBERED_CALLS_PER_MEMBER = 1 << 15


class NotAdmitted(Malformed):
    """A call's proof is not valid. The message is for our log, since the caller is told nothing."""


@frozen
class CallProof:
    """The contents of the header. The credentials' signatures are checked, but not the call's."""

    membership: Membership
    grant: DispatcherGrant
    expires_ns: int
    signature: bytes


def _with_length(data: bytes) -> bytes:
    return leb128.encode(len(data)) + data


def encode(proof: CallProof) -> bytes:
    return b"".join(
        (
            _with_length(proof.membership.encoded),
            _with_length(proof.grant.encoded),
            _NO_GRANT_BETWEEN_ORGANISATIONS,
            leb128.encode(proof.expires_ns),
            _with_length(proof.signature),
        )
    )


def _read_field(header: bytes, at: int, size: int) -> tuple[bytes, int]:
    stated, at = leb128.decode(header, at)
    if stated != size or len(header) < at + size:
        raise Malformed("a field of the proof has the wrong length")
    return header[at : at + size], at + size


def decode(header: bytes) -> CallProof:
    membership, at = _read_field(header, 0, MEMBERSHIP_BYTES)
    grant, at = _read_field(header, at, DISPATCHER_BYTES)
    if header[at : at + 1] != _NO_GRANT_BETWEEN_ORGANISATIONS:
        raise Malformed("the proof has a grant between organisations, which is not supported")
    expires_ns, at = leb128.decode(header, at + 1)
    signature, at = _read_field(header, at, SIGNATURE_BYTES)
    if at != len(header):
        raise Malformed("the proof has bytes after its end")
    return CallProof(
        credentials.read_membership(membership),
        credentials.read_dispatcher_grant(grant),
        expires_ns,
        signature,
    )


def _signed_digest(proof: CallProof, provider: bytes, request: RequestFrame) -> bytes:
    """Return what the caller signs. `request` is without the proof's header."""
    membership = proof.membership
    parts = (
        *(membership.organisation, membership.member, membership.organisation, provider),
        _U64.pack(request.call_id),
        capability_of(request.service),
        _U64.pack(proof.expires_ns),
        blake3(membership.encoded).digest(),
        blake3(proof.grant.encoded).digest(),
        bytes(32),  # The hash of a grant between organisations would be here.
        derive("net-org-rpc-request-v1", frames.encode_request_content(request)),
    )
    return derive("net-org-call-v1", b"".join(parts))


def signed(
    identity: Identity,
    membership: Membership,
    grant: DispatcherGrant,
    provider: bytes,
    now_ns: int,
    request: RequestFrame,
) -> RequestFrame:
    """Return the request with a proof for the provider that has this entity id."""
    proof = CallProof(membership, grant, now_ns + LIFE_SECS * 10**9, b"")
    proof = evolve(proof, signature=identity.sign(_signed_digest(proof, provider, request)))
    return evolve(request, headers=(*request.headers, (HEADER, encode(proof))))


def check(authority: Authority, peer: int, request: RequestFrame, now_ns: int) -> CallProof | None:
    """Return the valid proof of a request from `peer`, or None if the request has no proof.

    Raises Malformed for any other proof. A replay is not detected here.
    """
    headers = [value for name, value in request.headers if name == HEADER]
    if not headers:
        return None
    if len(headers) > 1:
        raise NotAdmitted("the call has several proofs")
    proof = decode(headers[0])
    membership, grant = proof.membership, proof.grant
    if node_id_of(membership.member) != peer or grant.member != membership.member:
        raise NotAdmitted("the credentials are those of another node")
    if fault := authority.membership_fault(membership, now_ns) or authority.grant_fault(
        grant, now_ns
    ):
        raise NotAdmitted(fault)
    if grant.capability not in (None, capability_of(request.service)):
        raise NotAdmitted("the dispatcher grant is for another RPC service")
    longest_secs = MAX_LIFE_SECS + max(CLOCK_SKEW_SECS, authority.skew_secs)
    if not now_ns < proof.expires_ns <= now_ns + longest_secs * 10**9:
        raise NotAdmitted("the proof has expired or is dated ahead; are both clocks right?")
    others = tuple(header for header in request.headers if header[0] != HEADER)
    digest = _signed_digest(proof, authority.membership.member, evolve(request, headers=others))
    if not verify(membership.member, digest, proof.signature):
        raise NotAdmitted("the signature is not for this call")
    return proof


class TooManyCalls(Exception):
    """A call cannot be remembered, so a replay of that call could not be detected."""


class SeenCalls:
    """The calls that were admitted, for as long as their proofs could be replayed."""

    def __init__(self) -> None:
        self._calls: set[tuple[int, int]] = set()
        self._by_expiry: list[tuple[int, int, int]] = []  # This is a heap.
        self._count_by_peer: Counter[int] = Counter()

    def add(self, peer: int, call_id: int, expires_ns: int, now_ns: int) -> None:
        """Remember a call. Raises NotAdmitted if the call is a replay, or TooManyCalls."""
        while self._by_expiry and self._by_expiry[0][0] <= now_ns:
            _, old_peer, old_call_id = heappop(self._by_expiry)
            self._calls.remove((old_peer, old_call_id))
            self._count_by_peer[old_peer] -= 1
            if not self._count_by_peer[old_peer]:
                del self._count_by_peer[old_peer]
        if (peer, call_id) in self._calls:
            raise NotAdmitted("the call is a replay")
        if (
            len(self._calls) >= MAX_REMEMBERED_CALLS
            or self._count_by_peer[peer] >= MAX_REMEMBERED_CALLS_PER_MEMBER
        ):
            raise TooManyCalls
        self._calls.add((peer, call_id))
        self._count_by_peer[peer] += 1
        heappush(self._by_expiry, (expires_ns, peer, call_id))
