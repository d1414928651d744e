"""`tally.series`: several calls in one request, served in order until one is refused."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.rpc.frames import Headers, Response

SERVICE = "tally.series"
MAX_CALLS = 4
MAX_HEADERS = 8


class SeriesCall(Struct, frozen=True, array_like=True):
    """One call of a series."""

    service: str
    body: bytes
    headers: Annotated[Headers, Meta(max_length=MAX_HEADERS)] = ()


class _Request(Struct, frozen=True):
    calls: Annotated[tuple[SeriesCall, ...], Meta(min_length=1, max_length=MAX_CALLS)]


class _Reply(Struct, frozen=True):
    responses: Annotated[list[tuple[int, bytes, Headers]], Meta(min_length=1, max_length=MAX_CALLS)]


def write_request(calls: Sequence[SeriesCall]) -> bytes:
    return dump(_Request(tuple(calls)))


def read_request(body: bytes) -> tuple[SeriesCall, ...]:
    return load(body, _Request).calls


def write_reply(responses: Sequence[Response]) -> bytes:
    return dump(_Reply([(each.status, each.body, each.headers) for each in responses]))


def read_reply(body: bytes) -> list[Response]:
    """Return the responses in order. There may be fewer than there were calls, but not none."""
    return [Response(*fields) for fields in load(body, _Reply).responses]
