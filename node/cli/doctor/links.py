"""The node's own port, and its link to each peer."""

import ipaddress
import socket
from collections.abc import Iterator, Mapping
from typing import Any

from tallynode.config.model import Config, HostPort, Peer
from tallynode.node.cli.doctor.result import Finding, ok, problem, warning


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"


def cannot_dial(listen: HostPort, peer: HostPort) -> str | None:
    """Why a node that listens there cannot send to that peer, as far as the addresses tell."""
    if ":" in peer.host and ":" not in listen.host:
        return f"`listen` is {listen}, which reaches no IPv6 address; use [::]:{listen.port}."
    if is_loopback(listen.host) and not is_loopback(peer.host):
        return f"`listen` is {listen}, which reaches no other host; use 0.0.0.0:{listen.port}."
    return None


def port(listen: HostPort) -> Iterator[Finding]:
    """Only while no daemon runs."""
    try:
        found = socket.getaddrinfo(listen.host, listen.port, type=socket.SOCK_DGRAM)
        family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except OSError as error:
        fix = "Change `listen` under [node] to a free port on one of this host's addresses."
        yield problem("port", f"cannot listen on {listen}: {error.strerror}", fix)
    else:
        yield ok("port", f"{listen} is free")


def _obstacle(listen: HostPort, address: HostPort) -> str | None:
    try:
        host = str(socket.getaddrinfo(address.host, None, type=socket.SOCK_DGRAM)[0][4][0])
    except OSError as error:
        return f"{address.host} does not resolve ({error.strerror}); correct its address."
    return cannot_dial(listen, HostPort(host, address.port) if is_loopback(host) else address)


def _link(config: Config, peer: Peer, live: Mapping[str, Any] | None) -> Finding:
    check = f"peer {peer.name}"
    if live and live["connected"]:
        return ok(check, f"connected at {live['address']}")
    if peer.address is None:
        if live is None:
            way = "is reached through the mesh" if peer.noise_public_key else "dials us"
            return ok(check, f"has no address, so it {way}")
        if peer.noise_public_key:
            return warning(check, "is not linked", f"`tallynode ping {peer.name}` says why.")
        fix = "Start it, and give it this node's address and key: `tallynode id` prints them."
        return warning(check, "has not dialled us, and we have no address for it", fix)
    obstacle = _obstacle(config.listen, peer.address)
    if live is None:
        if obstacle:
            return warning(check, f"will not be reached at {peer.address}", obstacle)
        return ok(check, f"{peer.address} is a usable address; only a running daemon dials it")
    if (silence := live["heard_secs_ago"]) is not None:
        fix = "See whether it still runs there, and whether the network between you is up."
        return problem(check, f"silent for {silence:.0f} s at {peer.address}", obstacle or fix)
    fix = (
        f"See that it runs there, and that UDP port {peer.address.port} is open. A wrong mesh key "
        "or Noise key looks the same: `join` with a new invitation from it compares both."
    )
    return problem(check, f"has never answered at {peer.address}", obstacle or fix)


def links(config: Config, status: Mapping[str, Any] | None) -> Iterator[Finding]:
    live = {it["node_id"]: it for it in status["peers"]} if status else {}
    for peer in config.peers:
        yield _link(config, peer, live.get(str(peer.node_id)))
