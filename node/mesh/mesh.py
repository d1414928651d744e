"""The mesh's interface for the rest of the daemon."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NoReturn

import trio

from tallynode.config.model import RELAY_BYTES_PER_SEC, HostPort, OrganisationSettings, Peer
from tallynode.node.mesh import views
from tallynode.node.mesh.announcer import Announcer
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.gossip.receive import GossipReceiver
from tallynode.node.mesh.gossip.send import GossipSender
from tallynode.node.mesh.link import duplicates
from tallynode.node.mesh.link.link import Link
from tallynode.node.mesh.link.links import Links
from tallynode.node.mesh.link.ping import PingResult, ping
from tallynode.node.mesh.membership.sessions import MemberSessions
from tallynode.node.mesh.organisation import MEMBERSHIP_WAIT_SECS, Organisation
from tallynode.node.mesh.peer_store import PeerStore
from tallynode.node.mesh.receive import DatagramReceiver
from tallynode.node.mesh.relay import Relay
from tallynode.node.mesh.rpc.batch import serve_series
from tallynode.node.mesh.rpc.calls import CallFailed, RpcClient
from tallynode.node.mesh.rpc.dispatch import Dispatcher, Handler, Request
from tallynode.node.mesh.udp import Transport
from tallynode.node.mesh.views import AnnouncedNode, PeerView
from tallynode.wire.identity import Identity
from tallynode.wire.members.keyring import Keyring
from tallynode.wire.organisation import call_proof
from tallynode.wire.rpc import series
from tallynode.wire.rpc.frames import Headers, Response
from tallynode.wire.transport.announcement import service_tag
from tallynode.wire.transport.routing import ip_of
from tallynode.wire.trust import Trust

__all__ = ["AnnouncedNode", "Mesh", "PeerView"]

log = logging.getLogger(__name__)

REMOVED_PAUSE_SECS = 1.0


class Mesh:
    """This node's presence on the mesh: it serves RPC services, calls peers and finds nodes.

    `address` is where others can dial this node. Without a dialable address, the node announces
    the address at which a neighbour sees it. The `set_` methods apply a reloaded config.
    """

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
        name: str | None = None,
        organisation: OrganisationSettings | None = None,
        address: HostPort | None = None,
        relay_bytes_per_sec: int = RELAY_BYTES_PER_SEC,
    ) -> None:
        self.peer_store = PeerStore(identity, psk, counters)
        announcer = Announcer(identity, address, now_ns, random, self._announcement_changed)
        self.organisation = Organisation(identity, now_ns, counters)
        self._context = context = MeshContext(
            identity,
            Keyring(psk),
            transport,
            now_ns,
            random,
            counters,
            announcer,
            self.peer_store,
            self.organisation,
        )
        self._relay = relay = Relay(context, relay_bytes_per_sec)
        self._gossip = gossip = GossipSender(context, relay)
        self._links = links = Links(context, peers, self._link_changed)
        self.member_sessions = MemberSessions(context, links, gossip)
        self.duplicate_reports = duplicates.DuplicateReports()
        self._client = RpcClient(context)
        self._dispatcher = Dispatcher(context)
        self._receiver = DatagramReceiver(
            context,
            links,
            self._client,
            self._dispatcher,
            GossipReceiver(context, links, gossip, relay),
            relay,
            self.member_sessions,
        )
        self.set_name(name)
        self.set_organisation(organisation)
        # Peers can then tell this process from another with the same key, and report that to us.
        announcer.add_tag(duplicates.new_process_tag(random))
        self.serve(duplicates.SERVICE, self.duplicate_reports.handle)

    def serve(self, service: str, handler: Handler) -> None:
        """Answer calls to this RPC service with `handler`, and announce the service."""
        self._dispatcher.handlers[service] = handler
        self._context.announcer.add_tag(service_tag(service))

    def serve_protected(self, service: str, handler: Handler) -> None:
        """Serve an RPC service for buyers, which an organisation may reserve for its members."""

        async def admit(request: Request) -> Response:
            if request.membership is None and self.organisation.sells_only_to_members:
                self._context.counters["refused_not_in_organisation"] += 1
                return call_proof.DENIED
            return await handler(request)

        if service.startswith("net."):
            self._dispatcher.handlers[service] = admit
            self._context.announcer.add_private_tag(service_tag(service))
        else:  # Every tallynode has the same extensions, so their tags reveal nothing.
            self.serve(service, admit)

    def serve_series(self) -> None:
        """Serve `tally.series`, with which a peer makes several calls in one round trip."""
        self.serve(series.SERVICE, partial(serve_series, self._dispatcher.handlers))

    def set_peers(self, peers: Sequence[Peer]) -> None:
        """Replace the configured peers. Live links stay; the next dial uses the new settings."""
        self._links.configure(peers)

    def set_address(self, address: HostPort | None) -> None:
        self._context.announcer.set_configured_address(address)

    def set_name(self, name: str | None) -> None:
        self._context.announcer.set_name(name)

    def set_organisation(self, settings: OrganisationSettings | None) -> None:
        self.organisation.configure(settings)
        self._context.announcer.set_organisation(settings)

    def set_relay_rate(self, bytes_per_sec: int) -> None:
        """At a rate of 0, this node forwards no packet, announcement or route."""
        previous = self._relay.bytes_per_sec
        if bytes_per_sec != previous:
            self._relay.set_rate(bytes_per_sec)
        if bool(previous) != bool(bytes_per_sec) and self._gossip.neighbours:
            self._gossip.queue_all_updates(trio.current_time())

    def set_metadata(self, metadata: Mapping[str, str]) -> list[str]:
        """Announce this metadata. Return the keys that are left out for lack of room."""
        if left_out := self._context.announcer.set_metadata(metadata):
            log.warning("our announcement has no room for %d of its entries", len(left_out))
        return left_out

    def peers(self) -> list[PeerView]:
        """Return the peers that are configured or connected."""
        now = trio.current_time()
        return [
            views.peer_view(self._context, link, now)
            for link in self._links.by_node.values()
            if link.peer or link.current
        ]

    def providers(self, service: str | None) -> list[AnnouncedNode]:
        """Return the other nodes that announce this RPC service, or all other nodes for None."""
        context, links, now = self._context, self._links.by_node, trio.current_time()
        return [
            views.announced_node(context, entry, links.get(entry.announcement.node_id), now)
            for entry in context.directory.entries(now)
            if service is None
            or service_tag(service) in entry.announcement.tags
            or service_tag(service) in self.organisation.private_tags(entry.announcement.node_id)
        ]

    def announced_name(self, node_id: int) -> str | None:
        """Return the name that a node announces. Show the name, but never decide anything by it."""
        entry = self._context.directory.get(node_id, trio.current_time())
        return entry.name if entry else None

    def entity(self, node_id: int) -> bytes | None:
        """Return the public key of a linked node, if the node has announced or proved one."""
        link = self._links.by_node.get(node_id)
        return link.entity if link else None

    def announces_host(self, node_id: int, host: str | None) -> bool:
        """Return whether the node's signed announcement names this IP address as its own."""
        entry = self._context.directory.get(node_id, trio.current_time())
        announced = ip_of(entry.address.host) if entry and entry.address else None
        return announced is not None and host is not None and announced == ip_of(host)

    def knows(self, node_id: int) -> bool:
        """Return whether the node is configured, connected or announced."""
        link = self._links.by_node.get(node_id)
        if link is not None and (link.peer or link.current or link.dialer.contact):
            return True
        return self._context.directory.get(node_id, trio.current_time()) is not None

    def is_removed(self, node_id: int) -> bool:
        """Return whether the mesh's owner has removed the node."""
        return node_id in self._context.keyring.removed

    def announces(self, node_id: int, service: str) -> bool:
        """Return whether we have a link to the node, and the node announces this RPC service."""
        link = self._links.by_node.get(node_id)
        if link is None or link.current is None:
            return False
        entry = self._context.directory.get(node_id, trio.current_time())
        return service_tag(service) in (entry.announcement.tags if entry else link.current.tags)

    async def supports(self, node_id: int, service: str, timeout: float = 30.0) -> bool:
        """Link to the peer if necessary, and return whether it serves this `tally.*` service.

        Raises CallFailed if there is no link within `timeout`.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if self.is_removed(node_id):
            await self._fail_call_to_removed(node_id, timeout)
        link = self._links.get_or_create(node_id)
        if not link.knows_services():
            with link.needed(), trio.move_on_after(timeout):
                while not link.knows_services():
                    await link.changed.wait()
            if not link.knows_services():
                raise CallFailed(f"no link to {link} within {timeout:g} s{link.where}", sent=False)
        return self.announces(node_id, service)

    async def provider_refusal(self, node_id: int) -> str | None:
        """Return why our organisation's rules forbid buying from a node, if they do.

        If the node's private announcement could change the answer, link to the node and wait.
        """
        organisation = self.organisation
        if organisation.provider_refusal(node_id) is None:
            return None
        link = self._links.get_or_create(node_id)
        with link.needed(), trio.move_on_after(MEMBERSHIP_WAIT_SECS):
            while not organisation.has_heard_from(node_id):
                await link.changed.wait()
        return organisation.provider_refusal(node_id)

    def clock_ahead_secs(self, node_id: int) -> float | None:
        """Return how far a linked peer's clock is ahead of ours, or None if that is not known."""
        if (link := self._links.by_node.get(node_id)) is None:
            return None
        return views.clock_ahead_secs(self._context, link, trio.current_time())

    def proven(self, node_id: int) -> Trust:
        """Return the highest trust level that the node has ever proved to us, or CLAIMED."""
        pinned = self.peer_store.pins.get(node_id, Trust.CLAIMED)
        link = self._links.by_node.get(node_id)
        return max(pinned, link.required_trust) if link else pinned

    def forget(self, node_id: int) -> Trust | None:
        """Treat the node as one that has never proved anything. Return the pin that it had."""
        self._context.directory.remove(node_id)
        if link := self._links.by_node.get(node_id):
            link.forget_trust()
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
        """Return the first response to any attempt, whatever its status, or raise CallFailed.

        The peer may run the request more than once. All attempts use one session, so they all
        reach the same process. If `body` is a function, it is called once for each attempt.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if self.is_removed(node_id):
            await self._fail_call_to_removed(node_id, timeout)
        link = self._links.get_or_create(node_id)
        return await self._client.call(link, service, body, headers, timeout)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        self._context.announcer.start(self.peer_store.epoch)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._gossip.run)
            with self._links.running_in(nursery):
                task_status.started()
                await self._receiver.run(nursery)

    async def _fail_call_to_removed(self, node_id: int, timeout: float) -> NoReturn:
        # A caller may repeat a failed call at once, so the failure must take some time.
        await trio.sleep(min(max(timeout, 0), REMOVED_PAUSE_SECS))
        raise CallFailed(f"the mesh's owner has removed {node_id}", sent=False)

    def _link_changed(self, link: Link) -> None:
        self._gossip.link_changed(link)
        self.member_sessions.notify_change()

    def _announcement_changed(self) -> None:
        self._gossip.announce_soon()
