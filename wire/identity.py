"""A node's keys, and the names that Net derives from them."""

import hashlib
from typing import Self

from attrs import field, frozen
from blake3 import blake3
from nacl.bindings import crypto_scalarmult_base
from nacl.exceptions import BadSignatureError
from nacl.signing import SigningKey, VerifyKey

# Fixed by Net.
KEY_BYTES = 32
SIGNATURE_BYTES = 64
_NODE_ID_LABEL = b"net-node-id-v1"
_ORIGIN_LABEL = b"net-origin-v1"

# Chosen by us. Changing this text changes the Noise key that every peer has on file.
_NOISE_KEY_CONTEXT = "tallynode noise static key v1"


def _short_name(label: bytes, entity_id: bytes) -> int:
    return int.from_bytes(hashlib.blake2s(entity_id, key=label).digest()[:8], "little")


def node_id_of(entity_id: bytes) -> int:
    return _short_name(_NODE_ID_LABEL, entity_id)


def origin_of(entity_id: bytes) -> int:
    return _short_name(_ORIGIN_LABEL, entity_id)


def verify(entity_id: bytes, message: bytes, signature: bytes) -> bool:
    """Return whether `signature` is that entity's Ed25519 signature of `message`."""
    if len(entity_id) != KEY_BYTES or len(signature) != SIGNATURE_BYTES:
        return False
    try:
        VerifyKey(entity_id).verify(message, signature)
    except BadSignatureError:
        return False
    return True


@frozen
class Identity:
    """A node's signing key and Noise key, and the ids that are derived from them."""

    entity_id: bytes  # The Ed25519 public key.
    node_id: int
    origin: int  # A second hash of the entity id, which Net puts in packets and channel names.
    noise_public: bytes
    noise_secret: bytes = field(repr=False)
    _signer: SigningKey = field(repr=False, alias="signer")

    @classmethod
    def from_seed(cls, seed: bytes, noise_secret: bytes | None = None) -> Self:
        """Derive all keys from the seed, including the Noise key unless `noise_secret` is given."""
        signer = SigningKey(seed)
        entity_id = bytes(signer.verify_key)
        if noise_secret is None:
            noise_secret = blake3(seed, derive_key_context=_NOISE_KEY_CONTEXT).digest()
        return cls(
            entity_id=entity_id,
            node_id=node_id_of(entity_id),
            origin=origin_of(entity_id),
            noise_public=crypto_scalarmult_base(noise_secret),
            noise_secret=noise_secret,
            signer=signer,
        )

    def sign(self, message: bytes) -> bytes:
        return self._signer.sign(message).signature
