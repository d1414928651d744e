"""Turning a follower of an order or of a sold task into a stream of JSON lines."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Protocol

from msgspec import Struct

from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Key
from tallynode.node.admin.http.routing import LineStream
from tallynode.wire import json_codec


class Follower(Protocol):
    """Gives the events of an order or of a sold task, and an empty list after the last."""

    async def next(self) -> Sequence[Struct]: ...


class MovingFollower:
    """Follows the order at `key`, and then any order to which `buy any` has moved the task."""

    def __init__(
        self, key: Key, current_key: Callable[[], Awaitable[Key]], follow: Callable[[Key], Follower]
    ) -> None:
        self.key = key
        self._current_key = current_key
        self._follow = follow
        self._follower = follow(key)

    async def next(self) -> Sequence[Struct]:
        while not (events := await self._follower.next()):
            if (key := await self._current_key()) == self.key:
                break
            self.key, self._follower = key, self._follow(key)
        return events


def encode_lines(lines: Iterable[Struct]) -> bytes:
    return b"".join(json_codec.encode(line) + b"\n" for line in lines)


def stream_of(follower: Follower, last_line: Callable[[], Awaitable[Struct]]) -> LineStream:
    """Return a stream of the follower's events. A journal fault ends it without its last line."""

    async def chunks() -> AsyncGenerator[bytes, None]:
        with suppress(JournalUnavailable):
            while events := await follower.next():
                yield encode_lines(events)
            yield encode_lines([await last_line()])

    return LineStream(chunks())
