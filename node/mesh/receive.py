"""The way of a datagram: to a handshake, to another node, or through its session to a reader."""

from collections.abc import Callable

import trio

from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.gossip.receive import Hearsay
from tallynode.node.mesh.link.connection import Connection
from tallynode.node.mesh.link.link import Link
from tallynode.node.mesh.link.links import Links
from tallynode.node.mesh.relay import Relay
from tallynode.node.mesh.rpc.dispatch import Dispatcher
from tallynode.node.mesh.udp import Address
from tallynode.wire.errors import Malformed
from tallynode.wire.rpc import frames
from tallynode.wire.transport import membership, packet
from tallynode.wire.transport.packet import Dropped

_Reader = Callable[[Link, Connection, bytes, float], None]


class Reception:
    def __init__(
        self,
        context: MeshContext,
        links: Links,
        dispatcher: Dispatcher,
        hearsay: Hearsay,
        relay: Relay,
    ) -> None:
        self._context = context
        self._links = links
        self._dispatcher = dispatcher
        self._hearsay = hearsay
        self._relay = relay
        either: dict[int, _Reader] = {
            packet.MEMBERSHIP: self._membership,
            packet.PROOF: self._proof,
            packet.WITHDRAWAL: hearsay.withdrawal,
            packet.REFLEX: hearsay.reflex,
        }
        self._from_net = either | {packet.ANNOUNCEMENT: hearsay.announcement}
        self._from_tallynodes = either | {
            packet.HELLO: self._hello,
            packet.OFFER: hearsay.offer,
            packet.PINGWAVE: hearsay.pingwave,
        }

    async def run(self, nursery: trio.Nursery) -> None:
        while True:
            datagram, source = await self._context.transport.receive()
            try:
                self._datagram(datagram, source, nursery)
            except Dropped as dropped:
                self._context.counters[dropped.counter] += 1
            except Malformed:
                self._context.counters["dropped_bad_header"] += 1

    def _datagram(self, datagram: bytes, source: Address, nursery: trio.Nursery) -> None:
        now = trio.current_time()
        if len(datagram) == packet.PINGWAVE_BYTES and not datagram.startswith(packet.MAGIC):
            self._hearsay.bare_pingwave(datagram, source, now)
            return
        envelope, header, sealed = packet.decode(datagram)
        if envelope and envelope.destination != self._context.identity.node_id:
            self._relay.forward(datagram, envelope, source, now)
            return
        if header.flags & packet.HANDSHAKE:
            self._links.handshake(
                sealed[packet.HEADER_BYTES :], envelope, header.sequence, source, now
            )
            return
        connection = self._links.by_session.get(header.session_id)
        if connection is None:
            raise Dropped("dropped_unknown_session")
        payload = connection.session.cipher.open(header, sealed)
        link = self._links.by_node[connection.node_id]
        if not connection.confirmed:
            connection.admit(header, payload, now)
            link.confirm(connection, now)
            if connection.sealed:
                return
        relayed = envelope is not None and envelope.hops > 0
        for event in connection.receive(header, payload, source, relayed, now):
            try:
                if connection.closed:  # What it has just said shows that it is not the peer.
                    return
                if header.subprotocol == packet.RPC:
                    self._frame(link, connection, event, nursery, now)
                    continue
                readers = self._from_tallynodes if connection.sealed else self._from_net
                if header.subprotocol not in readers:
                    raise Dropped("ignored_subprotocol")
                readers[header.subprotocol](link, connection, event, now)
            except Dropped as dropped:
                self._context.counters[dropped.counter] += 1
            except Malformed:
                self._context.counters["dropped_bad_frame"] += 1

    def _frame(
        self, link: Link, connection: Connection, event: bytes, nursery: trio.Nursery, now: float
    ) -> None:
        frame, link.used_at = frames.decode(event), now
        if isinstance(frame, frames.RequestFrame):
            self._dispatcher.request(connection, frame, link.entity, nursery, now)
        elif isinstance(frame, frames.ResponseFrame):
            answer = connection.calls.get(frame.call_id)
            if answer is None:
                raise Dropped("ignored_late_response")
            answer.deliver(frame.call_id, frame.response, now)
        elif isinstance(frame, frames.CancelFrame):
            self._dispatcher.cancel(connection, frame.call_id)
        else:
            raise Dropped("ignored_streaming_frame")

    def _hello(self, _: Link, connection: Connection, event: bytes, now: float) -> None:
        connection.credentials.take_hello(event, now)

    def _proof(self, link: Link, connection: Connection, event: bytes, now: float) -> None:
        before = connection.trust
        connection.credentials.take_proof(event, now)
        if connection.trust > before:
            link.identified(connection, now)

    def _membership(self, link: Link, connection: Connection, event: bytes, now: float) -> None:
        message = membership.decode(event)
        if isinstance(message, membership.Ack):
            if connection.subscriptions.acknowledged(message, now):
                if message.reason == membership.UNAUTHORIZED:
                    connection.announce(now)
                link.notify()
            return
        # We keep no list of subscribers: after our restart Net calls without subscribing again.
        reason = membership.ACCEPTED
        if isinstance(message, membership.Subscribe):
            if frames.service_of(message.channel) not in self._dispatcher.handlers:
                reason = membership.UNKNOWN_CHANNEL
            elif link.entity is None and not connection.asked_to_announce:
                # One refusal makes a Net caller announce itself and ask again.
                connection.asked_to_announce = True
                reason = membership.UNAUTHORIZED
        ack = membership.Ack(message.nonce, reason == membership.ACCEPTED, reason)
        connection.session.send_control(packet.MEMBERSHIP, ack.encode())
