"""Unsigned LEB128, in which Net writes the numbers of proofs and private announcements."""

from tallynode.wire.errors import Malformed

_MAX_BYTES = 10


def encode(number: int) -> bytes:
    data = bytearray()
    while number >= 0x80:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*data, number])


def decode(data: bytes, at: int) -> tuple[int, int]:
    """Return the number of at most 64 bits that begins at `at`, and the position after it."""
    number = 0
    for index, byte in enumerate(data[at : at + _MAX_BYTES]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80 and number < 2**64:
            return number, at + index + 1
    raise Malformed("a number is cut short or too large")
