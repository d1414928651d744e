"""An announcement whose tags only the members of an organisation can read.

The envelope is signed and public, so any node can check an announcement and pass it on. The
envelope shows that its author is a member, but not what the author serves.
"""

import struct
from collections.abc import Collection

from attrs import field, frozen
from nacl.bindings import (
    crypto_aead_xchacha20poly1305_ietf_decrypt,
    crypto_aead_xchacha20poly1305_ietf_encrypt,
)
from nacl.exceptions import CryptoError

from tallynode.wire.errors import Malformed
from tallynode.wire.identity import SIGNATURE_BYTES, Identity, verify
from tallynode.wire.organisation import credentials, leb128
from tallynode.wire.organisation.authority import Authority
from tallynode.wire.organisation.credentials import Membership
from tallynode.wire.transport.announcement import MAX_BYTES, TTL_SECS

# All fixed by Net.
NONCE_BYTES = 24
_VERSION = 1
_DOMAIN = b"net-org-scoped-ann-v1"
_OWN_ORGANISATION = bytes(32)  # In this place, an announcement for a partner names its grant.
_PADDING_BYTES = 256
_TAG_BYTES = 16
# The version, the author, the organisation, the author's certificate, the audience's handle, the
# grant, the generation, the expiry, the nonce and the length of the ciphertext.
_HEAD = struct.Struct("<B32s32s156s32s32sQQ24sH")
_ASSOCIATED = struct.Struct("<32s32s32s32sQQ")
_LENGTH = struct.Struct("<H")


@frozen
class PrivateAnnouncement:
    """An envelope that its author has signed, with a certificate that the organisation has."""

    membership: Membership
    handle: bytes
    generation: int
    expires: int  # In Unix seconds.
    nonce: bytes
    ciphertext: bytes = field(repr=False)
    envelope: bytes = field(repr=False)  # The signed form, for forwarding.

    def replaces(self, known: "PrivateAnnouncement") -> bool:
        """Net's generations start again with each process, so the expiry decides first."""
        return (self.expires, self.generation) > (known.expires, known.generation)


def _associated_data(membership: Membership, handle: bytes, generation: int, expires: int) -> bytes:
    author = membership.member, membership.organisation
    return _ASSOCIATED.pack(*author, handle, _OWN_ORGANISATION, generation, expires)


def encode_tags(tags: Collection[str]) -> bytes:
    """Return the plaintext, which is padded so that its length says little about the tags."""
    names = (leb128.encode(len(name)) + name for name in sorted(tag.encode() for tag in tags))
    no_metadata = b"\0"
    descriptor = b"".join((bytes([_VERSION]), leb128.encode(len(tags)), *names, no_metadata))
    plaintext = _LENGTH.pack(len(descriptor)) + descriptor
    return plaintext + bytes(-len(plaintext) % _PADDING_BYTES)


def decode_tags(plaintext: bytes) -> frozenset[str]:
    descriptor = plaintext[_LENGTH.size :][: int.from_bytes(plaintext[: _LENGTH.size], "little")]
    if descriptor[:1] != bytes([_VERSION]):
        raise Malformed("a private announcement's tags have an unknown format")
    count, at = leb128.decode(descriptor, 1)
    tags = set()
    for _ in range(count):
        size, at = leb128.decode(descriptor, at)
        if at + size > len(descriptor):
            raise Malformed("a private announcement's tag is cut short")
        tags.add(descriptor[at : at + size].decode(errors="replace"))
        at += size
    return frozenset(tags)


def encode(
    identity: Identity,
    authority: Authority,
    tags: Collection[str],
    generation: int,
    nonce: bytes,
    now_ns: int,
) -> bytes:
    """Return the envelope of our own announcement."""
    membership, audience = authority.membership, authority.audience
    expires = max(0, now_ns) // 10**9 + TTL_SECS
    associated = _associated_data(membership, audience.handle, generation, expires)
    ciphertext = crypto_aead_xchacha20poly1305_ietf_encrypt(
        encode_tags(tags), associated, nonce, audience.key
    )
    author = membership.member, membership.organisation, membership.encoded
    terms = audience.handle, _OWN_ORGANISATION, generation, expires, nonce, len(ciphertext)
    body = _HEAD.pack(_VERSION, *author, *terms) + ciphertext
    return body + identity.sign(_DOMAIN + body)


def as_event(envelope: bytes, hops: int) -> bytes:
    return bytes([_VERSION, hops]) + envelope


def envelope_of(event: bytes) -> bytes:
    if event[:1] != bytes([_VERSION]):
        raise Malformed("a private announcement has an unknown format")
    return event[2:]


def author_of(envelope: bytes) -> bytes:
    """Return the entity id that an envelope names, without checking anything."""
    return envelope[1:33]


def read(envelope: bytes) -> PrivateAnnouncement | None:
    """Verify an envelope. Return None if the envelope is meant for a partner organisation."""
    body, signature = envelope[:-SIGNATURE_BYTES], envelope[-SIGNATURE_BYTES:]
    if not _HEAD.size + _TAG_BYTES <= len(body) <= MAX_BYTES - SIGNATURE_BYTES:
        raise Malformed("a private announcement is too short or too long")
    version, author, organisation, certificate, handle, grant, generation, expires, nonce, size = (
        _HEAD.unpack_from(body)
    )
    if version != _VERSION or len(body) != _HEAD.size + size:
        raise Malformed("a private announcement has an unknown format")
    if grant != _OWN_ORGANISATION:
        return None
    if not verify(author, _DOMAIN + body, signature):
        raise Malformed("a private announcement's signature is wrong")
    membership = credentials.read_membership(certificate)
    if (membership.member, membership.organisation) != (author, organisation):
        raise Malformed("a private announcement has another node's certificate")
    ciphertext = body[_HEAD.size :]
    return PrivateAnnouncement(membership, handle, generation, expires, nonce, ciphertext, envelope)


def decrypt(announced: PrivateAnnouncement, authority: Authority) -> frozenset[str]:
    """Return the tags. There are none for us if the author has another audience key."""
    associated = _associated_data(
        announced.membership, announced.handle, announced.generation, announced.expires
    )
    try:
        plaintext = crypto_aead_xchacha20poly1305_ietf_decrypt(
            announced.ciphertext, associated, announced.nonce, authority.audience.key
        )
    except CryptoError:
        return frozenset()
    return decode_tags(plaintext)
