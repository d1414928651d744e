"""x402's `exact` scheme on EVM chains: an EIP-3009 authorization, signed as EIP-712 typed data."""

import re
from typing import Annotated, Any

from attrs import frozen
from msgspec import Meta, Struct, field

from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.payments.signing import digest, framed
from tallynode.wire.payments.x402 import Payload, Requirements

SCHEME = "exact"
# The order of the curve secp256k1. A private key is greater than 0 and less than this.
CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141

_NETWORK = re.compile(r"eip155:([1-9][0-9]{0,18})")
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{40}")
_DOMAIN = "string name,string version,uint256 chainId,address verifyingContract"
_MESSAGE = (
    "address from,address to,uint256 value,uint256 validAfter,uint256 validBefore,bytes32 nonce"
)
_PRIMARY_TYPE = "TransferWithAuthorization"

Address = Annotated[str, Meta(pattern=r"\A0x[0-9a-fA-F]{40}\Z")]
Word = Annotated[str, Meta(pattern=r"\A0x[0-9a-fA-F]{64}\Z")]
_Number = Annotated[str, Meta(pattern=r"\A[0-9]{1,78}\Z")]


@frozen
class Token:
    """A token contract, with the name and version of its EIP-712 domain."""

    network: str
    address: str
    name: str
    version: str


@frozen
class Authorization:
    """Permission to move `value` once, in a block whose time is strictly between the two bounds."""

    payer: str
    payee: str
    value: int
    valid_after: int  # Unix seconds.
    valid_before: int
    nonce: str  # 0x and 64 digits, in lower case.


class _Message(Struct, frozen=True, rename="camel"):
    payer: Address = field(name="from")
    to: Address
    value: _Number
    valid_after: _Number
    valid_before: _Number
    nonce: Word


def keccak(data: bytes) -> bytes:
    from Crypto.Hash import keccak  # This is in the `x402` extra, which mock nodes do not need.

    return keccak.new(data=data, digest_bits=256).digest()


def chain_id(network: str) -> int | None:
    """Return the chain id of an EVM network, or None for any other network."""
    found = _NETWORK.fullmatch(network)
    return int(found[1]) if found else None


def is_address(text: str) -> bool:
    return _ADDRESS.fullmatch(text) is not None


def same(one: str, other: str) -> bool:
    """Compare two addresses or hashes, whose letter case is only a checksum."""
    return one.lower() == other.lower()


def checksummed(text: str) -> str:
    """Return an address in EIP-55's letter case. Raise ValueError for any other mixed case."""
    if not is_address(text):
        raise ValueError("must be an address: 0x and 40 hex digits")
    digits = text[2:].lower()
    marks = keccak(digits.encode()).hex()
    cased = "".join(d.upper() if m >= "8" else d for d, m in zip(digits, marks, strict=False))
    if text[2:] not in (cased, digits, digits.upper()):
        raise ValueError("has a wrong checksum (its letter case), so a digit may be mistyped")
    return "0x" + cased


def address_of(public_key: bytes) -> str:
    """Return the address of an uncompressed secp256k1 public key, which has 65 bytes."""
    return checksummed("0x" + keccak(public_key[1:])[12:].hex())


def word(value: int | str) -> bytes:
    """Encode a number, or an address or hash in hex, as one 32-byte ABI word."""
    return (int(value, 16) if isinstance(value, str) else value).to_bytes(32, "big")


def payment_nonce(quote_id: str, payer: str) -> str:
    """Derive the nonce from the quote, as Net does, so that a quote cannot be paid twice."""
    return "0x" + digest(b"net.payments.exact_evm.nonce@1", quote_id.encode(), payer.encode())


def payout_nonce(payout_id: str) -> str:
    """Derive the nonce of a market's payout, so that no retry or restore can send it twice."""
    return "0x" + digest(b"tally.payout.nonce@1", payout_id.encode())


def refund_nonce(quote_id: str) -> str:
    """Derive the nonce that ties a refund to its payment. Provider and requester both do this."""
    return "0x" + digest(b"tally.refund.nonce@1", quote_id.encode())


def _message(authorization: Authorization) -> dict[str, str]:
    return {
        "from": authorization.payer,
        "nonce": authorization.nonce,
        "to": authorization.payee,
        "validAfter": str(authorization.valid_after),
        "validBefore": str(authorization.valid_before),
        "value": str(authorization.value),
    }


def _members(fields: str) -> list[dict[str, str]]:
    return [{"name": name, "type": kind} for kind, name in map(str.split, fields.split(","))]


def _chain_of(token: Token) -> int:
    if (number := chain_id(token.network)) is None:
        raise ValueError(f"{token.network} is not an EVM network")
    return number


def typed_data(token: Token, authorization: Authorization) -> dict[str, Any]:
    """Return the authorization in the form that `eth_signTypedData_v4` takes."""
    return {
        "domain": {
            "chainId": _chain_of(token),
            "name": token.name,
            "verifyingContract": token.address,
            "version": token.version,
        },
        "message": _message(authorization),
        "primaryType": _PRIMARY_TYPE,
        "types": {"EIP712Domain": _members(_DOMAIN), _PRIMARY_TYPE: _members(_MESSAGE)},
    }


def _struct_hash(kind: str, *words: bytes) -> bytes:
    return keccak(keccak(kind.encode()) + b"".join(words))


def signing_digest(token: Token, authorization: Authorization) -> bytes:
    names = keccak(token.name.encode()), keccak(token.version.encode())
    place = word(_chain_of(token)), word(token.address)
    values: list[int | str]
    values = [
        authorization.payer,
        authorization.payee,
        authorization.value,
        authorization.valid_after,
        authorization.valid_before,
        authorization.nonce,
    ]
    return keccak(
        b"\x19\x01"
        + _struct_hash(f"EIP712Domain({_DOMAIN})", *names, *place)
        + _struct_hash(f"{_PRIMARY_TYPE}({_MESSAGE})", *map(word, values))
    )


def write_payload(
    requirements: Requirements, authorization: Authorization, signature: bytes
) -> bytes:
    inner = {"authorization": _message(authorization), "signature": "0x" + signature.hex()}
    return json_codec.encode(Payload(2, requirements, inner))


def read_authorization(payment: Payload) -> Authorization:
    """Read the authorization in a payload. Only the token contract checks its signature."""
    message = json_codec.convert(payment.payload.get("authorization"), _Message)
    value, after, before = int(message.value), int(message.valid_after), int(message.valid_before)
    if max(value, after, before) >= 2**256:
        raise Malformed("a number in the authorization does not fit 256 bits")
    return Authorization(message.payer, message.to, value, after, before, message.nonce.lower())


def replay_key(payment: Payload) -> str:
    """Return Net's key for an authorization, which is the same however the payload is written."""
    terms, authorization = payment.accepted, read_authorization(payment)
    bare = (
        part.lower().removeprefix("0x")
        for part in (terms.asset, authorization.payer, authorization.nonce)
    )
    return digest(b"net.payments.replay_identity@2", framed(terms.scheme, terms.network, *bare))
