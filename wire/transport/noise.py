"""Noise_NKpsk0_25519_ChaChaPoly_BLAKE2s, and two ways to derive the packet keys.

The handshake has two messages: the initiator's *opening*, and the responder's *reply*.

Net derives the packet keys from the handshake hash, which any holder of the mesh key can compute.
Two tallynodes use Noise's own Split() instead, and we call such a session *sealed*. They agree on
sealing inside the handshake: the opening's payload ends in an offer, which Net skips, and the
reply's payload accepts the offer. Both payloads are authenticated, so only the owner of the
responder's Noise key can turn the offer down.
"""

import hmac
import struct
from collections.abc import Iterable
from hashlib import blake2s
from itertools import product
from typing import Self

from attrs import evolve, field, frozen
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from nacl.bindings import crypto_scalarmult, crypto_scalarmult_base
from nacl.exceptions import CryptoError

from tallynode.wire.errors import Malformed
from tallynode.wire.identity import KEY_BYTES, Identity
from tallynode.wire.transport.packet import TAG_BYTES, routing_id

# Fixed by Net.
_PROTOCOL = b"Noise_NKpsk0_25519_ChaChaPoly_BLAKE2s"
_PROLOGUE = struct.Struct("<16sQQ")
_PROLOGUE_LABEL = b"net-handshake-v1"
_NEWER_PROLOGUE_LABEL = b"net-handshake-v2"  # Net 0.47 and later use this label.
_NONCE = bytes(12)
EMPTY_MESSAGE_BYTES = KEY_BYTES + TAG_BYTES
ROUTED_OPENING_BYTES = EMPTY_MESSAGE_BYTES + 8  # The payload is the initiator's node id.

# Chosen by us.
_SEAL = b"tally-seal-1"
REPLY_SIZES = (EMPTY_MESSAGE_BYTES, EMPTY_MESSAGE_BYTES + len(_SEAL))
SEALED_OPENING_BYTES = ROUTED_OPENING_BYTES + len(_SEAL)


class NewerHandshake(Malformed):
    """A valid opening is from Net 0.47 or later, whose packet keys we cannot derive."""

    def __init__(self, node_id: int) -> None:
        super().__init__("a handshake is from Net 0.47 or later")
        self.node_id = node_id


@frozen
class SessionKeys:
    """The result of a handshake: the session's id and its key for each direction."""

    session_id: int
    send: bytes = field(repr=False)
    receive: bytes = field(repr=False)
    sealed: bool = False  # Both ends are tallynodes, and only they have these keys.
    epoch: int = 0  # This is 0 for a new session. For a resumed one, it rises with each start.
    digest: bytes = field(default=b"", repr=False, eq=False)  # The handshake hash.
    mesh_key: bytes = field(default=b"", repr=False, eq=False)  # The key that the handshake used.

    @classmethod
    def from_handshake_hash(cls, digest: bytes, *, initiator: bool) -> Self:
        """Derive the keys as Net does, from the final hash and without Noise's Split()."""
        root = blake2s(b"net-kdf-v1", key=digest).digest()
        from_initiator = blake2s(b"initiator-tx", key=root).digest()
        to_initiator = blake2s(b"initiator-rx", key=root).digest()
        send, receive = (
            (from_initiator, to_initiator) if initiator else (to_initiator, from_initiator)
        )
        return cls(int.from_bytes(digest[:8], "little"), send, receive, digest=digest)


def _hash(data: bytes) -> bytes:
    return blake2s(data).digest()


def _hkdf(chain: bytes, material: bytes) -> tuple[bytes, bytes]:
    key = hmac.digest(chain, material, "blake2s256")
    first = hmac.digest(key, b"\x01", "blake2s256")
    return first, hmac.digest(key, first + b"\x02", "blake2s256")


def _agree(secret: bytes, public: bytes) -> bytes:
    if len(public) != KEY_BYTES:
        raise Malformed("a handshake message is too short")
    try:
        return crypto_scalarmult(secret, public)
    except CryptoError:
        raise Malformed("a handshake key is not a usable X25519 point") from None


@frozen(repr=False)
class _Transcript:
    """Noise's symmetric state. It is immutable, so a bad message cannot corrupt it."""

    chain: bytes
    digest: bytes

    @classmethod
    def start(
        cls,
        psk: bytes,
        initiator: int,
        responder: int,
        responder_key: bytes,
        label: bytes = _PROLOGUE_LABEL,
    ) -> Self:
        name = _hash(_PROTOCOL)
        prologue = _PROLOGUE.pack(label, routing_id(initiator), routing_id(responder))
        chain, mixed = _hkdf(name, psk)
        return cls(chain, _hash(_hash(_hash(name + prologue) + responder_key) + mixed))

    def _mix(self, ephemeral: bytes, shared: bytes) -> tuple[bytes, bytes, ChaCha20Poly1305]:
        chain, key = _hkdf(_hkdf(self.chain, ephemeral)[0], shared)
        return chain, _hash(self.digest + ephemeral), ChaCha20Poly1305(key)

    def write(self, secret: bytes, their_key: bytes, payload: bytes) -> tuple["_Transcript", bytes]:
        ephemeral = crypto_scalarmult_base(secret)
        chain, digest, cipher = self._mix(ephemeral, _agree(secret, their_key))
        sealed = cipher.encrypt(_NONCE, payload, digest)
        return _Transcript(chain, _hash(digest + sealed)), ephemeral + sealed

    def read(self, message: bytes, shared: bytes) -> tuple["_Transcript", bytes] | None:
        chain, digest, cipher = self._mix(message[:KEY_BYTES], shared)
        sealed = message[KEY_BYTES:]
        try:
            payload = cipher.decrypt(_NONCE, sealed, digest)
        except InvalidTag:
            return None
        return _Transcript(chain, _hash(digest + sealed)), payload

    def keys(self, *, initiator: bool, sealed: bool) -> SessionKeys:
        if not sealed:
            return SessionKeys.from_handshake_hash(self.digest, initiator=initiator)
        from_initiator, to_initiator = _hkdf(self.chain, b"")
        send, receive = (
            (from_initiator, to_initiator) if initiator else (to_initiator, from_initiator)
        )
        session_id = int.from_bytes(self.digest[:8], "little")
        return SessionKeys(session_id, send, receive, sealed=True, digest=self.digest)


class Initiator:
    """One attempt to open a session. `opening` is the first Noise message."""

    def __init__(
        self,
        own_id: int,
        peer_id: int,
        peer_key: bytes,
        psk: bytes,
        secret: bytes,
        *,
        routed: bool,
        seal: bool = False,
    ) -> None:
        self._secret = secret
        self._seal = seal
        self._psk = psk
        payload = own_id.to_bytes(8, "little") if routed or seal else b""
        payload += _SEAL if seal else b""
        start = _Transcript.start(psk, own_id, peer_id, peer_key)
        self._transcript, self.opening = start.write(secret, peer_key, payload)

    def finish(self, reply: bytes) -> SessionKeys | None:
        """Return the session's keys, or None if this is not the reply to our opening."""
        read = self._transcript.read(reply, _agree(self._secret, reply[:KEY_BYTES]))
        if read is None:
            return None
        transcript, payload = read
        keys = transcript.keys(initiator=True, sealed=self._seal and payload == _SEAL)
        return evolve(keys, mesh_key=self._psk)


@frozen
class AcceptedHandshake:
    """The responder's result of a valid opening: the reply to send, and the session's keys."""

    node_id: int  # This is only a claim, since the initiator has no static key in this pattern.
    reply: bytes
    keys: SessionKeys


def _sender(payload: bytes, candidate: int) -> int:
    node_id = int.from_bytes(payload[:8], "little") if payload else candidate
    if 0 < len(payload) < 8 or routing_id(node_id) != routing_id(candidate):
        raise Malformed("a handshake names two different nodes")
    return node_id


def respond(
    identity: Identity,
    psk: bytes,
    opening: bytes,
    candidates: Iterable[int],
    secret: bytes,
    *,
    seal: bool = False,
    old_psks: Iterable[bytes] = (),
) -> AcceptedHandshake:
    """Answer an opening from one of `candidates`, who may have used `psk` or one of `old_psks`.

    A direct opening names nobody, so each node id is tried in turn. For a routed one the only
    candidate is the envelope's routing id, and the payload supplies the rest of the node id.
    """
    ephemeral = opening[:KEY_BYTES]
    shared = _agree(identity.noise_secret, ephemeral)
    for key, candidate in product((psk, *old_psks), candidates):
        start = _Transcript.start(key, candidate, identity.node_id, identity.noise_public)
        if read := start.read(opening, shared):
            transcript, payload = read
            node_id = _sender(payload, candidate)
            sealed = seal and payload[8:] == _SEAL
            transcript, reply = transcript.write(secret, ephemeral, _SEAL if sealed else b"")
            keys = transcript.keys(initiator=False, sealed=sealed)
            return AcceptedHandshake(node_id, reply, evolve(keys, mesh_key=key))
        if key != psk:
            continue
        ids = candidate, identity.node_id
        newer = _Transcript.start(psk, *ids, identity.noise_public, _NEWER_PROLOGUE_LABEL)
        if read := newer.read(opening, shared):
            raise NewerHandshake(_sender(read[1], candidate))
    raise Malformed("a handshake has the wrong mesh key, Noise key or node id")
