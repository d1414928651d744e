"""Parsers for single values of node.toml.

A parser takes what tomllib read, and returns the checked value. On a bad value it raises ValueError
with the cause and the fix. `Table` puts the name of the key in front of that message.
"""

import re
import unicodedata
from collections.abc import Callable, Mapping
from string import hexdigits
from typing import TypeVar

from attrs import frozen

from tallynode.wire.payments.units import MAX_AMOUNT

T = TypeVar("T")

# Net fixes these numbers.
MAX_NODE_ID = 2**64 - 1
KEY_HEX_DIGITS = 64

# These limits are tallynode's own.
MAX_SECONDS = 100 * 36525 * 864  # 100 years of 365.25 days.
MAX_COUNT = 2**32 - 1
MAX_NAME_BYTES = 64
LOG_LEVELS = ("debug", "info", "warning", "error")
_SHOWN_CHARACTERS = 80


@frozen
class Setting:
    """Marks a field of a settings class as a key of node.toml. `model.py` explains its use."""

    # The key's parser. None means that the function that reads the table parses the key itself.
    parse: Callable[[object], object] | None = None
    hint: str = ""  # What to tell the user if the key is required and missing.


def show(value: object) -> str:
    """Format a value for an error message: short, and with control characters escaped."""
    match value:
        case str():
            return repr(value[:_SHOWN_CHARACTERS]) + "..." * (len(value) > _SHOWN_CHARACTERS)
        case bool():
            return str(value).lower()
        case int() if abs(value) >= 10**_SHOWN_CHARACTERS:
            return "a number that long"
        case list():
            return "a list"
        case dict():
            return "a table"
        case _:
            return str(value)


def string(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"must be a string in quotes, not {show(value)}")
    return value


def boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"must be true or false, without quotes, not {show(value)}")
    return value


def integer(low: int, high: int, unit: str = "") -> Callable[[object], int]:
    def parse(value: object) -> int:
        if type(value) is not int:
            raise ValueError(f"must be a whole number{unit}, without quotes, not {show(value)}")
        if not low <= value <= high:
            raise ValueError(f"must be a number{unit} from {low} to {high}, not {show(value)}")
        return value

    return parse


seconds = integer(1, MAX_SECONDS, " of seconds")
count = integer(0, MAX_COUNT)


def byte_count(high: int) -> Callable[[object], int]:
    return integer(0, high, " of bytes")


def one_of(choices: Mapping[str, T]) -> Callable[[object], T]:
    """Return a parser that looks a word up in `choices`, whatever its letter case."""

    def parse(value: object) -> T:
        if (choice := string(value).lower()) not in choices:
            names = ", ".join(f'"{name}"' for name in choices)
            raise ValueError(f"must be one of {names}, not {show(value)}")
        return choices[choice]

    return parse


def log_level(value: object) -> str:
    if (level := string(value).strip().lower()) not in LOG_LEVELS:
        raise ValueError(f"must be one of {', '.join(LOG_LEVELS)}, not {show(value)}")
    return level


def text(max_bytes: int) -> Callable[[object], str]:
    def parse(value: object) -> str:
        size = len(string(value).encode())
        if size > max_bytes:
            raise ValueError(f"has {size:,} bytes of UTF-8; the limit is {max_bytes:,}")
        return string(value)

    return parse


def name(value: object) -> str:
    found = text(MAX_NAME_BYTES)(value)
    if not found.strip():
        raise ValueError("must not be empty")
    if any(unicodedata.category(character) == "Cc" for character in found):
        raise ValueError(f"must have no control characters, but is {show(found)}")
    # Blank space at either end is invisible, so nobody could tell why a typed name does not match.
    if found != found.strip():
        raise ValueError(f"must not begin or end with blank space, but is {show(found)}")
    return found


def word(value: object) -> str:
    found = name(value)
    if any(character.isspace() for character in found):
        raise ValueError(f"must have no blank space, but is {show(found)}")
    return found


def peer_name(value: object) -> str:
    found = name(value)
    if found.isdigit():
        raise ValueError("must not be all digits, which commands would take for a node id")
    if found.lower() == "any":
        raise ValueError('"any" is reserved; choose another name')
    return found


def _decimal(value: object, high: int, high_name: str, fix: str) -> int:
    if isinstance(value, str) and re.fullmatch(r"[0-9]+", value.strip()):
        # int() refuses very long numbers. One digit more than the limit has already exceeds it.
        number = int(value.strip().lstrip("0")[: len(str(high)) + 1] or "0")
    elif type(value) is int and value >= 0:
        number = value
    else:
        raise ValueError(f"must be {fix}, not {show(value)}")
    if number > high:
        raise ValueError(f"must be at most {high_name}, not {show(value)}")
    return number


def amount(value: object) -> int:
    fix = 'a whole number of atomic units such as "2500": digits with no point, sign or separator'
    return _decimal(value, MAX_AMOUNT, "2^128 - 1", fix)


def node_id(value: object) -> int:
    fix = "the decimal digits that `tallynode id` prints as node_id, in quotes"
    return _decimal(value, MAX_NODE_ID, "2^64 - 1", fix)


def public_key(value: object) -> bytes:
    return parse_key(string(value))


def parse_key(text: str) -> bytes:
    """Decode a key from hex. The error message never quotes the text, which may be a secret."""
    digits = text.strip()
    expected = f"must be {KEY_HEX_DIGITS} hex digits and nothing else"
    for position, character in enumerate(digits, 1):
        if character not in hexdigits:
            raise ValueError(f"{expected}, but character {position} is not a hex digit")
    if len(digits) != KEY_HEX_DIGITS:
        raise ValueError(f"{expected}, but has {len(digits)}")
    return bytes.fromhex(digits)
