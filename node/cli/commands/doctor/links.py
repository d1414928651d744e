"""Checks the node's own port, and its link to each peer."""

import socket
from collections.abc import Iterator

from tallynode.config.model import Config, HostPort, Peer
from tallynode.node.cli.commands.doctor.result import Finding, ok, problem, warning
from tallynode.node.cli.support.reachability import cannot_dial
from tallynode.node.support.udp_socket import bind_udp
from tallynode.wire import clocks
from tallynode.wire.admin.status import NodeStatus, PeerStatus

_NEWER_NET_FIX = "Install `net-mesh==0.45.1` or tallynode on that node."


def check_port(listen: HostPort) -> Iterator[Finding]:
    """Check that the port is free. This makes sense only while no daemon runs."""
    try:
        bind_udp(listen).close()
    except OSError as error:
        fix = "Change `listen` under [node] to a free port on one of this host's addresses."
        yield problem("port", f"cannot listen on {listen}: {error.strerror or error}", fix)
    else:
        yield ok("port", f"{listen} is free")


def _obstacle(listen: HostPort, address: HostPort) -> str | None:
    """Say why none of a peer's addresses can be reached, or return None if one may be."""
    try:
        found = socket.getaddrinfo(address.host, None, type=socket.SOCK_DGRAM)
    except OSError as error:
        return f"{address.host} does not resolve ({error.strerror}); correct its address."
    obstacles = [cannot_dial(listen, HostPort(str(entry[4][0]), address.port)) for entry in found]
    return obstacles[0] if all(obstacles) else None


def _link(config: Config, peer: Peer, live: PeerStatus | None) -> Finding:
    """`live` is what the running daemon says of the peer, or None if it reports nothing."""
    check = f"peer {peer.name}"
    if live and live.connected:
        return ok(check, f"connected at {live.address}")
    if live and live.incompatible:
        return problem(check, f"cannot be linked: {live.incompatible}", _NEWER_NET_FIX)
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


def _beyond_the_link(live: PeerStatus) -> Iterator[Finding]:
    """Report what is wrong with a peer that answers. The peer need not be in the config."""
    name, ahead = live.name or live.node_id, live.clock_ahead_secs
    if difference := clocks.difference("this node", name, ahead and -ahead):
        fix = (
            "Quotes may be refused. Turn on time synchronisation on the host whose clock is wrong."
        )
        # Any member of the mesh can link to this node, and must not be able to make `doctor` fail.
        yield (problem if live.name else warning)("clock", difference, fix)
    if live.duplicate:
        detail = f"has a duplicate: a second process with its key runs {live.duplicate}"
        fix = (
            f"This node keeps using the one at {live.address}. Ask its operator to stop the other."
        )
        yield (problem if live.name else warning)(f"peer {name}", detail, fix)


def check_links(config: Config, status: NodeStatus | None) -> Iterator[Finding]:
    live = {peer.node_id: peer for peer in status.peers} if status else {}
    for peer in config.peers:
        yield _link(config, peer, live.get(str(peer.node_id)))
    for linked in live.values():
        yield from _beyond_the_link(linked)
    if status and status.duplicate:
        fix = "Stop one of the two. A copy of a node's directory must not run beside the original."
        yield warning("identity", f"this node has a duplicate: {status.duplicate}", fix)
    refused = status.counters.get("dropped_newer_handshake") if status else None
    if refused and not any(peer.incompatible for peer in live.values()):
        cause = "a node that runs Net 0.47 or later has tried to link; the log names that node"
        yield warning("peers", cause, _NEWER_NET_FIX)
