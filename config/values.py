"""Single values of node.toml. Each parser raises ValueError, with the cause and the fix."""

import ipaddress
import re
import unicodedata
from collections.abc import Callable

from tallynode.config.keys import parse_key
from tallynode.config.model import HostPort
from tallynode.wire.payments.units import MAX_AMOUNT

# Fixed by Net.
MAX_NODE_ID = 2**64 - 1

# Ours.
MAX_SECONDS = 100 * 36525 * 864  # 100 years of 365.25 days.
MAX_NAME_BYTES = 64
_SHOWN_CHARACTERS = 80

_LABEL = r"(?!-)[a-z0-9_-]{1,63}(?<!-)"
_HOST_NAME = re.compile(rf"{_LABEL}(\.{_LABEL})*\.?")
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:\[\]]+)):(?P<port>[0-9]{1,5})")


def show(value: object) -> str:
    """A value as an error may quote it: short, and with nothing that a terminal would obey."""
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
    if found != found.strip():  # Nobody would see why it differs from the name that they type.
        raise ValueError(f"must not begin or end with blank space, but is {show(found)}")
    return found


def word(value: object) -> str:
    found = name(value)
    if any(character.isspace() for character in found):
        raise ValueError(f"must have no blank space, but is {show(found)}")
    return found


def _decimal(value: object, high: int, high_name: str, fix: str) -> int:
    if isinstance(value, str) and re.fullmatch(r"[0-9]+", value.strip()):
        # One digit more than the limit has is enough to be over it.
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


def listen_address(value: object) -> HostPort:
    match = _ADDRESS.fullmatch(string(value).strip())
    if match is None:
        raise ValueError(
            'must be host:port, such as "127.0.0.1:7450", "seller.example:7450" or "[::1]:7450", '
            f"not {show(value)}"
        )
    port = int(match["port"])
    if port > 65535:
        raise ValueError(f"has port {port}; the highest is 65535")
    return HostPort(_ipv6(match["ipv6"]) if match["ipv6"] else _host(match["host"]), port)


def remote_address(value: object) -> HostPort:
    """An address that someone sends to."""
    address = listen_address(value)
    if address.port == 0:
        raise ValueError("has port 0, which only `listen` may have")
    if address.host in ("0.0.0.0", "::"):
        raise ValueError(f"{address.host} is only for `listen`; give the host's own address")
    return address


def _ipv6(host: str) -> str:
    if not host.isprintable():
        raise ValueError(f"{show(host)} is not an IPv6 address")
    try:
        return str(ipaddress.IPv6Address(host))
    except ValueError:
        raise ValueError(f"{show(host)} is not an IPv6 address") from None


def _host(host: str) -> str:
    try:
        # The resolver would read "127.1" and "010.0.0.1" as addresses that were not meant.
        if re.fullmatch(r"[0-9.]+", host):
            return str(ipaddress.IPv4Address(host))
        ascii_name = host.encode("idna").decode().lower() if len(host) <= 253 else ""
    except ValueError:
        ascii_name = ""
    if not _HOST_NAME.fullmatch(ascii_name):
        raise ValueError(f"{show(host)} is neither an IP address nor a host name")
    return ascii_name
