"""The table of links, and the handshakes that add sessions to it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import trio

from tallynode.config.model import Peer
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.connection import Connection
from tallynode.node.mesh.link.dialer import sender_of
from tallynode.node.mesh.link.handshake_limit import HandshakeLimit
from tallynode.node.mesh.link.link import Link
from tallynode.node.mesh.udp import Address
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import KEY_BYTES
from tallynode.wire.transport import noise
from tallynode.wire.transport.packet import Dropped, Envelope, encode_handshake, routing_id

# Of the links that others open. Configured peers, and those that we call, always get one.
MAX_LINKS = 2048
MAX_LINKS_PER_HOST = 512  # A relay counts as the host of all that come through it.


class Links:
    def __init__(self, context: MeshContext) -> None:
        self.by_node: dict[int, Link] = {}
        self.by_session: dict[int, Connection] = {}
        self.on_change: Callable[[Link], None] = lambda link: None
        self._context = context
        self._configured: dict[int, Link] = {}
        self._by_routing_id: dict[int, list[Link]] = {}
        self._nursery: trio.Nursery | None = None
        self._limit = HandshakeLimit()
        self._opened_from: dict[int, str] = {}
        self._per_host: Counter[str] = Counter()

    @contextmanager
    def running_in(self, nursery: trio.Nursery) -> Iterator[None]:
        for node_id, contact in self._context.peer_store.contacts.items():
            with suppress(Dropped):  # The config now wants that peer sealed.
                self.get_or_create(node_id).revisit(contact, trio.current_time())
        self._nursery = nursery
        for link in self.by_node.values():
            nursery.start_soon(self._keep, link, nursery)
        try:
            yield
        finally:
            self._nursery = None  # A call made during shutdown then simply finds no link.

    def get_or_create(self, node_id: int) -> Link:
        link = self.by_node.get(node_id)
        if link is None:
            link = Link(self._context, node_id, self.by_session, lambda it: self.on_change(it))
            self.by_node[node_id] = link
            self._by_routing_id.setdefault(routing_id(node_id), []).append(link)
            if self._nursery is not None:
                self._nursery.start_soon(self._keep, link, self._nursery)
        return link

    def configure(self, peers: Sequence[Peer]) -> None:
        entries = {peer.node_id: peer for peer in peers}
        self._configured = {node_id: self.get_or_create(node_id) for node_id in entries}
        for link in self.by_node.values():
            link.configure(entries.get(link.node_id))
            if self._nursery is not None:
                link.raise_floor(trio.current_time())

    def handshake(
        self, message: bytes, envelope: Envelope | None, hint: int, source: Address, now: float
    ) -> None:
        context, size, sender = self._context, len(message), sender_of(envelope, source)
        relayed = envelope is not None and envelope.hops > 0
        dialling = self._dialling(sender) if size in noise.REPLY_SIZES else []
        known = bool(dialling) or source in context.neighbour_at
        self._limit.spend(source, envelope, now, known=known)
        opening_size = noise.ROUTED_OPENING_BYTES if envelope else noise.EMPTY_MESSAGE_BYTES
        try:
            for link in dialling:  # A direct opening and a reply look alike.
                if finished := link.dialler.finish(message, sender, now):
                    break
            else:
                finished = None
                if size not in (opening_size, noise.SEALED_OPENING_BYTES):
                    raise Malformed("a handshake message answers nothing")
                named = envelope.source if envelope else None
                if named is None and hint and context.seals and size == noise.SEALED_OPENING_BYTES:
                    named = hint
                accepted = noise.respond(
                    context.identity,
                    context.psk,
                    message,
                    self._configured if named is None else [named],
                    context.random(KEY_BYTES),
                    seal=context.seals,
                )
        except Malformed:
            raise Dropped("dropped_bad_handshake") from None
        if finished:
            self._finish(link, *finished, source, relayed, now)
        else:
            self._answer(message, accepted, envelope, source, now)

    async def _keep(self, link: Link, nursery: trio.Nursery) -> None:
        await link.run(nursery)
        del self.by_node[link.node_id]
        alike = self._by_routing_id.pop(routing_id(link.node_id))
        if others := [it for it in alike if it is not link]:
            self._by_routing_id[routing_id(link.node_id)] = others
        if host := self._opened_from.pop(link.node_id, None):
            self._per_host -= Counter([host])

    def _dialling(self, sender: int | Address) -> list[Link]:
        routed = isinstance(sender, int)
        links = self._by_routing_id.get(sender, []) if routed else self._configured.values()  # type: ignore[arg-type]
        return [link for link in links if link.dialler.awaits(sender)]

    def _finish(
        self, link: Link, keys: noise.Keys, trip: float, source: Address, relayed: bool, now: float
    ) -> None:
        if keys.session_id in self.by_session:
            raise Dropped("dropped_bad_handshake")
        connection = link.add(keys, source, now, dialled=True, relayed=relayed)
        connection.session.trip.measured(trip)
        if keys.sealed:
            connection.probe(now)
        else:
            link.confirm(connection, now)

    def _admit(self, node_id: int, host: str) -> Link:
        if node_id not in self.by_node:
            if len(self.by_node) >= MAX_LINKS or self._per_host[host] >= MAX_LINKS_PER_HOST:
                raise Dropped("dropped_link_limit")
            self._opened_from[node_id] = host
            self._per_host[host] += 1
        return self.get_or_create(node_id)

    def _answer(
        self,
        opening: bytes,
        accepted: noise.Accepted,
        envelope: Envelope | None,
        source: Address,
        now: float,
    ) -> None:
        own_id, node_id = self._context.identity.node_id, accepted.node_id
        if node_id == own_id or accepted.keys.session_id in self.by_session:
            raise Dropped("dropped_bad_handshake")
        link = self._admit(node_id, source[0])
        connection = next((c for c in link.connections() if c.opening == opening), None)
        if connection is None:
            relayed = envelope is not None and envelope.hops > 0
            connection = link.add(accepted.keys, source, now, dialled=False, relayed=relayed)
            connection.opening = opening
            route = (own_id, node_id) if envelope else None
            connection.reply = encode_handshake(accepted.reply, route)
        elif connection.confirmed:
            raise Dropped("dropped_replay")
        # Net repeats an opening whose reply was lost, and must get the same reply again.
        self._context.transport.send(connection.reply, source)
        if not connection.sealed:
            # Net may say nothing for 5 s. Its acknowledgement confirms the session at once.
            connection.announce(now)
