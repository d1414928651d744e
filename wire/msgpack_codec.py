"""Typed values to msgpack and back, for the bodies of `tally.*` calls and journal records."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import msgspec

from tallynode.wire.errors import Malformed

T = TypeVar("T")

# Without this, msgspec would analyse a union or a list again for each value.
_decoder: Callable[[Any], msgspec.msgpack.Decoder[Any]] = cache(msgspec.msgpack.Decoder)


def dump(value: object) -> bytes:
    return msgspec.msgpack.encode(value)


def load(data: bytes | msgspec.Raw, kind: type[T]) -> T:
    """Decode `data` as a `kind`, or raise Malformed.

    Give a field whose type is not known yet the type `msgspec.Raw`, and load that field later.
    Nothing is then built from a peer's bytes until a type bounds what they may hold.
    """
    try:
        value: T = _decoder(kind).decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Malformed(str(error)) from None
    return value
