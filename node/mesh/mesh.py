"""The mesh as the rest of the daemon sees it."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import trio

from tallynode.config.model import RELAY_BYTES_PER_SEC, HostPort, Peer
from tallynode.node.mesh import views
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.gossip.receive import Hearsay
from tallynode.node.mesh.gossip.send import Gossip
from tallynode.node.mesh.link.links import Links
from tallynode.node.mesh.link.ping import PingResult, ping
from tallynode.node.mesh.receive import Reception
from tallynode.node.mesh.relay import Relay
from tallynode.node.mesh.rpc.batch import serve_series
from tallynode.node.mesh.rpc.calls import Call, CallFailed
from tallynode.node.mesh.rpc.dispatch import Dispatcher, Handler
from tallynode.node.mesh.udp import Transport
from tallynode.node.mesh.views import AnnouncedNode, PeerView
from tallynode.wire.identity import Identity
from tallynode.wire.rpc import series
from tallynode.wire.rpc.frames import Headers, Response
from tallynode.wire.transport.announcement import service_tag
from tallynode.wire.trust import Trust

__all__ = ["AnnouncedNode", "Mesh", "PeerView"]

log = logging.getLogger(__name__)


class Mesh:
    """Without `seals` it is to others what a Net node is, which tests need."""

    def __init__(
        self,
        *,
        identity: Identity,
        psk: bytes,
        peers: Sequence[Peer],
        transport: Transport,
        now_ns: Callable[[], int],
        random: Callable[[int], bytes],
        counters: Counter[str],
        address: HostPort | None = None,
        relay_bytes_per_sec: int = RELAY_BYTES_PER_SEC,
        seals: bool = True,
    ) -> None:
        self._context = context = MeshContext(
            identity, psk, transport, now_ns, random, counters, seals
        )
        self.peer_store = context.peer_store
        self._dispatcher = Dispatcher(context)
        self._links = links = Links(context)
        self._relay = relay = Relay(context, relay_bytes_per_sec)
        self._gossip = gossip = Gossip(context, links, relay)
        hearsay = Hearsay(context, links, gossip, relay)
        self._reception = Reception(context, links, self._dispatcher, hearsay, relay)
        links.configure(peers)
        context.announcer.set_address(address)

    def serve(self, service: str, handler: Handler) -> None:
        self._dispatcher.handlers[service] = handler
        self._context.announcer.add_tag(service_tag(service))

    def serve_series(self) -> None:
        self.serve(series.SERVICE, partial(serve_series, self._dispatcher.handlers))

    def set_peers(self, peers: Sequence[Peer]) -> None:
        """Drops no live link. A changed address or key is used from the next dial."""
        self._links.configure(peers)

    def set_address(self, address: HostPort | None) -> None:
        """Without one that others can dial, we announce where a neighbour sees us."""
        self._context.announcer.set_address(address)

    def set_relay_rate(self, bytes_per_sec: int) -> None:
        """At 0 we pass on nothing: no packet, announcement or route."""
        relayed = bool(self._relay.bytes_per_sec)
        if bytes_per_sec != self._relay.bytes_per_sec:
            self._relay.set_rate(bytes_per_sec)
        if relayed != bool(bytes_per_sec) and self._gossip.neighbours:
            self._gossip.spread_all(trio.current_time())

    def set_metadata(self, metadata: Mapping[str, str]) -> list[str]:
        """Announce these from now on. Returns the keys that are left out for lack of room."""
        if left_out := self._context.announcer.set_metadata(metadata):
            log.warning("our announcement has no room for %d of its entries", len(left_out))
        return left_out

    def peers(self) -> list[PeerView]:
        now, links = trio.current_time(), self._links.by_node.values()
        return [views.peer_view(self._context, it, now) for it in links if it.peer or it.current]

    def providers(self, service: str | None) -> list[AnnouncedNode]:
        """The other nodes that announce this RPC service, such as `net.a2a.task`, or all."""
        context, now = self._context, trio.current_time()
        return [
            views.announced(context, entry, self._links.by_node.get(entry.said.node_id), now)
            for entry in context.directory.entries(now)
            if service is None or service_tag(service) in entry.said.tags
        ]

    def knows(self, node_id: int) -> bool:
        """Whether it is configured, connected or announced."""
        link = self._links.by_node.get(node_id)
        if link is not None and (link.peer or link.current or link.dialler.contact):
            return True
        return self._context.directory.get(node_id, trio.current_time()) is not None

    def announces(self, node_id: int, service: str) -> bool:
        """Whether we have a link to it, and it announces this service."""
        link = self._links.by_node.get(node_id)
        if link is None or link.current is None:
            return False
        entry = self._context.directory.get(node_id, trio.current_time())
        return service_tag(service) in (entry.said.tags if entry else link.current.tags)

    async def supports(self, node_id: int, service: str, timeout: float = 30.0) -> bool:
        """Whether the peer serves this `tally.*` service. Raises `CallFailed` without a link."""
        await trio.lowlevel.checkpoint_if_cancelled()
        link = self._links.get_or_create(node_id)
        if not link.is_introduced():
            with link.awaited(), trio.move_on_after(timeout):
                while not link.is_introduced():
                    await link.changed.wait()
        if not link.is_introduced():
            raise CallFailed(f"no link to {link} within {timeout:g} s", sent=False)
        return self.announces(node_id, service)

    def trust(self, node_id: int) -> Trust:
        """Of the session that a call would take now."""
        link = self._links.by_node.get(node_id)
        return link.current.trust if link and link.current else Trust.CLAIMED

    def proven(self, node_id: int) -> Trust:
        """The best that this node has ever proved to us, or CLAIMED."""
        link = self._links.by_node.get(node_id)
        return max(
            self.peer_store.pins.get(node_id, Trust.CLAIMED), link.floor if link else Trust(0)
        )

    def forget(self, node_id: int) -> Trust | None:
        """Take the node for a newcomer from now on. Returns the pin that it had."""
        self._context.directory.remove(node_id)
        if link := self._links.by_node.get(node_id):
            link.reset()
        return self.peer_store.unpin(node_id)

    async def ping(self, node_id: int, count: int, timeout: float) -> PingResult:
        return await ping(self._links.get_or_create(node_id), count, timeout)

    async def call(
        self,
        node_id: int,
        service: str,
        body: bytes | Callable[[], bytes],
        *,
        headers: Headers = (),
        timeout: float = 30.0,
    ) -> Response:
        """The first answer to any attempt, whatever its status. Raises `CallFailed`.

        The peer may run the request more than once, but always on one session, and so in one
        process. A callable body is called for each attempt.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        link = self._links.get_or_create(node_id)
        return await Call(self._context, link, service, body, headers, timeout).make()

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        self._context.announcer.begin(self.peer_store.epoch)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._gossip.run)
            with self._links.running_in(nursery):
                task_status.started()
                await self._reception.run(nursery)
