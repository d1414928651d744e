"""The two datagrams with which a node that has no mesh key redeems a single-use invitation.

    request = "TJQ1", the joiner's temporary X25519 key, nonce, box(JoinRequest)
    reply   = "TJR1", nonce, box(Welcome or Rejection)

A box is libsodium's `crypto_box` between the temporary key and the inviter's Noise key, which the
invitation holds. So only the inviter can read the ticket or answer, and only the joiner can read
the answer. Replaying a request gains nothing, and a reply is always shorter than its request.
"""

import hmac
import struct
from typing import Annotated, Literal, Self

from attrs import field, frozen
from blake3 import blake3
from msgspec import Meta, Struct
from nacl.exceptions import CryptoError
from nacl.public import Box, PrivateKey, PublicKey

from tallynode.wire.errors import Malformed
from tallynode.wire.identity import KEY_BYTES, Identity, node_id_of, verify
from tallynode.wire.members.roster import Key, Member, Name, Unsigned, fingerprint
from tallynode.wire.msgpack_codec import dump, load

REQUEST_MAGIC = b"TJQ1"
REPLY_MAGIC = b"TJR1"
MAX_DATAGRAM_BYTES = 1024
NONCE_BYTES = Box.NONCE_SIZE
TICKET_ID_BYTES = 16

_TICKET = struct.Struct(">16sQ8s16s")
TICKET_BYTES = _TICKET.size
_MAC_BYTES = 16
_MAC_CONTEXT = "tallynode invitation ticket v1"
_DOMAIN = b"tally.join.v1\0"  # No other message that the identity key signs has this prefix.


@frozen
class Ticket:
    """The secret of a single-use invitation.

    The inviter recognizes its own ticket by the MAC, so the inviter stores a ticket only once the
    ticket is used. A ticket names the mesh key by its fingerprint, so a rotation cancels tickets.
    """

    id: bytes
    expires_at: int  # In Unix seconds.
    key_fingerprint: bytes
    mac: bytes = field(repr=False)

    @classmethod
    def issue(cls, inviter: Identity, mesh_key: bytes, ticket_id: bytes, expires_at: int) -> Self:
        fields = ticket_id, expires_at, fingerprint(mesh_key)
        return cls(*fields, _mac(inviter, *fields))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(*_TICKET.unpack(data))

    def encode(self) -> bytes:
        return _TICKET.pack(self.id, self.expires_at, self.key_fingerprint, self.mac)

    def is_from(self, inviter: Identity) -> bool:
        expected = _mac(inviter, self.id, self.expires_at, self.key_fingerprint)
        return hmac.compare_digest(self.mac, expected)


def _mac(inviter: Identity, ticket_id: bytes, expires_at: int, key_fingerprint: bytes) -> bytes:
    key = blake3(inviter.noise_secret, derive_key_context=_MAC_CONTEXT).digest()
    fields = _TICKET.pack(ticket_id, expires_at, key_fingerprint, b"")
    return blake3(fields, key=key).digest(_MAC_BYTES)


class JoinRequest(Struct, frozen=True):
    """The ticket, and the identity that is to be admitted. That identity signs the request."""

    ticket: Annotated[bytes, Meta(min_length=TICKET_BYTES, max_length=TICKET_BYTES)]
    entity: Key
    name: Name
    signature: bytes


class Welcome(Struct, frozen=True, tag="welcome"):
    """The mesh key, the owner's node id, and whether the joiner is on the owner's roster."""

    key: Key
    owner: Unsigned | None
    is_member: bool

    def __repr__(self) -> str:
        return f"Welcome(owner={self.owner}, is_member={self.is_member})"


class Rejection(Struct, frozen=True, tag="rejection"):
    """Why the inviter does not honour a ticket of its own."""

    reason: Literal["expired", "used", "cancelled", "removed", "full", "unsaved"]


class _Reply(Struct, frozen=True):
    answer: Welcome | Rejection


def _signed(inviter_key: bytes, temporary_key: bytes, ticket: bytes, name: str) -> bytes:
    return _DOMAIN + inviter_key + temporary_key + ticket + name.encode()


def _box(secret: bytes, public: bytes) -> Box:
    try:
        return Box(PrivateKey(secret), PublicKey(public))
    except CryptoError:
        raise Malformed("a join's key is not a usable X25519 point") from None


def _decrypt(box: Box, data: bytes) -> bytes:
    try:
        return box.decrypt(data)
    except CryptoError:
        raise Malformed("a join message is not for this key") from None


class Joiner:
    """The joiner's end. `request` may be sent any number of times. Raises Malformed."""

    def __init__(
        self,
        identity: Identity,
        name: str,
        ticket: Ticket,
        inviter_key: bytes,
        secret: bytes,
        nonce: bytes,
    ) -> None:
        self._box = _box(secret, inviter_key)
        temporary_key, encoded = bytes(PrivateKey(secret).public_key), ticket.encode()
        signature = identity.sign(_signed(inviter_key, temporary_key, encoded, name))
        body = dump(JoinRequest(encoded, identity.entity_id, name, signature))
        self.request = REQUEST_MAGIC + temporary_key + self._box.encrypt(body, nonce)

    def read_reply(self, datagram: bytes) -> Welcome | Rejection:
        if not datagram.startswith(REPLY_MAGIC):
            raise Malformed("this is not the reply to a join")
        return load(_decrypt(self._box, datagram[len(REPLY_MAGIC) :]), _Reply).answer


@frozen
class Applicant:
    """The inviter's end: a node that has shown one of our tickets, and signed for its identity."""

    member: Member
    ticket: Ticket
    _box: Box = field(repr=False, alias="box")

    def reply(self, answer: Welcome | Rejection, nonce: bytes) -> bytes:
        return REPLY_MAGIC + self._box.encrypt(dump(_Reply(answer)), nonce)


def read_request(inviter: Identity, datagram: bytes) -> Applicant:
    """Decrypt and verify a request, or raise Malformed. Such a request is not answered."""
    if len(datagram) > MAX_DATAGRAM_BYTES or not datagram.startswith(REQUEST_MAGIC):
        raise Malformed("this is not a request to join")
    rest = datagram[len(REQUEST_MAGIC) :]
    temporary_key = rest[:KEY_BYTES]
    box = _box(inviter.noise_secret, temporary_key)
    request = load(_decrypt(box, rest[KEY_BYTES:]), JoinRequest)
    ticket = Ticket.decode(request.ticket)
    if not ticket.is_from(inviter):
        raise Malformed("a ticket was not issued by this node")
    signed = _signed(inviter.noise_public, temporary_key, request.ticket, request.name)
    if not verify(request.entity, signed, request.signature):
        raise Malformed("a request to join is not signed by the identity that it names")
    return Applicant(Member(node_id_of(request.entity), request.name, request.entity), ticket, box)
