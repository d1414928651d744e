"""Typed values to msgpack and back, for the bodies of `tally.*` calls and journal records."""

from typing import TypeVar

import msgspec

from tallynode.wire.errors import Malformed

T = TypeVar("T")


def dump(value: object) -> bytes:
    return msgspec.msgpack.encode(value)


def load(data: bytes | msgspec.Raw, kind: type[T]) -> T:
    """Decode `data` as a `kind`, or raise Malformed.

    For bytes from a peer, `kind` must not contain `Any`. The decoder allocates what an array claims
    to hold, and without a type to bound the nesting, false claims could take gigabytes. Give a
    field of unknown type the type `msgspec.Raw`.
    """
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Malformed(str(error)) from None
