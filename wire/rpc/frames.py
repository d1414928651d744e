"""Net's RPC frames: requests, responses and cancels. One frame is one event of a packet.

Frames travel on named channels. Each RPC service has one request channel, and one reply channel for
each caller. A frame carries the hash of its channel's name.
"""

import struct
from functools import lru_cache

from attrs import define, frozen
from xxhash import xxh3_64_intdigest

from tallynode.wire.errors import Malformed
from tallynode.wire.transport.native.layout import MAX_MESSAGE_BYTES
from tallynode.wire.transport.packet import MAX_EVENT_BYTES

# All fixed by Net. These are the statuses of a response that we send or act on.
OK = 0
NOT_FOUND = 1
UNAUTHORIZED = 2
TIMEOUT = 3
BACKPRESSURE = 4
CANCELLED = 5
INTERNAL = 6
ADMISSION_DENIED = 9  # The RPC service admits only members of an organisation.
BAD_REQUEST = 0x8000

TAKES_FRAGMENTS = 0x0040  # This request flag says that the caller can reassemble a response.
MAX_HEADERS = 32
MAX_HEADER_NAME_BYTES = 64
MAX_HEADER_VALUE_BYTES = 4096

# Our own request flag, used between tallynodes. The deadline field then holds the time left, so
# that the two clocks need not agree.
TIME_LEFT = 0x8000

_REPLIES = ".replies."
_REQUEST, _RESPONSE, _CANCEL = 0x10, 0x11, 0x12
_STREAMING_KINDS = range(0x13, 0x17)
_PREFIX = struct.Struct("<B3xQQ4xQ")  # Kind, sender's origin hash, call id, channel hash.
_TERMS = struct.Struct("<QH")  # Deadline, flags.
_U16 = struct.Struct("<H")
_U32 = struct.Struct("<I")
MAX_WHOLE_RESPONSE_BYTES = MAX_EVENT_BYTES - _PREFIX.size

Headers = tuple[tuple[str, bytes], ...]


class TooLarge(ValueError):
    """A request or response that we want to send exceeds the protocol's limits."""


@frozen
class Response:
    """The result of an RPC call."""

    status: int
    body: bytes
    headers: Headers = ()


@define
class RequestFrame:
    """One attempt of a call, as it travels."""

    origin: int  # The caller's origin hash, which selects the reply channel.
    call_id: int
    service: str
    deadline_ns: int  # This is Unix time unless TIME_LEFT is set. 0 means no deadline.
    flags: int
    headers: Headers
    body: bytes


@define
class ResponseFrame:
    """The response to the request with this call id."""

    call_id: int
    response: Response


@define
class CancelFrame:
    """Tells the server to stop working on the request with this call id."""

    call_id: int


def reply_channel(service: str, caller_origin: int) -> str:
    return f"{service}{_REPLIES}{caller_origin:016x}"


def service_of(reply_channel_name: str) -> str:
    """Return the RPC service of a reply channel, or an empty string for any other channel."""
    return reply_channel_name.rpartition(_REPLIES)[0]


@lru_cache(maxsize=256)
def request_hash(service: str) -> int:
    return xxh3_64_intdigest(f"{service}.requests".encode())


@lru_cache(maxsize=4096)
def reply_hash(service: str, caller_origin: int) -> int:
    return xxh3_64_intdigest(reply_channel(service, caller_origin).encode())


def _encode_content(headers: Headers, body: bytes) -> bytes:
    if not headers:
        return b"\0" + _U32.pack(len(body)) + body
    if len(headers) > MAX_HEADERS:
        raise TooLarge(f"there are more than {MAX_HEADERS} headers")
    parts = [bytes([len(headers)])]
    for text, value in headers:
        name = text.encode()
        if not 0 < len(name) <= MAX_HEADER_NAME_BYTES or len(value) > MAX_HEADER_VALUE_BYTES:
            raise TooLarge(f"the header {text!r} is outside Net's limits")
        parts += (bytes([len(name)]), name, _U16.pack(len(value)), value)
    parts += (_U32.pack(len(body)), body)
    return b"".join(parts)


def _decode_content(data: bytes, at: int) -> tuple[Headers, bytes]:
    """Read the headers and the body. A field that runs past the end makes the next read fail."""
    count = data[at]
    if count > MAX_HEADERS:
        raise Malformed("a frame has too many headers")
    at += 1
    headers = []
    for _ in range(count):
        name_bytes = data[at]
        name_end = at + 1 + name_bytes
        (value_bytes,) = _U16.unpack_from(data, name_end)
        if not 0 < name_bytes <= MAX_HEADER_NAME_BYTES or value_bytes > MAX_HEADER_VALUE_BYTES:
            raise Malformed("a header is outside the limits")
        name = data[at + 1 : name_end].decode()
        at = name_end + 2 + value_bytes
        headers.append((name, data[name_end + 2 : at]))
    end = at + 4 + _U32.unpack_from(data, at)[0]
    if end > len(data):
        raise Malformed("a frame's body is cut short")
    return tuple(headers), data[at + 4 : end]


def request_limit(service: str) -> int:
    """Return the size limit of a request between tallynodes.

    The `net.*` services keep Net's limit of one packet, because they store what they receive.
    """
    return MAX_EVENT_BYTES if service.startswith("net.") else MAX_MESSAGE_BYTES


def encode_request_content(request: RequestFrame, prefix: bytes = b"") -> bytes:
    """Encode what follows a request's prefix. An organisation's proof signs these bytes."""
    name = request.service.encode()
    return b"".join(
        (
            prefix,
            bytes([len(name)]),
            name,
            _TERMS.pack(request.deadline_ns, request.flags),
            _encode_content(request.headers, request.body),
        )
    )


def encode_request(request: RequestFrame, limit: int = MAX_EVENT_BYTES) -> bytes:
    prefix = _PREFIX.pack(_REQUEST, request.origin, request.call_id, request_hash(request.service))
    frame = encode_request_content(request, prefix)
    if len(frame) > limit:
        whose = "Net's" if limit == MAX_EVENT_BYTES else "the"
        raise TooLarge(f"the frame takes {len(frame)} bytes, and {whose} limit is {limit}")
    return frame


def encode_cancel(origin: int, call_id: int, service: str) -> bytes:
    return _PREFIX.pack(_CANCEL, origin, call_id, request_hash(service))


def encode_response(response: Response) -> bytes:
    """Encode a response without the frame's prefix. Fragments are cut from these bytes."""
    return _U16.pack(response.status) + _encode_content(response.headers, response.body)


def response_prefix(origin: int, call_id: int, channel_hash: int) -> bytes:
    return _PREFIX.pack(_RESPONSE, origin, call_id, channel_hash)


def decode_response(data: bytes, at: int = 0) -> Response:
    try:
        headers, body = _decode_content(data, at + 2)
    except (IndexError, struct.error, UnicodeError):
        raise Malformed("a response is cut short or garbled") from None
    return Response(_U16.unpack_from(data, at)[0], body, headers)


def decode(frame: bytes) -> RequestFrame | ResponseFrame | CancelFrame | None:
    """Decode a frame. Return None for a frame of a streaming call, which we do not support."""
    try:
        kind, origin, call_id, channel_hash = _PREFIX.unpack_from(frame)
        if kind == _REQUEST:
            name_end = _PREFIX.size + 1 + frame[_PREFIX.size]
            service = frame[_PREFIX.size + 1 : name_end].decode()
            deadline_ns, flags = _TERMS.unpack_from(frame, name_end)
            headers, body = _decode_content(frame, name_end + _TERMS.size)
            if channel_hash != request_hash(service):
                raise Malformed("a request is on another service's channel")
            return RequestFrame(origin, call_id, service, deadline_ns, flags, headers, body)
    except (IndexError, struct.error, UnicodeError):
        raise Malformed("a frame is cut short or garbled") from None
    if kind == _RESPONSE:
        return ResponseFrame(call_id, decode_response(frame, _PREFIX.size))
    if kind == _CANCEL:
        return CancelFrame(call_id)
    if kind in _STREAMING_KINDS:
        return None
    raise Malformed("not an RPC frame")
