"""Net's way to send a response that exceeds one packet: each piece is a response of its own."""

import struct

from tallynode.wire.errors import Malformed
from tallynode.wire.rpc.frames import (
    MAX_WHOLE_RESPONSE_BYTES,
    OK,
    Response,
    TooLarge,
    decode_response,
    encode_response,
)

# All fixed by Net.
HEADER = "nrpc-response-fragment-v1"
PIECE_BYTES = 4096
MAX_RESPONSE_BYTES = 1 << 20
_POSITION = struct.Struct("<IH")  # Total length, index of this piece.


def split(response: Response, *, allowed: bool = True) -> list[bytes]:
    """Encode a response as one piece if it fits in a packet, and otherwise as fragments."""
    whole = encode_response(response)
    total = len(whole)
    if total <= MAX_WHOLE_RESPONSE_BYTES:
        return [whole]
    limit = MAX_RESPONSE_BYTES if allowed else MAX_WHOLE_RESPONSE_BYTES
    if total > limit:
        raise TooLarge(f"the response takes {total} bytes, and the limit is {limit}")
    return [
        encode_response(
            Response(OK, whole[at : at + PIECE_BYTES], ((HEADER, _POSITION.pack(total, index)),))
        )
        for index, at in enumerate(range(0, total, PIECE_BYTES))
    ]


def is_fragment(response: Response) -> bool:
    return bool(response.headers) and any(name == HEADER for name, _ in response.headers)


class Reassembly:
    """Collects the pieces of one response, in any order."""

    def __init__(self) -> None:
        self._total: int | None = None
        self._pieces: dict[int, bytes] = {}

    def add(self, fragment: Response) -> Response | None:
        """Store a fragment. Return the whole response if this was the last missing piece."""
        match fragment:
            case Response(0, piece, ((_, position),)) if len(position) == _POSITION.size:
                total, index = _POSITION.unpack(position)
            case _:
                raise Malformed("a fragment has the wrong status or headers")
        if total > MAX_RESPONSE_BYTES or self._total not in (None, total):
            raise Malformed("a fragment states a wrong total")
        if not piece or len(piece) != min(PIECE_BYTES, total - index * PIECE_BYTES):
            raise Malformed("a fragment has the wrong length")
        if self._pieces.setdefault(index, piece) != piece:
            raise Malformed("two fragments with one index differ")
        self._total = total
        if len(self._pieces) * PIECE_BYTES < total:
            return None
        response = decode_response(b"".join(self._pieces[i] for i in range(len(self._pieces))))
        if is_fragment(response):
            raise Malformed("fragments are nested")
        return response
