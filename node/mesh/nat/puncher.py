"""Punches a direct path to another node, as the requester or as the target.

A punch runs beside the link, which goes on using its relay, so a failed punch delays no call.
"""

import itertools
from collections.abc import Callable

import trio
from attrs import define

from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.connection import Connection
from tallynode.node.mesh.nat.coordinator import (
    MAX_LEAD_SECS,
    PUNCH_BURST,
    PUNCHES_PER_SEC,
    Coordinator,
    send,
)
from tallynode.node.mesh.udp import Address
from tallynode.wire.rate_limit import RateLimiter
from tallynode.wire.transport import rendezvous
from tallynode.wire.transport.packet import Dropped
from tallynode.wire.transport.rendezvous import Introduction, PunchAck, PunchRequest
from tallynode.wire.transport.routing import encode_address, ip_of, is_loopback, may_send_to

PUNCH_SECS = 5.0
FIRST_PAUSES_SECS = (0.1, 0.15)  # These separate the first keep-alives, and PAUSE_SECS the rest.
PAUSE_SECS = 0.25
INTRODUCTION_SECS = 2.0  # A request that has no answer after this long may be repeated.
MAX_PUNCHES = 16  # This many may run for our own requests, and as many for other nodes' requests.
MAX_ACKS = 3  # An ack may be lost, so each of the first few keep-alives gets one.

OnPunched = Callable[[Address, float], None]


@define(eq=False)
class _Request:
    coordinator: int
    expires_at: float
    on_punched: OnPunched


@define(eq=False)
class _Punch:
    coordinator: int
    address: Address
    on_punched: OnPunched | None  # This is None if the other node is the requester.
    received: int = 0


class HolePuncher:
    """Runs this node's punches. `neighbour` gives the connection to a node, if it is direct."""

    def __init__(self, context: MeshContext, neighbour: Callable[[int], Connection | None]) -> None:
        self._context = context
        self._neighbour = neighbour
        self._coordinator = Coordinator(context, neighbour)
        self._requests: dict[int, _Request] = {}  # By target.
        self._punches: dict[int, _Punch] = {}  # By the other node's id.
        self._request_rate = RateLimiter(PUNCHES_PER_SEC, PUNCH_BURST)
        self._introduction_rate = RateLimiter(PUNCHES_PER_SEC, PUNCH_BURST)
        self._keepalive = rendezvous.encode_keepalive(context.identity.node_id)

    def request(self, target: int, on_punched: OnPunched, now: float) -> None:
        """Ask a common neighbour for a punch, if there is one and no punch is in progress.

        If the punch succeeds, `on_punched` gets the address at which the target can be dialed.
        """
        context = self._context
        self._requests = {
            node_id: each for node_id, each in self._requests.items() if now < each.expires_at
        }
        if target in self._requests or target in self._punches:
            return
        for route in context.routes.candidates(target, now):
            coordinator, address = self._neighbour(route.via), context.reflex.seen_by(route.via)
            if route.distance != 2 or coordinator is None or address is None:
                continue
            if self._request_rate.allows(now, route.via):
                self._requests[target] = _Request(route.via, now + INTRODUCTION_SECS, on_punched)
                send(coordinator, PunchRequest(target, 0, address))
                return

    def receive(self, sender: Connection, event: bytes, nursery: trio.Nursery, now: float) -> None:
        """Handle a neighbour's message. Our own requests need neither acks nor rejections."""
        match message := rendezvous.decode(event):
            case PunchRequest():
                self._coordinator.receive_request(sender, message, now)
            case Introduction():
                self._receive_introduction(sender, message, nursery, now)
            case PunchAck() if message.receiver != self._context.identity.node_id:
                self._coordinator.forward_ack(sender, message)

    def receive_keepalive(self, datagram: bytes, source: Address, now: float) -> None:
        """Anyone can forge a keep-alive, so it counts only from the introduced address."""
        node_id = rendezvous.decode_keepalive(datagram)
        punch = self._punches.get(node_id)
        if punch is None or encode_address(*source) != encode_address(*punch.address):
            raise Dropped("ignored_keepalive")
        punch.received += 1
        if punch.received <= MAX_ACKS and (coordinator := self._neighbour(punch.coordinator)):
            send(coordinator, PunchAck(self._context.identity.node_id, node_id))
        if punch.received == 1:
            self._context.counters["punches_succeeded"] += 1
            self._context.transport.send(self._keepalive, source)
            if punch.on_punched is not None:
                punch.on_punched(source, now)

    def _receive_introduction(
        self, coordinator: Connection, introduction: Introduction, nursery: trio.Nursery, now: float
    ) -> None:
        context, node_id, host = self._context, introduction.peer, introduction.address[0]
        request = self._requests.get(node_id)
        is_ours = request is not None and request.coordinator == coordinator.node_id
        on_punched = self._requests.pop(node_id).on_punched if is_ours else None
        is_safe = may_send_to(host, from_this_host=is_loopback(coordinator.address[0]))
        if not is_safe or (not is_ours and self._announces_another_ip(node_id, host, now)):
            raise Dropped("dropped_bad_punch")
        alike = sum(is_ours == bool(each.on_punched) for each in self._punches.values())
        if alike >= MAX_PUNCHES or not (
            is_ours or self._introduction_rate.allows(now, coordinator.node_id)
        ):
            raise Dropped("dropped_punch_limit")
        # A newer introduction replaces an older one, since the other node waits for new acks.
        punch = _Punch(coordinator.node_id, introduction.address, on_punched)
        self._punches[node_id] = punch
        # The coordinator's clock may differ from ours, so the start is kept within the usual lead.
        lead = min(max(0, introduction.start_at_ms / 1000 - context.now_ns() / 1e9), MAX_LEAD_SECS)
        nursery.start_soon(self._send_keepalives, node_id, punch, lead)
        context.counters["punches"] += 1

    def _announces_another_ip(self, node_id: int, host: str, now: float) -> bool:
        entry = self._context.directory.get(node_id, now)
        announced = ip_of(entry.address.host) if entry and entry.address else None
        return announced is not None and announced != ip_of(host)

    async def _send_keepalives(self, node_id: int, punch: _Punch, lead: float) -> None:
        transport = self._context.transport
        with trio.move_on_after(PUNCH_SECS):
            # Resolving an IP address gives the form that our socket's address family needs.
            destinations = await transport.resolve(*punch.address)
            for pause in itertools.chain([lead], FIRST_PAUSES_SECS, itertools.repeat(PAUSE_SECS)):
                await trio.sleep(pause)
                if self._punches.get(node_id) is not punch:
                    break
                for destination in destinations:
                    transport.send(self._keepalive, destination)
        if self._punches.get(node_id) is punch:
            del self._punches[node_id]
