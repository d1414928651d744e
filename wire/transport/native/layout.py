"""A native packet's payload: a head that acknowledges packets, and then chunks of messages."""

import struct

from attrs import define

from tallynode.wire.transport.packet import (
    ENVELOPE_BYTES,
    MAX_PACKET_BYTES,
    OVERHEAD_BYTES,
    Dropped,
)

# This stream id marks a native packet. The header's sequence field holds the packet number.
STREAM = 2**64 - 2

# IPv6 carries 1,280 bytes on every path. The IPv6 and UDP headers take 48 of those bytes.
SMALL_PAYLOAD_BYTES = 1280 - 48 - ENVELOPE_BYTES - OVERHEAD_BYTES
LARGE_PAYLOAD_BYTES = MAX_PACKET_BYTES - OVERHEAD_BYTES
UNIT_BYTES = 1072  # Messages are cut at multiples of this size. One unit fits a small packet.
MAX_MESSAGE_BYTES = (1 << 20) + (16 << 10)  # A body of 1 MiB, with its frame and headers.
PACKET_SPAN = 2048  # The greatest distance from the oldest packet in flight to the newest.
MESSAGE_SPAN = 16384  # The same limit for unacknowledged messages.

ACK_NOW = 0x01
PADDED = 0x02  # The packet probes the path's size, and everything after the head is padding.

DELAY_UNIT_SECS = 1e-5
# The head holds the flags, the distance back to the sender's oldest packet in flight, a PacketAck's
# `end` and `delay`, and the length of the `missing` bitmap that follows the head.
HEAD = struct.Struct("<BHQHH")
CHUNK = struct.Struct("<QIHH")  # Message id, the message's length, first unit, chunk length.

Chunk = tuple[int, int, int, bytes]  # Message id, the message's length, first unit, data.


@define
class PacketAck:
    """Acknowledges every packet before `end`, except those marked in `missing`."""

    end: int  # The highest packet number received, plus one. 0 acknowledges nothing.
    delay: int  # How long ago that packet arrived, in units of DELAY_UNIT_SECS.
    missing: int  # Bit i stands for packet `end - 1 - i`.


NO_ACK = PacketAck(0, 0, 0)


def units(size: int) -> int:
    return -(-size // UNIT_BYTES)


def encode_head(flags: int, behind: int, ack: PacketAck) -> bytes:
    end, delay, missing = ack.end, ack.delay, ack.missing
    if not missing:
        return HEAD.pack(flags, behind, end, delay, 0)
    size = missing.bit_length() + 7 >> 3
    return HEAD.pack(flags, behind, end, delay, size) + missing.to_bytes(size, "little")


def decode(payload: bytes) -> tuple[int, int, PacketAck, list[Chunk]]:
    """Return the flags, the distance to the oldest packet in flight, the ack and the chunks."""
    chunks = []
    try:
        flags, behind, end, delay, size = HEAD.unpack_from(payload)
        at = HEAD.size + size
        if behind > PACKET_SPAN or size > PACKET_SPAN // 8 + 1 or at > len(payload):
            raise Dropped("dropped_bad_chunk")
        missing = int.from_bytes(payload[HEAD.size : at], "little") if size else 0
        while at < len(payload) and not flags & PADDED:
            message_id, total, first, size = CHUNK.unpack_from(payload, at)
            at += CHUNK.size + size
            rest = total - first * UNIT_BYTES
            fits = size == rest or (size < rest and not size % UNIT_BYTES)
            if not (size and fits and total <= MAX_MESSAGE_BYTES and at <= len(payload)):
                raise Dropped("dropped_bad_chunk")
            chunks.append((message_id, total, first, payload[at - size : at]))
    except struct.error:
        raise Dropped("dropped_bad_chunk") from None
    return flags, behind, PacketAck(end, delay, missing), chunks
