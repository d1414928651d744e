"""Net's messages for NAT hole punching.

A *requester* asks a *coordinator*, which is a neighbour of both, for a direct path to a *target*.
The coordinator introduces each to the other. Both then send keep-alives to each other, which opens
both NATs, and each acknowledges the other's keep-alive through the coordinator.
"""

import struct

from attrs import frozen

from tallynode.wire.errors import Malformed
from tallynode.wire.transport.routing import decode_address, encode_address

# All fixed by Net.
KEEPALIVE_MAGIC = b"PH"
_KEEPALIVE = struct.Struct("<2sQI")
KEEPALIVE_BYTES = _KEEPALIVE.size
_REQUEST, _INTRODUCTION, _ACK, _REJECTION = 1, 2, 3, 4
_LAYOUTS = {
    _REQUEST: struct.Struct(">BQI19s"),
    _INTRODUCTION: struct.Struct(">BQ19sQ"),
    _ACK: struct.Struct(">BQQI"),
    _REJECTION: struct.Struct(">BQIB"),
}

# The reasons for a rejection.
RATE_LIMITED = 1
NO_SESSION = 3
ADDRESS_MISMATCH = 4

# The tags with which a node announces the kind of NAT that it is behind.
CONE_TAG = "nat:cone"
SYMMETRIC_TAG = "nat:symmetric"


@frozen
class PunchRequest:
    """Asks the coordinator for an introduction. `address` is the requester's public address."""

    target: int
    punch_id: int
    address: tuple[str, int]


@frozen
class Introduction:
    """Tells a node where the other node is, and at which Unix time to begin the keep-alives."""

    peer: int
    address: tuple[str, int]
    start_at_ms: int


@frozen
class PunchAck:
    """Says that `sender` has received a keep-alive from `receiver`."""

    sender: int
    receiver: int
    punch_id: int = 0


@frozen
class PunchRejection:
    """Says that the coordinator makes no introduction, and why."""

    target: int
    punch_id: int
    reason: int


RendezvousMessage = PunchRequest | Introduction | PunchAck | PunchRejection


def _pack(kind: int, *fields: int | bytes | None) -> bytes:
    return _LAYOUTS[kind].pack(kind, *fields)


def encode(message: RendezvousMessage) -> bytes:
    """The host of each address must be an IP address."""
    match message:
        case PunchRequest(target, punch_id, address):
            return _pack(_REQUEST, target, punch_id, encode_address(*address))
        case Introduction(peer, address, start_at_ms):
            return _pack(_INTRODUCTION, peer, encode_address(*address), start_at_ms)
        case PunchAck(sender, receiver, punch_id):
            return _pack(_ACK, sender, receiver, punch_id)
        case PunchRejection(target, punch_id, reason):
            return _pack(_REJECTION, target, punch_id, reason)


def decode(event: bytes) -> RendezvousMessage:
    layout = _LAYOUTS.get(event[0]) if event else None
    if layout is None or len(event) != layout.size:
        raise Malformed("a hole-punching message has an unknown type or the wrong length")
    kind, node_id, second, third = layout.unpack(event)
    if kind == _REQUEST:
        return PunchRequest(node_id, second, decode_address(third))
    if kind == _INTRODUCTION:
        return Introduction(node_id, decode_address(second), third)
    return (PunchAck if kind == _ACK else PunchRejection)(node_id, second, third)


def encode_keepalive(sender: int) -> bytes:
    return _KEEPALIVE.pack(KEEPALIVE_MAGIC, sender, 0)


def decode_keepalive(datagram: bytes) -> int:
    """Return the sender's node id. A keep-alive is not authenticated, so the id is only a claim."""
    if len(datagram) != KEEPALIVE_BYTES or not datagram.startswith(KEEPALIVE_MAGIC):
        raise Malformed("not a keep-alive")
    sender: int = _KEEPALIVE.unpack(datagram)[1]
    return sender
