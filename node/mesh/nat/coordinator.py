"""Introduces two neighbours to each other, so that they can punch a direct path."""

from collections.abc import Callable

from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.connection import Connection
from tallynode.node.mesh.udp import Address
from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.transport import packet, rendezvous
from tallynode.wire.transport.packet import Dropped
from tallynode.wire.transport.rendezvous import Introduction, PunchAck, PunchRejection, PunchRequest
from tallynode.wire.transport.routing import ip_of

# Net takes four requests, and four introductions, from one neighbour in ten seconds.
PUNCHES_PER_SEC = 0.4
PUNCH_BURST = 4
MAX_LEAD_SECS = 0.5  # The keep-alives begin at most this long after an introduction.


def send(connection: Connection, message: rendezvous.RendezvousMessage) -> None:
    connection.session.send_unacknowledged(packet.RENDEZVOUS, rendezvous.encode(message))


class Coordinator:
    """Answers neighbours' punch requests. `neighbour` gives the connection to a node, if direct."""

    def __init__(self, context: MeshContext, neighbour: Callable[[int], Connection | None]) -> None:
        self._context = context
        self._neighbour = neighbour
        self._rate = RateLimiter(PUNCHES_PER_SEC, PUNCH_BURST)

    def receive_request(self, requester: Connection, request: PunchRequest, now: float) -> None:
        target = self._neighbour(request.target)
        address = self._address_of(target, now) if target else None
        if not self._rate.allows(now, requester.node_id):
            reason = rendezvous.RATE_LIMITED
        elif target is None or target is requester or address is None:
            reason = rendezvous.NO_SESSION
        elif ip_of(request.address[0]) != ip_of(requester.address[0]):
            # Otherwise a requester could have the target send keep-alives to any host.
            reason = rendezvous.ADDRESS_MISMATCH
        else:
            # Both nodes should begin together, so leave time for the slower introduction.
            lead = max(each.session.round_trip.resend_timeout for each in (requester, target))
            start_at_ms = max(0, self._context.now_ns()) // 10**6
            start_at_ms += int(min(lead, MAX_LEAD_SECS) * 1000)
            send(requester, Introduction(target.node_id, address, start_at_ms))
            send(target, Introduction(requester.node_id, request.address, start_at_ms))
            self._context.counters["punches_coordinated"] += 1
            return
        send(requester, PunchRejection(request.target, request.punch_id, reason))

    def forward_ack(self, sender: Connection, ack: PunchAck) -> None:
        receiver = self._neighbour(ack.receiver)
        if receiver is None or ack.sender != sender.node_id:
            raise Dropped("dropped_bad_punch")
        send(receiver, ack)

    def _address_of(self, target: Connection, now: float) -> Address | None:
        """Return the target's announced IP address, or else the address of its session."""
        entry = self._context.directory.get(target.node_id, now)
        if entry and entry.address and ip_of(entry.address.host):
            return entry.address.host, entry.address.port
        return target.address if ip_of(target.address[0]) else None
