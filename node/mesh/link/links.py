"""The table of all links, and the handling of handshake messages that add sessions to them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import trio

from tallynode.config.model import Peer
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.connection import Connection
from tallynode.node.mesh.link.handshake_limit import HandshakeLimit
from tallynode.node.mesh.link.link import Link
from tallynode.node.mesh.nat.puncher import HolePuncher
from tallynode.node.mesh.udp import Address
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import KEY_BYTES
from tallynode.wire.transport import noise
from tallynode.wire.transport.packet import Dropped, Envelope, encode_handshake, routing_id

# These limit the links that others open. Configured peers, and peers that we call, always get one.
MAX_LINKS = 2048
MAX_LINKS_PER_HOST = 512  # A relay counts as the host of every peer that comes through it.


class Links:
    """Creates each `Link`, runs its task, and removes the link when that task ends."""

    def __init__(
        self, context: MeshContext, peers: Sequence[Peer], on_change: Callable[[Link], None]
    ) -> None:
        self.by_node: dict[int, Link] = {}
        self.by_session: dict[int, Connection] = {}
        self.puncher = HolePuncher(context, self.neighbour)
        self._context = context
        self._on_change = on_change
        self._configured: dict[int, Link] = {}
        self._by_routing_id: dict[int, list[Link]] = {}
        self._nursery: trio.Nursery | None = None
        self._limit = HandshakeLimit()
        self._opened_from: dict[int, str] = {}
        self._per_host: Counter[str] = Counter()
        self.configure(peers)

    @contextmanager
    def running_in(self, nursery: trio.Nursery) -> Iterator[None]:
        """Restore the links of the last run, and run every link's task in `nursery`."""
        for node_id, contact in self._context.peer_store.contacts.items():
            with suppress(Dropped):  # The stored session is unsealed, and the config forbids that.
                self.get_or_create(node_id).restore(contact, trio.current_time())
        self._nursery = nursery
        for link in self.by_node.values():
            nursery.start_soon(self._run_link, link, nursery)
        try:
            yield
        finally:
            self._nursery = None  # A call made during shutdown then simply finds no link.

    def get_or_create(self, node_id: int) -> Link:
        link = self.by_node.get(node_id)
        if link is None:
            link = Link(self._context, node_id, self.by_session, self.puncher, self._on_change)
            self.by_node[node_id] = link
            self._by_routing_id.setdefault(routing_id(node_id), []).append(link)
            if self._nursery is not None:
                self._nursery.start_soon(self._run_link, link, self._nursery)
        return link

    def neighbour(self, node_id: int) -> Connection | None:
        """Return the connection to a node, if the node is a neighbour."""
        link = self.by_node.get(node_id)
        return link.current if link and node_id in self._context.neighbours else None

    def configure(self, peers: Sequence[Peer]) -> None:
        entries = {peer.node_id: peer for peer in peers}
        self._configured = {node_id: self.get_or_create(node_id) for node_id in entries}
        for link in self.by_node.values():
            link.configure(entries.get(link.node_id))
            if self._nursery is not None:
                link.update_required_trust(trio.current_time())

    def receive_handshake(
        self, message: bytes, envelope: Envelope | None, hint: int, source: Address, now: float
    ) -> None:
        """Handle a handshake message: the reply to one of our dials, or a peer's opening.

        `hint` is the sender's routing id, which a tallynode adds to a direct opening.
        """
        sender = source if envelope is None else envelope.source
        dialing = self._links_dialing(sender) if len(message) in noise.REPLY_SIZES else []
        known = bool(dialing) or source in self._context.neighbour_at
        self._limit.spend(source, envelope, now, known=known)
        relayed = envelope is not None and envelope.hops > 0
        try:
            # A direct opening and a reply look alike, so try our own dials first.
            for link in dialing:
                if finished := link.dialer.finish(message, sender, now):
                    break
            else:
                finished = None
                accepted = self._read_opening(message, envelope, hint)
        except noise.NewerHandshake as newer:
            name = str(self.by_node.get(newer.node_id, newer.node_id))
            self._context.incompatible.add(newer.node_id, name, now)
            raise Dropped("dropped_newer_handshake") from None
        except Malformed:
            raise Dropped("dropped_bad_handshake") from None
        if finished:
            self._add_dialed_session(link, *finished, source, relayed, now)
        else:
            self._answer_opening(message, accepted, envelope, source, now)

    async def _run_link(self, link: Link, nursery: trio.Nursery) -> None:
        await link.run(nursery)
        del self.by_node[link.node_id]
        same_routing_id = self._by_routing_id.pop(routing_id(link.node_id))
        if others := [other for other in same_routing_id if other is not link]:
            self._by_routing_id[routing_id(link.node_id)] = others
        if host := self._opened_from.pop(link.node_id, None):
            self._per_host -= Counter([host])

    def _links_dialing(self, sender: int | Address) -> list[Link]:
        links: Iterable[Link] = self._configured.values()  # Only these get direct handshakes.
        if isinstance(sender, int):
            links = self._by_routing_id.get(sender, [])
        return [link for link in links if link.dialer.expects_reply_from(sender)]

    def _add_dialed_session(
        self,
        link: Link,
        keys: noise.SessionKeys,
        round_trip_secs: float,
        source: Address,
        relayed: bool,
        now: float,
    ) -> None:
        if keys.session_id in self.by_session:
            raise Dropped("dropped_bad_handshake")
        connection = link.add(keys, source, now, dialed=True, relayed=relayed)
        connection.session.round_trip.measured(round_trip_secs)
        if keys.sealed:
            connection.start_probing(now)  # The probe is our hello.
        else:
            link.confirm(connection, now)

    def _read_opening(
        self, opening: bytes, envelope: Envelope | None, hint: int
    ) -> noise.AcceptedHandshake:
        unsealed_size = noise.ROUTED_OPENING_BYTES if envelope else noise.EMPTY_MESSAGE_BYTES
        if len(opening) not in (unsealed_size, noise.SEALED_OPENING_BYTES):
            raise Malformed("a handshake message is neither an opening nor an expected reply")
        possible_senders: Iterable[int] = self._configured
        if envelope:
            possible_senders = [envelope.source]
        elif hint and len(opening) == noise.SEALED_OPENING_BYTES:
            possible_senders = [hint]
        context = self._context
        secret = context.random(KEY_BYTES)
        # Only a member can use an old key, and a member's opening is sealed and names its sender.
        is_sealed = len(opening) == noise.SEALED_OPENING_BYTES
        old_keys = context.keyring.old_keys_for(envelope.source if envelope else hint)
        return noise.respond(
            context.identity,
            context.psk,
            opening,
            possible_senders,
            secret,
            seal=True,
            old_psks=old_keys if is_sealed else (),
        )

    def _link_within_limits(self, node_id: int, host: str) -> Link:
        if node_id not in self.by_node:
            if len(self.by_node) >= MAX_LINKS or self._per_host[host] >= MAX_LINKS_PER_HOST:
                raise Dropped("dropped_link_limit")
            self._opened_from[node_id] = host
            self._per_host[host] += 1
        return self.get_or_create(node_id)

    def _answer_opening(
        self,
        opening: bytes,
        accepted: noise.AcceptedHandshake,
        envelope: Envelope | None,
        source: Address,
        now: float,
    ) -> None:
        own_id, node_id = self._context.identity.node_id, accepted.node_id
        if node_id == own_id or accepted.keys.session_id in self.by_session:
            raise Dropped("dropped_bad_handshake")
        link = self._link_within_limits(node_id, source[0])
        connection = next((known for known in link.connections() if known.opening == opening), None)
        if connection is None:
            relayed = envelope is not None and envelope.hops > 0
            connection = link.add(accepted.keys, source, now, dialed=False, relayed=relayed)
            connection.opening = opening
            route = (own_id, node_id) if envelope else None
            connection.reply = encode_handshake(accepted.reply, route)
        elif connection.confirmed:
            raise Dropped("dropped_replay")
        # Net repeats an opening whose reply was lost, and must get the same reply again.
        self._context.transport.send(connection.reply, source)
        if not connection.sealed:
            # Net may send nothing for 5 s. Its acknowledgement of this confirms the session sooner.
            connection.announce(now)
