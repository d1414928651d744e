"""msgpack, for the bodies of our own services and of journal records."""

from typing import Any, TypeVar

import msgpack
import msgspec

from tallynode.wire.errors import Malformed

T = TypeVar("T")

_skim = msgspec.msgpack.Decoder(msgspec.Raw).decode  # Checks the structure, and builds nothing.


def plain(value: object) -> Any:
    """A typed value as dicts, lists and scalars."""
    return msgspec.to_builtins(value, builtin_types=(bytes,))


def typed(value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        raise Malformed(str(error)) from None


def pack(value: Any) -> bytes:
    data: bytes = msgpack.packb(value)
    return data


def unpack(data: bytes) -> Any:
    try:
        # msgpack makes room for all that an array claims. Nested false claims would take gigabytes.
        _skim(data)
        return msgpack.unpackb(data)
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
        raise Malformed(f"not msgpack: {str(error) or type(error).__name__}") from None


def dump(value: object) -> bytes:
    """As `pack(plain(value))`, in one pass."""
    return msgspec.msgpack.encode(value)


def load(data: bytes, kind: type[T]) -> T:
    """As `typed(unpack(data), kind)`, in one pass."""
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Malformed(str(error)) from None
