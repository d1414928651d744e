"""Signed envelopes, and the framing of what payments hash and sign."""

from typing import Any, TypeVar

import msgspec
from blake3 import blake3

from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity, verify

T = TypeVar("T")


def digest(*parts: bytes) -> str:
    return blake3(b"".join(parts)).hexdigest()


def framed(*parts: bytes | str) -> bytes:
    """Join the parts, each after its length. Net frames hex digests as text, and keys as bytes."""
    data = (part.encode() if isinstance(part, str) else part for part in parts)
    return b"".join(len(part).to_bytes(8, "little") + part for part in data)


def sign_envelope(envelope: msgspec.Struct, signer: Identity) -> bytes:
    members = msgspec.to_builtins(envelope)
    members["signature"] = signer.sign(json_codec.canonical(members)).hex()
    return json_codec.canonical(members)


def verify_envelope(data: bytes, kind: type[T], signer_field: str) -> T:
    """Check the signature of the party named in `signer_field`, over unknown keys as well."""
    members: dict[str, Any] = json_codec.convert(json_codec.parse(data, floats=False), dict)
    try:
        signer = bytes.fromhex(members[signer_field])
        signature = bytes.fromhex(members.pop("signature"))
    except (KeyError, TypeError, ValueError):
        raise Malformed(f"the envelope lacks a readable `{signer_field}` or `signature`") from None
    envelope = json_codec.convert(members, kind)
    if not verify(signer, json_codec.canonical(members), signature):
        raise Malformed("envelope signature does not verify")
    return envelope
