"""Parsers for host:port addresses and URLs. A URL may hold a key, so no error quotes one."""

import ipaddress
import re
from urllib.parse import urlsplit

from tallynode.config import values
from tallynode.config.model import HostPort
from tallynode.config.values import show, string

MAX_URL_BYTES = 2048

_LABEL = r"(?!-)[a-z0-9_-]{1,63}(?<!-)"
_HOST_NAME = re.compile(rf"{_LABEL}(\.{_LABEL})*\.?")
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:\[\]]+)):(?P<port>[0-9]{1,5})")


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
    """Parse an address that packets are sent to, which must name one host and one port."""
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


def service_url(value: object) -> str:
    """Parse the URL of an outside HTTP service, such as a chain's RPC node."""
    url = values.text(MAX_URL_BYTES)(value).strip()
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isascii() or not url.isprintable() or {" ", "\\", "#"} & set(url):
        raise ValueError('must be a URL such as "https://host.example/path"')
    if parts.scheme == "http" and not is_loopback(parts.hostname):
        raise ValueError("must begin with https://; plain HTTP is allowed only on loopback")
    return url


def base_url(value: object) -> str:
    """Parse a URL to which the paths of an API's routes are appended."""
    url = service_url(value)
    if "?" in url or "@" in urlsplit(url).netloc:
        raise ValueError("must have no query, user or password; use facilitator_token_file")
    return url.rstrip("/")


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"
