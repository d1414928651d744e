"""What the daemon and its runner say to each other: msgpack, each message behind its length."""

from collections.abc import AsyncIterator
from typing import Generic, TypeVar

import msgspec
import trio
from msgspec import Struct

from tallynode.node.executors.launcher import Answer, Job, Outcome, Program

# The two ends differ only if tallynode was upgraded under a running daemon.
VERSION = 2
MAX_FRAME_BYTES = 65 << 20  # Above the longest prompt, and the largest output held in memory.
_LENGTH_BYTES = 4
_READ_BYTES = 1 << 18

T = TypeVar("T")


class Run(Struct, tag=True):
    call: int
    job: Job


class Ask(Struct, tag=True):
    call: int
    argv: tuple[str, ...]
    directory: str
    document: bytes


class Cancel(Struct, tag=True):
    call: int


class Keep(Struct, tag=True):
    """Sent first, and after each reload."""

    programs: frozenset[Program]
    log_level: int  # The runner cannot read the config.


class Hello(Struct, tag=True):
    """No earlier task is left, and the runner reads from now on."""

    version: int


class Reply(Struct, tag=True):
    call: int
    ending: Outcome | None = None
    answer: Answer | None = None
    why_no_answer: str = ""


class Piece(Struct, tag=True):
    """The next bytes of a result that is a file. Its Reply follows the last."""

    call: int
    data: bytes


class BadFrame(Exception):
    """The other end broke the protocol."""


def pack(message: Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_LENGTH_BYTES) + body


class Reader(Generic[T]):
    """The messages of a stream, until it ends. Half a message is no message."""

    def __init__(self, stream: trio.abc.ReceiveStream, decoder: msgspec.msgpack.Decoder[T]) -> None:
        self._stream = stream
        self._decoder = decoder
        self._buffer = bytearray()

    def __aiter__(self) -> AsyncIterator[T]:
        return self

    async def __anext__(self) -> T:
        length = int.from_bytes(await self._take(_LENGTH_BYTES))
        if length > MAX_FRAME_BYTES:
            raise BadFrame(f"a message is over the limit of {MAX_FRAME_BYTES} bytes")
        try:
            return self._decoder.decode(await self._take(length))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadFrame(f"a message is malformed: {error!r}") from None

    async def _take(self, count: int) -> bytearray:
        while len(self._buffer) < count:
            try:
                chunk = await self._stream.receive_some(_READ_BYTES)
            except trio.BrokenResourceError:
                chunk = b""
            if not chunk:
                raise StopAsyncIteration
            self._buffer += chunk
        taken = self._buffer[:count]
        del self._buffer[:count]
        return taken


Request = Run | Ask | Cancel | Keep
REQUESTS: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
Said = Hello | Reply | Piece
REPLIES: msgspec.msgpack.Decoder[Said] = msgspec.msgpack.Decoder(Said)
