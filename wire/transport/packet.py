"""Datagrams: the routing envelope, the packet header and the events in a payload."""

import struct
from collections.abc import Iterable

from attrs import define

from tallynode.wire.errors import Malformed

# All fixed by Net.
MAGIC = b"EN"
ENVELOPE_MAGIC = b"RT"
VERSION = 1
HEADER_BYTES = 68
ENVELOPE_BYTES = 18
TAG_BYTES = 16
OVERHEAD_BYTES = HEADER_BYTES + TAG_BYTES
MAX_PACKET_BYTES = 8192
MAX_EVENT_BYTES = MAX_PACKET_BYTES - OVERHEAD_BYTES - 4
HANDSHAKE_TTL = 16
PINGWAVE_BYTES = 72

# The flags of a packet.
RELIABLE = 0x01
HANDSHAKE = 0x10
HEARTBEAT = 0x20
BOUNDARY = 0x40  # The sender will not resend anything before this packet's sequence.

# The subprotocols, which say what a packet's events are.
RPC = 0x0000
MEMBERSHIP = 0x0A00
PROOF = 0x0A01
GRANT = 0x0B00
NACK = 0x0B01
RESET = 0x0B02
ANNOUNCEMENT = 0x0C00
WITHDRAWAL = 0x0C01
PRIVATE_ANNOUNCEMENT = 0x0C04
REFLEX = 0x0D00
RENDEZVOUS = 0x0D01

# Our own subprotocols, used only on sealed sessions.
HELLO = 0x7A00
OFFER = 0x7A01
PINGWAVE = 0x7A02

_GATEWAY_MAGIC = b"HR"
_PREAMBLE = MAGIC + bytes([VERSION])
_HEADER = struct.Struct("<3sB4xHHIQQQQQ8xHH")
_FIELDS = struct.Struct("<3xB4xHHIQQQQQ8xHH")
_ENVELOPE = struct.Struct("<2sBB2xIQ")
_LENGTH = struct.Struct("<I")


class Dropped(Malformed):
    """Raised to discard a datagram or an event. `counter` names the counter that records why."""

    def __init__(self, counter: str) -> None:
        super().__init__(counter)
        self.counter = counter


@define  # Not frozen, because one is made for every packet and a frozen class is slower to make.
class Header:
    """A packet's header. Its fields are untrusted until the packet's tag has been checked."""

    flags: int
    subprotocol: int
    channel: int
    nonce_prefix: int
    counter: int
    session_id: int
    stream_id: int
    sequence: int
    origin: int
    payload_bytes: int
    event_count: int


@define
class Envelope:
    """The unencrypted routing header that lets a relay forward a packet."""

    ttl: int
    hops: int
    source: int  # A routing id.
    destination: int  # A node id.


def routing_id(node_id: int) -> int:
    """Return the short form of a node id that envelopes and handshakes use."""
    return node_id & 0xFFFF_FFFF


def encode_header(*fields: int) -> bytes:
    """Takes the fields of `Header`, in order."""
    return _HEADER.pack(_PREAMBLE, *fields)


def encode_envelope(envelope: Envelope) -> bytes:
    return _ENVELOPE.pack(
        ENVELOPE_MAGIC, envelope.ttl, envelope.hops, envelope.source, envelope.destination
    )


def envelope_for(sender: int, receiver: int) -> bytes:
    return encode_envelope(Envelope(HANDSHAKE_TTL, 0, routing_id(sender), receiver))


def forwarded(datagram: bytes, envelope: Envelope) -> bytes:
    """Return the datagram as a relay sends it: one hop further, and otherwise unchanged."""
    hop = bytes((envelope.ttl - 1, min(envelope.hops + 1, 255)))
    return b"".join((ENVELOPE_MAGIC, hop, datagram[4:]))


def encode_handshake(message: bytes, route: tuple[int, int] | None, hint: int = 0) -> bytes:
    """Wrap a Noise message. The routed form needs `route`, the sender's and receiver's node ids.

    The direct form names nobody. Net ignores its sequence field, so there a `hint` can give a
    tallynode the sender's routing id, which the tallynode needs to read the opening.
    """
    packet = encode_header(HANDSHAKE, 0, 0, 0, 0, 0, 0, hint, 0, len(message), 0) + message
    return packet if route is None else envelope_for(*route) + packet


def _unwrap(datagram: bytes) -> tuple[Envelope, bytes]:
    if len(datagram) == PINGWAVE_BYTES:
        raise Dropped("ignored_pingwave")
    if datagram.startswith(_GATEWAY_MAGIC):
        raise Dropped("ignored_datagram")
    if not datagram.startswith(ENVELOPE_MAGIC):
        raise Dropped("dropped_bad_header")
    if len(datagram) < ENVELOPE_BYTES:
        raise Dropped("dropped_truncated")
    return Envelope(*_ENVELOPE.unpack_from(datagram)[1:]), datagram[ENVELOPE_BYTES:]


def decode(datagram: bytes) -> tuple[Envelope | None, Header, bytes]:
    """Return the envelope if there is one, the header, and the packet without the envelope."""
    envelope, packet = (None, datagram) if datagram.startswith(MAGIC) else _unwrap(datagram)
    size = len(packet)
    if size < HEADER_BYTES:
        raise Dropped("dropped_truncated")
    if not packet.startswith(_PREAMBLE):
        raise Dropped("dropped_bad_header")
    header = Header(*_FIELDS.unpack_from(packet))
    stated = header.payload_bytes + (HEADER_BYTES if header.flags & HANDSHAKE else OVERHEAD_BYTES)
    if size > MAX_PACKET_BYTES or size > stated:
        raise Dropped("dropped_oversized")
    if size < stated:
        raise Dropped("dropped_truncated")
    return envelope, header, packet


def encode_event(event: bytes) -> bytes:
    return _LENGTH.pack(len(event)) + event


def encode_events(events: Iterable[bytes]) -> bytes:
    return b"".join(map(encode_event, events))


def decode_events(payload: bytes, count: int) -> list[bytes]:
    events = []
    end = 0
    for _ in range(count):
        start = end + 4
        end = start + int.from_bytes(payload[end:start], "little")
        if end > len(payload):
            raise Dropped("dropped_bad_events")
        events.append(payload[start:end])
    return events
