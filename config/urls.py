"""Addresses of outside HTTP services. One may hold a key, so no error quotes it."""

import ipaddress
from urllib.parse import urlsplit

from tallynode.config import values

MAX_URL_BYTES = 2048


def service_url(value: object) -> str:
    url = values.text(MAX_URL_BYTES)(value).strip()
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or not url.isascii() or not url.isprintable() or {" ", "\\", "#"} & set(url):
        raise ValueError('must be a URL such as "https://host.example/path"')
    if parts.scheme == "http" and not is_loopback(parts.hostname):
        raise ValueError("must begin with https://; plain HTTP is allowed only on loopback")
    return url


def base_url(value: object) -> str:
    """One that routes are appended to."""
    url = service_url(value)
    if "?" in url or "@" in urlsplit(url).netloc:
        raise ValueError("must have no query, user or password; use facilitator_token_file")
    return url.rstrip("/")


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"
