"""Applies the keyring to the mesh's links, and tells the rest of membership about those links."""

import trio

from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.gossip.send import GossipSender
from tallynode.node.mesh.link.links import Links
from tallynode.node.mesh.udp import Address
from tallynode.wire.members.keyring import Keyring
from tallynode.wire.members.roster import SERVICE
from tallynode.wire.members.state import LastAddress
from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.transport.announcement import service_tag
from tallynode.wire.transport.packet import Dropped

# Anyone can send a request to join, and reading one costs a key agreement.
JOINS_PER_SEC = 200
JOINS_PER_SEC_PER_HOST = 20
MAX_WAITING_JOINS = 64


class MemberSessions:
    """The part of a mesh that membership uses."""

    def __init__(self, context: MeshContext, links: Links, gossip: GossipSender) -> None:
        self._context = context
        self._links = links
        self._gossip = gossip
        self._changed = trio.Event()
        self._joins, self.join_requests = trio.open_memory_channel[tuple[bytes, Address]](
            MAX_WAITING_JOINS
        )
        self._join_rate = RateLimiter(JOINS_PER_SEC, JOINS_PER_SEC)
        self._join_rate_per_host = RateLimiter(JOINS_PER_SEC_PER_HOST, JOINS_PER_SEC_PER_HOST)

    @property
    def keyring(self) -> Keyring:
        return self._context.keyring

    def set_keyring(self, keyring: Keyring) -> None:
        """Use a new keyring, and end the sessions that the keyring does not allow.

        After a change of key, the announcements of nodes that are not members are forgotten, since
        those nodes lack the new key. A node that is given the key by hand announces itself again.
        """
        context, now = self._context, trio.current_time()
        is_new_key = keyring.key != context.keyring.key
        context.keyring = keyring
        context.peer_store.set_mesh_key(keyring.key)
        for entry in list(context.directory.entries(now)):
            node_id = entry.announcement.node_id
            if node_id in keyring.removed or (is_new_key and node_id not in keyring.members):
                context.directory.remove(node_id)
        for link in self._links.by_node.values():
            link.apply_keyring()

    def set_last_addresses(self, addresses: dict[int, LastAddress]) -> None:
        self._context.last_addresses = addresses

    def announced_address(self, node_id: int) -> LastAddress | None:
        entry = self._context.directory.get(node_id, trio.current_time())
        if entry is None or entry.address is None or entry.announcement.noise_key is None:
            return None
        host, port = entry.address.host, entry.address.port
        return LastAddress(host, port, entry.announcement.noise_key, entry.is_local)

    def announced_entity(self, node_id: int) -> bytes | None:
        entry = self._context.directory.get(node_id, trio.current_time())
        return entry.announcement.entity_id if entry else None

    def cannot_take_roster(self, node_id: int) -> bool:
        """Return whether the node's announcement or link shows Net or an older tallynode."""
        if entry := self._context.directory.get(node_id, trio.current_time()):
            return service_tag(SERVICE) not in entry.announcement.tags
        link = self._links.by_node.get(node_id)
        return bool(link and link.current and not link.current.sealed)

    def sealed_session(self, node_id: int) -> int | None:
        """Return the id of the current session with the node, if that session is sealed."""
        link = self._links.by_node.get(node_id)
        return link.current.session.id if link and link.current and link.current.sealed else None

    def is_reachable(self, node_id: int) -> bool:
        """Return whether we have a working link or a route to the node."""
        link, now = self._links.by_node.get(node_id), trio.current_time()
        return bool((link and link.is_up(now)) or self._context.routes.get(node_id, now))

    def has_caught_up(self, node_id: int) -> None:
        """Let the sessions that a member opened with an old key carry all calls.

        When the member took the new key, it forgot the announcements of all nodes that are not
        members. Some of those nodes have the new key, so our announcements are sent again.
        """
        link = self._links.by_node.get(node_id)
        if link and any(connection.catching_up for connection in link.connections()):
            for connection in link.connections():
                connection.catching_up = False
            self._gossip.repeat_updates_to(node_id, trio.current_time())

    def notify_change(self) -> None:
        self._changed.set()

    async def wait_for_change(self) -> None:
        """Wait until a link or a version has changed since the last wait ended."""
        await self._changed.wait()
        self._changed = trio.Event()

    def receive_join(self, datagram: bytes, source: Address, now: float) -> None:
        """Queue a request to join in `join_requests`, or raise Dropped."""
        if not (self._join_rate_per_host.allows(now, source[0]) and self._join_rate.allows(now)):
            raise Dropped("dropped_join_limit")
        try:
            self._joins.send_nowait((datagram, source))
        except trio.WouldBlock:
            raise Dropped("dropped_join_limit") from None

    def answer_join(self, datagram: bytes, address: Address) -> None:
        self._context.transport.send(datagram, address)
