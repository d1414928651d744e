"""The payload of a packet: a head that acknowledges the peer's packets, then chunks of messages."""

import struct
from typing import NamedTuple

from tallynode.wire.transport.packet import (
    ENVELOPE_BYTES,
    MAX_PACKET_BYTES,
    OVERHEAD_BYTES,
    Dropped,
)

STREAM = 2**64 - 2  # Marks these packets. The header's sequence is the packet's number.

# IPv6 carries 1,280 bytes on every path. Its header and UDP's take 48 of them.
SMALL_PAYLOAD_BYTES = 1280 - 48 - ENVELOPE_BYTES - OVERHEAD_BYTES
LARGE_PAYLOAD_BYTES = MAX_PACKET_BYTES - OVERHEAD_BYTES
UNIT_BYTES = 1072  # Messages are cut at multiples of this. One fits a small packet.
MAX_MESSAGE_BYTES = (1 << 20) + (16 << 10)  # A body of 1 MiB, with its frame and headers.
PACKET_SPAN = 2048  # From the oldest packet in flight to the newest.
MESSAGE_SPAN = 16384  # From the oldest unacknowledged message to the newest.

ACK_NOW = 0x01
PADDED = 0x02  # A probe of the path's size. What follows the head means nothing.

DELAY_UNIT_SECS = 1e-5
# Flags; how many packets back the oldest in flight is; then the acknowledgement: the highest
# packet taken plus one, how long ago it came, and the length of the bitmap that follows.
HEAD = struct.Struct("<BHQHH")
CHUNK = struct.Struct("<QIHH")  # Message id, the message's length, first unit, this length.

Chunk = tuple[int, int, int, bytes]  # Message id, the message's length, first unit, data.


class Ack(NamedTuple):
    end: int  # 0 acknowledges nothing.
    delay: int
    missing: int  # Bit i stands for packet `end - 1 - i`.


NO_ACK = Ack(0, 0, 0)


def units(size: int) -> int:
    return -(-size // UNIT_BYTES)


def encode_head(flags: int, behind: int, ack: Ack) -> bytes:
    end, delay, missing = ack
    if not missing:
        return HEAD.pack(flags, behind, end, delay, 0)
    size = missing.bit_length() + 7 >> 3
    return HEAD.pack(flags, behind, end, delay, size) + missing.to_bytes(size, "little")


def decode(payload: bytes) -> tuple[int, int, Ack, list[Chunk]]:
    """The flags, how far back the oldest packet in flight is, the acknowledgement and chunks."""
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
    return flags, behind, Ack(end, delay, missing), chunks
