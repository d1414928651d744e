"""Binds the node's UDP socket, for the daemon and for the check that `doctor` makes."""

import socket

from tallynode.config.model import HostPort


def _bind(family: socket.AddressFamily, address: tuple[object, ...]) -> socket.socket:
    sock = socket.socket(family, socket.SOCK_DGRAM)
    try:
        if family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        sock.bind(address)
    except OSError:
        sock.close()
        raise
    return sock


def is_own_host(ip: str) -> bool:
    """Return whether an IP address belongs to this host."""
    try:
        _bind(socket.AF_INET6 if ":" in ip else socket.AF_INET, (ip, 0)).close()
    except OSError:
        return False
    return True


def bind_udp(listen: HostPort) -> socket.socket:
    """Return a bound socket, or raise OSError. This blocks while a name is resolved.

    Of a name's addresses, the first that belongs to this host is bound, and IPv4 comes first.
    """
    try:
        found = socket.getaddrinfo(listen.host, listen.port, type=socket.SOCK_DGRAM)
    except UnicodeError as error:
        raise OSError(f"{listen.host!r} is not a host name") from error
    family, _, _, _, address = min(
        found, key=lambda entry: (not is_own_host(str(entry[4][0])), entry[0] != socket.AF_INET)
    )
    return _bind(family, address)
