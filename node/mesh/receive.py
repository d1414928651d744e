"""The receive loop. It decrypts each datagram and passes the contents to the right handler."""

from collections.abc import Callable

import trio

from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.gossip.receive import GossipReceiver
from tallynode.node.mesh.link.connection import Connection
from tallynode.node.mesh.link.link import Link
from tallynode.node.mesh.link.links import Links
from tallynode.node.mesh.membership.sessions import MemberSessions
from tallynode.node.mesh.relay import Relay
from tallynode.node.mesh.rpc.calls import RpcClient
from tallynode.node.mesh.rpc.dispatch import Dispatcher
from tallynode.node.mesh.udp import Address
from tallynode.wire.errors import Malformed
from tallynode.wire.members import joining
from tallynode.wire.rpc import frames
from tallynode.wire.transport import membership, packet, rendezvous
from tallynode.wire.transport.packet import Dropped

_EventHandler = Callable[[Link, Connection, bytes, float], None]


class DatagramReceiver:
    """Sorts datagrams into handshakes, packets to relay, and packets of our own sessions.

    A session's packet holds events of one subprotocol, and the subprotocol selects the handler.
    Bad input raises Dropped or Malformed, and is counted here.
    """

    def __init__(
        self,
        context: MeshContext,
        links: Links,
        client: RpcClient,
        dispatcher: Dispatcher,
        gossip: GossipReceiver,
        relay: Relay,
        members: MemberSessions,
    ) -> None:
        self._context = context
        self._links = links
        self._client = client
        self._dispatcher = dispatcher
        self._gossip = gossip
        self._relay = relay
        self._members = members
        from_any_peer: dict[int, _EventHandler] = {
            packet.MEMBERSHIP: self._receive_membership,
            packet.PROOF: self._receive_proof,
            packet.WITHDRAWAL: gossip.receive_withdrawal,
            packet.PRIVATE_ANNOUNCEMENT: gossip.receive_private_announcement,
            packet.REFLEX: gossip.receive_reflex,
        }
        self._from_net = from_any_peer | {packet.ANNOUNCEMENT: gossip.receive_announcement}
        self._from_tallynodes = from_any_peer | {
            packet.HELLO: self._receive_hello,
            packet.OFFER: gossip.receive_offer,
            packet.PINGWAVE: gossip.receive_pingwave,
        }

    async def run(self, nursery: trio.Nursery) -> None:
        while True:
            datagram, source = await self._context.transport.receive()
            try:
                self._receive_datagram(datagram, source, nursery)
            except Dropped as dropped:
                self._context.counters[dropped.counter] += 1
            except Malformed:
                self._context.counters["dropped_bad_header"] += 1

    def _receive_datagram(self, datagram: bytes, source: Address, nursery: trio.Nursery) -> None:
        now = trio.current_time()
        if len(datagram) == packet.PINGWAVE_BYTES and not datagram.startswith(packet.MAGIC):
            self._gossip.receive_unencrypted_pingwave(datagram, source, now)
            return
        if len(datagram) == rendezvous.KEEPALIVE_BYTES:
            self._links.puncher.receive_keepalive(datagram, source, now)
            return
        if datagram.startswith(joining.REQUEST_MAGIC):
            self._members.receive_join(datagram, source, now)
            return
        envelope, header, encrypted = packet.decode(datagram)
        if envelope and envelope.destination != self._context.identity.node_id:
            self._relay.forward(datagram, envelope, source, self._links, now)
            return
        if header.flags & packet.HANDSHAKE:
            message = encrypted[packet.HEADER_BYTES :]
            self._links.receive_handshake(message, envelope, header.sequence, source, now)
            return
        connection = self._links.by_session.get(header.session_id)
        if connection is None:
            raise Dropped("dropped_unknown_session")
        payload = connection.session.cipher.open(header, encrypted)
        link = self._links.by_node[connection.node_id]
        if not connection.confirmed:
            connection.require_confirmation(header, payload, now)
            link.confirm(connection, now)
            if connection.sealed:
                return  # The packet held the peer's hello, which has been handled.
        relayed = envelope is not None and envelope.hops > 0
        for event in connection.receive(header, payload, source, relayed, now):
            try:
                if connection.closed:  # An earlier event showed that this is not the real peer.
                    return
                if header.subprotocol == packet.RPC:
                    self._receive_frame(link, connection, event, nursery, now)
                    continue
                if header.subprotocol == packet.RENDEZVOUS:
                    neighbour = self._gossip.require_neighbour(connection, now).connection
                    self._links.puncher.receive(neighbour, event, nursery, now)
                    continue
                handlers = self._from_tallynodes if connection.sealed else self._from_net
                if header.subprotocol not in handlers:
                    raise Dropped("ignored_subprotocol")
                handlers[header.subprotocol](link, connection, event, now)
            except Dropped as dropped:
                self._context.counters[dropped.counter] += 1
            except Malformed:
                self._context.counters["dropped_bad_frame"] += 1

    def _receive_frame(
        self, link: Link, connection: Connection, event: bytes, nursery: trio.Nursery, now: float
    ) -> None:
        frame, link.used_at = frames.decode(event), now
        if isinstance(frame, frames.RequestFrame):
            self._dispatcher.receive_request(connection, frame, link.entity, nursery, now)
        elif isinstance(frame, frames.ResponseFrame):
            self._client.receive_response(connection, frame, now)
        elif isinstance(frame, frames.CancelFrame):
            self._dispatcher.receive_cancel(connection, frame.call_id)
        else:
            raise Dropped("ignored_streaming_frame")

    def _receive_hello(self, _: Link, connection: Connection, event: bytes, now: float) -> None:
        connection.credentials.receive_hello(event, now)

    def _receive_proof(self, link: Link, connection: Connection, event: bytes, now: float) -> None:
        before = connection.trust
        connection.credentials.receive_proof_message(event, now)
        if connection.trust > before:
            link.identity_updated(connection, now)

    def _receive_membership(
        self, link: Link, connection: Connection, event: bytes, now: float
    ) -> None:
        message = membership.decode(event)
        if isinstance(message, membership.SubscriptionAck):
            self._client.receive_subscription_ack(link, connection, message, now)
            return
        # We keep no list of subscribers: after our restart Net calls without subscribing again.
        reason = membership.ACCEPTED
        if isinstance(message, membership.Subscribe):
            service = frames.service_of(message.channel)
            if not connection.carries(service):
                # The caller subscribes again shortly, so its call waits instead of failing.
                raise Dropped("ignored_old_key")
            if service not in self._dispatcher.handlers:
                reason = membership.UNKNOWN_CHANNEL
            elif link.entity is None and not connection.asked_to_announce:
                # One refusal makes a Net caller send its announcement and subscribe again.
                connection.asked_to_announce = True
                reason = membership.UNAUTHORIZED
        ack = membership.SubscriptionAck(message.nonce, reason == membership.ACCEPTED, reason)
        connection.session.send_control(packet.MEMBERSHIP, ack.encode())
