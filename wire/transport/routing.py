"""What neighbours tell each other about the way to other nodes."""

import ipaddress
import struct
from typing import NamedTuple

from tallynode.wire.errors import Malformed

# Fixed by Net.
PINGWAVE_SECS = 5.0
_PINGWAVE = struct.Struct("<Q24xQBBQ13xB8x")
_PINGWAVE_TTL = 3
_TTL_AT = 40
_WORST_HEALTH = 3
_WITHDRAWAL = struct.Struct("<QQ")
_ADDRESS = struct.Struct(">B16sH")

# Ours.
_OFFER = struct.Struct("<QQQBI")


class Pingwave(NamedTuple):
    """Neither signed nor encrypted: a hint of where a node is."""

    origin: int
    sequence: int
    ttl: int
    hops: int


class Withdrawal(NamedTuple):
    """The sender no longer reaches that node."""

    node_id: int
    sequence: int


class Offer(NamedTuple):
    """An announcement on its way between tallynodes. Only `body` is signed, by its author."""

    node_id: int
    sequence: int  # Orders it among the sender's offers and withdrawals.
    version: int  # So that a copy of what we hold need not be read.
    hops: int
    age_ms: int  # Counted by each holder, so that no two clocks have to agree.
    body: bytes


def encode_pingwave(origin: int, sequence: int, now_ns: int) -> bytes:
    return _PINGWAVE.pack(origin, sequence, _PINGWAVE_TTL, 0, max(0, now_ns) // 1000, 0)


def decode_pingwave(data: bytes) -> Pingwave:
    if len(data) != _PINGWAVE.size:
        raise Malformed("a pingwave has the wrong length")
    origin, sequence, ttl, hops, _, health = _PINGWAVE.unpack(data)
    if health > _WORST_HEALTH:
        raise Malformed("not a pingwave")
    return Pingwave(origin, sequence, min(ttl, _PINGWAVE_TTL), hops)


def pingwave_passed_on(data: bytes, wave: Pingwave) -> bytes:
    return data[:_TTL_AT] + bytes((wave.ttl - 1, wave.hops + 1)) + data[_TTL_AT + 2 :]


def encode_withdrawal(withdrawal: Withdrawal) -> bytes:
    return _WITHDRAWAL.pack(*withdrawal)


def decode_withdrawal(event: bytes) -> Withdrawal:
    if len(event) != _WITHDRAWAL.size:
        raise Malformed("a withdrawal has the wrong length")
    return Withdrawal._make(_WITHDRAWAL.unpack(event))


def encode_offer(offer: Offer) -> bytes:
    return _OFFER.pack(*offer[:-1]) + offer.body


def decode_offer(event: bytes) -> Offer:
    if len(event) < _OFFER.size:
        raise Malformed("an offer is too short")
    return Offer._make((*_OFFER.unpack_from(event), event[_OFFER.size :]))


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """None for a name. A socket for both families shows IPv4 addresses as IPv6 ones."""
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return (ip.ipv4_mapped or ip) if isinstance(ip, ipaddress.IPv6Address) else ip


def encode_address(host: str, port: int) -> bytes | None:
    """The answer to a reflex request: where the asker's packets come from."""
    ip = ip_of(host)
    return None if ip is None else _ADDRESS.pack(ip.version, ip.packed, port)


def decode_address(event: bytes) -> tuple[str, int]:
    if len(event) != _ADDRESS.size or event[0] not in (4, 6):
        raise Malformed("not an address")
    family, packed, port = _ADDRESS.unpack(event)
    return str(ipaddress.ip_address(packed[:4] if family == 4 else packed)), port
