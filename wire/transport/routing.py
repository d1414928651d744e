"""The messages in which neighbours tell each other about routes and addresses."""

import ipaddress
import struct

from attrs import astuple, frozen

from tallynode.wire.errors import Malformed

# Fixed by Net.
PINGWAVE_SECS = 5.0
_PINGWAVE = struct.Struct("<Q24xQBBQ13xB8x")
_PINGWAVE_TTL = 3
_TTL_AT = 40
_WORST_HEALTH = 3
_WITHDRAWAL = struct.Struct("<QQ")
_ADDRESS = struct.Struct(">B16sH")

# Chosen by us.
_OFFER = struct.Struct("<QQQBI")


@frozen
class Pingwave:
    """Net's periodic route beacon. It is neither signed nor encrypted, so it is only a hint."""

    origin: int
    sequence: int
    ttl: int
    hops: int


@frozen
class Withdrawal:
    """Says that the sender has lost its route to a node."""

    node_id: int
    sequence: int


@frozen
class RouteOffer:
    """An announcement as tallynodes forward it. Only `body` is signed, by its author."""

    node_id: int
    sequence: int  # This orders the sender's offers and withdrawals.
    version: int  # The announcement's version, so that a known announcement need not be parsed.
    hops: int
    age_ms: int  # Each holder adds to the age, so that no two clocks have to agree.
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


def forwarded_pingwave(data: bytes, wave: Pingwave) -> bytes:
    return data[:_TTL_AT] + bytes((wave.ttl - 1, wave.hops + 1)) + data[_TTL_AT + 2 :]


def encode_withdrawal(withdrawal: Withdrawal) -> bytes:
    return _WITHDRAWAL.pack(withdrawal.node_id, withdrawal.sequence)


def decode_withdrawal(event: bytes) -> Withdrawal:
    if len(event) != _WITHDRAWAL.size:
        raise Malformed("a withdrawal has the wrong length")
    return Withdrawal(*_WITHDRAWAL.unpack(event))


def encode_offer(offer: RouteOffer) -> bytes:
    return _OFFER.pack(*astuple(offer)[:-1]) + offer.body


def decode_offer(event: bytes) -> RouteOffer:
    if len(event) < _OFFER.size:
        raise Malformed("an offer is too short")
    node_id, sequence, version, hops, age_ms = _OFFER.unpack_from(event)
    return RouteOffer(node_id, sequence, version, hops, age_ms, event[_OFFER.size :])


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Parse an IP address, or return None for a name. An IPv4-mapped address becomes IPv4."""
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return (ip.ipv4_mapped or ip) if isinstance(ip, ipaddress.IPv6Address) else ip


def is_loopback(host: str) -> bool:
    ip = ip_of(host)
    return ip is not None and ip.is_loopback


def may_send_to(host: str, *, from_this_host: bool) -> bool:
    """Return whether an address that a peer has given us is safe to send packets to.

    Any member of the mesh can name any address, so no member may make us send packets to our
    link-local network. A loopback address is safe only if the message came `from_this_host`.
    """
    if (ip := ip_of(host)) is None:
        return True
    if ip.is_loopback:
        return from_this_host
    return not (ip.is_link_local or ip.is_multicast or ip.is_unspecified or ip.is_reserved)


def encode_address(host: str, port: int) -> bytes | None:
    """Encode the answer to a reflex request, which asks where the peer's packets come from."""
    ip = ip_of(host)
    return None if ip is None else _ADDRESS.pack(ip.version, ip.packed, port)


def decode_address(event: bytes) -> tuple[str, int]:
    if len(event) != _ADDRESS.size or event[0] not in (4, 6):
        raise Malformed("not an address")
    family, packed, port = _ADDRESS.unpack(event)
    return str(ipaddress.ip_address(packed[:4] if family == 4 else packed)), port
