"""The first message each way on a sealed session: an identity key signs the handshake hash.

This is Noise's channel binding. The hash covers both ephemeral keys, so a signature is good for one
session only. The role and both node ids are signed too, so a hello cannot be reflected back.
"""

import struct

from attrs import frozen

from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity, node_id_of, verify

_DOMAIN = b"tally.link.hello.v1\0"  # No other message that the identity key signs has this prefix.
_SIGNED = struct.Struct("<?32sQQ32s")
_MESSAGE = struct.Struct("<32s32s64s")


@frozen
class Hello:
    """The peer's two public keys, from a hello whose signature has been checked."""

    entity_id: bytes
    noise_key: bytes


def _signed(initiator: bool, digest: bytes, sender: int, receiver: int, noise_key: bytes) -> bytes:
    return _DOMAIN + _SIGNED.pack(initiator, digest, sender, receiver, noise_key)


def encode(identity: Identity, receiver: int, digest: bytes, *, initiator: bool) -> bytes:
    key = identity.noise_public
    signature = identity.sign(_signed(initiator, digest, identity.node_id, receiver, key))
    return _MESSAGE.pack(identity.entity_id, key, signature)


def decode(event: bytes, sender: int, receiver: int, digest: bytes, *, initiator: bool) -> Hello:
    """Verify a hello, or raise Malformed. `initiator` says whether its sender dialed."""
    if len(event) != _MESSAGE.size:
        raise Malformed("a hello has the wrong length")
    entity, key, signature = _MESSAGE.unpack(event)
    if node_id_of(entity) != sender:
        raise Malformed("a hello is from another node than the handshake named")
    if not verify(entity, _signed(initiator, digest, sender, receiver, key), signature):
        raise Malformed("a hello is not signed for this session")
    return Hello(entity, key)
