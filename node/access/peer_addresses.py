"""Decides whether a call comes from an address that its node's [[peers]] entry names."""

import ipaddress
import math
from collections.abc import Iterable

import trio
from attrs import Factory, define

from tallynode.config.model import ANYWHERE, Peer
from tallynode.node.mesh.udp import Transport

RESOLVE_TIMEOUT_SECS = 2.0
FRESH_SECS = 300.0  # A host name is resolved again after this time.
RETRY_SECS = 5.0  # A call from another address has the name resolved again, at most this often.


def plain(host: str) -> str:
    """Remove the prefix that a socket on [::] gives to IPv4 senders."""
    return host.removeprefix("::ffff:")


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(plain(host))
    except ValueError:
        return None


@define
class _Entry:
    """A [[peers]] entry, and the IP addresses for which its host name last stood."""

    peer: Peer
    resolved: frozenset[str] = frozenset()
    resolved_at: float = -math.inf
    lock: trio.Lock = Factory(trio.Lock)


class PeerAddresses:
    """The addresses of the configured peers. A host name is resolved only when a call needs it."""

    def __init__(self, peers: Iterable[Peer], transport: Transport) -> None:
        self._entries = {peer.node_id: _Entry(peer) for peer in peers}
        self._transport = transport

    def is_listed(self, node_id: int) -> bool:
        return node_id in self._entries

    def matches(self, node_id: int, host: str | None) -> bool | None:
        """Return whether the node's entry names `host`, or None if no entry names any address.

        `host` is None for a relayed call, which matches only an entry that allows every address.
        """
        entry = self._entries.get(node_id)
        if entry is None or not (entry.peer.address or entry.peer.calls_from):
            return None
        peer = entry.peer
        if peer.calls_from == ANYWHERE:
            return True
        if host is None:
            return False
        if plain(host) in entry.resolved or (peer.address and peer.address.host == plain(host)):
            return True
        ip = _ip(host)
        return ip is not None and (
            any(ip in network for network in peer.calls_from)
            or (peer.address is not None and ip == _ip(peer.address.host))
        )

    async def resolve_for(self, node_id: int, host: str | None) -> None:
        """Resolve the host name in a node's entry, if that may change the answer of `matches`."""
        entry = self._entries.get(node_id)
        if entry is None or host is None or (address := entry.peer.address) is None:
            return
        if address.host == host or _ip(address.host) is not None:
            return
        async with entry.lock:
            max_age = FRESH_SECS if self.matches(node_id, host) else RETRY_SECS
            if trio.current_time() < entry.resolved_at + max_age:
                return
            with trio.move_on_after(RESOLVE_TIMEOUT_SECS):
                # If the lookup fails, the addresses that were found last time stay in use.
                if found := await self._transport.resolve(address.host, address.port):
                    entry.resolved = frozenset(plain(ip) for ip, _ in found)
            entry.resolved_at = trio.current_time()
