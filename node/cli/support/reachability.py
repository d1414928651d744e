"""Tells from two addresses alone whether one node can send packets to another."""

import ipaddress

from tallynode.config.model import HostPort


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"


def cannot_dial(listen: HostPort, peer: HostPort) -> str | None:
    """Say why a node that listens on `listen` cannot reach `peer`, or return None if it may."""
    if ":" in peer.host and ":" not in listen.host:
        return f"`listen` is {listen}, which reaches no IPv6 address; use [::]:{listen.port}."
    if is_loopback(listen.host) and not is_loopback(peer.host):
        return f"`listen` is {listen}, which reaches no other host; use 0.0.0.0:{listen.port}."
    return None
