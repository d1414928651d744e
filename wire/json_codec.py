"""JSON as Net reads and writes it."""

import json
import math
from functools import partial
from typing import Annotated, Any, NoReturn, TypeVar

import msgspec

from tallynode.wire.errors import Malformed

T = TypeVar("T")

MAX_U64 = 2**64 - 1
MAX_DEPTH = 64

# `parse` refuses integers above MAX_U64, so only the lower bound is left to check.
U64 = Annotated[int, msgspec.Meta(ge=0)]
Hex32 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) != len(pairs):
        raise ValueError("an object repeats a key")
    return members


def _integer(digits: str) -> int:
    if len(digits) > 20 or not -(2**63) <= (number := int(digits)) <= MAX_U64:
        raise ValueError("an integer does not fit 64 bits")
    return number


def _constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _finite(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise ValueError("a number is out of range")
    return number


def _fraction(digits: str) -> NoReturn:
    raise ValueError("a signed document holds whole numbers only")


_strict = partial(
    json.JSONDecoder, object_pairs_hook=_object, parse_int=_integer, parse_constant=_constant
)
_DECODERS = {True: _strict(parse_float=_finite), False: _strict(parse_float=_fraction)}
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [x for c in containers for x in (c.values() if isinstance(c, dict) else c)]
    raise ValueError(_TOO_DEEP)


def parse(data: bytes, *, floats: bool = True) -> Any:
    """Read JSON, refusing what Python would let through and Net would not."""
    try:
        value = _DECODERS[floats].decode(data.decode())
        if data.count(b"[") + data.count(b"{") > MAX_DEPTH:
            _check_depth(value)
        if b"\\u" in data:
            encode(value)  # This fails on a lone surrogate, which cannot be hashed or stored.
    except RecursionError:
        raise Malformed(_TOO_DEEP) from None
    except UnicodeError:
        raise Malformed("the text is not valid Unicode") from None
    except ValueError as error:
        raise Malformed(str(error)) from None
    return value


def convert(value: Any, kind: type[T]) -> T:
    """Check parsed JSON against a type. Unknown keys are dropped, and nothing is coerced."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise Malformed(str(error)) from None


def decode(data: bytes, kind: type[T]) -> T:
    return convert(parse(data), kind)


def encode(value: object) -> bytes:
    """Write compact JSON with raw UTF-8, and with keys in the order given."""
    return msgspec.json.encode(value)


def canonical(value: object) -> bytes:
    """Write JSON as `encode` does, but with sorted keys. Payment signatures cover this form."""
    return msgspec.json.encode(value, order="sorted")
