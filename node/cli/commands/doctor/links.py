"""Checks the node's own port, and its link to each peer."""

import socket
from collections.abc import Iterator

from tallynode.config.model import Config, HostPort, Peer
from tallynode.node.cli.commands.doctor.result import Finding, ok, problem, warning
from tallynode.node.cli.support.reachability import cannot_dial, is_loopback
from tallynode.wire.admin.status import NodeStatus, PeerStatus


def check_port(listen: HostPort) -> Iterator[Finding]:
    """Check that the port is free. This makes sense only while no daemon runs."""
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


def _link(config: Config, peer: Peer, live: PeerStatus | None) -> Finding:
    """`live` is what the running daemon says of the peer, or None if it reports nothing."""
    check = f"peer {peer.name}"
    if live and live.connected:
        return ok(check, f"connected at {live.address}")
    if peer.address is None:
        if live is None:
            way = "is reached through the mesh" if peer.noise_public_key else "dials this node"
            return ok(check, f"has no address, so it {way}")
        if peer.noise_public_key:
            return warning(check, "is not linked", f"`tallynode ping {peer.name}` says why.")
        fix = "Start the peer, and give it this node's address and key: `tallynode id` prints them."
        return warning(check, "has no address in the config, and has not dialled this node", fix)
    obstacle = _obstacle(config.listen, peer.address)
    if live is None:
        if obstacle:
            return warning(check, f"will not be reached at {peer.address}", obstacle)
        return ok(check, f"{peer.address} is a usable address; only a running daemon dials it")
    if (silence := live.heard_secs_ago) is not None:
        fix = "Check that the peer still runs there, and that the network between the nodes is up."
        return problem(check, f"silent for {silence:.0f} s at {peer.address}", obstacle or fix)
    fix = (
        f"Check that the peer runs there, and that UDP port {peer.address.port} is open. A wrong "
        "mesh key or Noise key has the same effect. To compare both keys, `join` with a new "
        "invitation from the peer."
    )
    return problem(check, f"has never answered at {peer.address}", obstacle or fix)


def check_links(config: Config, status: NodeStatus | None) -> Iterator[Finding]:
    live = {peer.node_id: peer for peer in status.peers} if status else {}
    for peer in config.peers:
        yield _link(config, peer, live.get(str(peer.node_id)))
