"""Opens sessions with one peer: when to dial, where to dial, and the handshakes in progress."""

import logging
import math
from collections import deque
from collections.abc import Iterable
from typing import Literal

import trio
from attrs import frozen

from tallynode.config.model import HostPort, Peer
from tallynode.journal.peers import Contact
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.connection import STALLED_SECS, Connection
from tallynode.node.mesh.udp import Address
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import KEY_BYTES
from tallynode.wire.transport.noise import Initiator, SessionKeys
from tallynode.wire.transport.packet import encode_handshake, routing_id
from tallynode.wire.transport.routing import ip_of
from tallynode.wire.trust import Trust

log = logging.getLogger(__name__)

FAST_RETRY_SECS = 1.0
FAST_DIALS = 40  # We retry fast for this many dials, since Net can ignore us for 30 s.
SLOW_RETRY_SECS = 4.0
STAGGER_SECS = 0.25  # Each target is dialed this long after the target before it.
RESOLVE_SECS = 10.0
OPEN_ATTEMPTS = 12  # Several attempts stay open, since a reply may arrive after the next dial.
FIRST_UPGRADE_SECS = 1.0
MAX_UPGRADE_SECS = 300.0


@frozen
class DialTarget:
    """An address at which the peer may answer, and the Noise key to use there."""

    kind: Literal["configured", "remembered", "announced", "relay"]
    address: HostPort
    key: bytes


@frozen
class _Attempt:
    initiator: Initiator
    sender: int | Address  # Who must send the reply: a routing id if routed, else an address.
    sent_at: float


class Dialer:
    """Dials one peer.

    `dial_if_due` and `upgrade_if_due` start a dial if one is due, and return the time at which to
    call them again.

    A handshake has two forms. The *routed* form is wrapped in an envelope that names both nodes,
    and the *direct* form is not. A configured address gets the two forms in turn, because a
    started Net node answers only the routed form, and one that waits in `accept()` only the direct.
    """

    def __init__(self, context: MeshContext, node_id: int) -> None:
        self.peer: Peer | None = None
        self.contact: Contact | None = None  # Where the peer was before our restart.
        self.unresolved: set[HostPort] = set()  # The last addresses that failed to resolve.
        self._context = context
        self._node_id = node_id
        self._attempts: deque[_Attempt] = deque(maxlen=OPEN_ATTEMPTS)
        self._dials = 0
        self._dial_at = -math.inf
        self._upgrade_at = math.inf
        self._upgrade_pause = FIRST_UPGRADE_SECS
        self._generation = 0  # Raising this cancels the dials that have not been sent yet.
        self._in_progress: set[DialTarget] = set()

    def noise_keys(self, now: float) -> list[bytes]:
        """Return the peer's known Noise keys: the configured, the announced, the remembered."""
        entry = self._context.directory.get(self._node_id, now)
        found = (
            self.peer and self.peer.noise_public_key,
            entry and entry.announcement.noise_key,
            self.contact and self.contact.noise_key,
        )
        return [key for key in found if key]

    def targets(self, now: float) -> list[DialTarget]:
        """Return everywhere that the peer can be dialed, the best target first."""
        context, peer, contact = self._context, self.peer, self.contact
        if not (keys := self.noise_keys(now)):
            return []
        entry = context.directory.get(self._node_id, now)
        # The configured key may be out of date, so other targets prefer the announced key.
        key = (entry and entry.announcement.noise_key) or keys[0]
        targets = []
        if peer and peer.address:
            targets.append(DialTarget("configured", peer.address, keys[0]))
        if contact and contact.noise_key:
            targets.append(DialTarget("remembered", HostPort(contact.host, contact.port), key))
        if entry and entry.address:
            targets.append(DialTarget("announced", entry.address, key))
        route = context.routes.get(self._node_id, now)
        if route and route.distance > 1:
            targets.append(DialTarget("relay", HostPort(*context.neighbours[route.via]), key))
        distinct: dict[tuple[HostPort, bytes], DialTarget] = {}
        for target in targets:
            distinct.setdefault((target.address, target.key), target)
        return list(distinct.values())

    def dial_if_due(
        self,
        unconfirmed: Iterable[Connection],
        required_trust: Trust,
        nursery: trio.Nursery,
        now: float,
    ) -> float:
        """The link calls this while the peer is needed and no session works."""
        for connection in unconfirmed:
            # A session that we dialed or resumed may be about to be confirmed, so wait for that.
            if not connection.opening and now < connection.session.heard_at + STALLED_SECS:
                return connection.session.heard_at + STALLED_SECS
        if now < self._dial_at:
            return self._dial_at
        if not (targets := self.targets(now)):
            return now + FAST_RETRY_SECS if self.noise_keys(now) else math.inf
        self._start_dials(targets, nursery, now, only_routed=required_trust is Trust.SEALED)
        return self._dial_at

    def upgrade_if_due(self, current: Connection, nursery: trio.Nursery, now: float) -> float:
        """The link calls this while `current` works, to replace a poor session with a better one.

        A sealed session is poor if it is relayed. A session with Net is poor if the peer has only
        claimed its node id.
        """
        # The attempts stay open, because Net drops its old session if it answers one of them.
        self._dials = 0
        if not (current.relayed if current.sealed else current.rank is Trust.CLAIMED):
            return math.inf
        if now >= self._upgrade_at:
            self.schedule_upgrade(now, min(4 * self._upgrade_pause, MAX_UPGRADE_SECS))
            if targets := [target for target in self.targets(now) if target.kind != "relay"]:
                self._start_dials(targets, nursery, now, only_routed=True)
        return self._upgrade_at

    def schedule_upgrade(self, now: float, pause: float = FIRST_UPGRADE_SECS) -> None:
        self._upgrade_pause = pause
        self._upgrade_at = now + self._context.jittered(pause)

    def reset_backoff(self) -> None:
        """Go back to fast retries, because a call needs the peer or its settings have changed."""
        if self._dials >= FAST_DIALS:
            self._dials %= 2  # The parity chooses the handshake's form.
            self._dial_at = -math.inf

    def cancel_dials(self) -> None:
        self._attempts.clear()
        self._generation += 1

    def expects_reply_from(self, sender: int | Address) -> bool:
        return any(attempt.sender == sender for attempt in self._attempts)

    def finish(
        self, reply: bytes, sender: int | Address, now: float
    ) -> tuple[SessionKeys, float] | None:
        """Return the keys and the round-trip time, if `reply` answers one of our attempts."""
        for index, attempt in enumerate(self._attempts):
            if attempt.sender == sender and (keys := attempt.initiator.finish(reply)):
                for _ in range(len(self._attempts) if keys.sealed else index + 1):
                    self._attempts.popleft()
                self._generation += 1
                return keys, now - attempt.sent_at
        return None

    def _start_dials(
        self, targets: list[DialTarget], nursery: trio.Nursery, now: float, *, only_routed: bool
    ) -> None:
        slow_dials = self._dials - FAST_DIALS
        pause = FAST_RETRY_SECS
        if slow_dials >= 0:
            pause = min(SLOW_RETRY_SECS, FAST_RETRY_SECS * (2 + slow_dials))
        self._dial_at = now + self._context.jittered(pause)
        if self._dials == 0 and targets[0].kind == "configured" and self.contact is None:
            targets = targets[:1]
        for index, target in enumerate(targets):
            if target not in self._in_progress:
                self._in_progress.add(target)
                routed = only_routed or target.kind != "configured" or self._dials % 2 == 0
                delay = index * STAGGER_SECS
                nursery.start_soon(self._dial, target, routed, delay, self._generation)
        self._dials += 1

    async def _dial(self, target: DialTarget, routed: bool, delay: float, generation: int) -> None:
        context = self._context
        address = None
        if delay:
            await trio.sleep(delay)
        if target.kind in ("relay", "remembered"):
            address = target.address.host, target.address.port
        elif generation == self._generation:
            with trio.move_on_after(RESOLVE_SECS):
                address = await context.transport.resolve(target.address.host, target.address.port)
        self._in_progress.remove(target)
        if generation != self._generation:
            return
        if address is None or (target.kind == "announced" and not self._may_dial(address[0])):
            self.unresolved = {target.address, *list(self.unresolved)[:1]}
            context.counters["resolve_failures"] += 1
            return
        self.unresolved.discard(target.address)
        try:
            initiator, datagram = self._open_handshake(target.key, routed)
        except Malformed:
            if self.peer and target.key == self.peer.noise_public_key:
                name = self.peer.name
                log.warning("cannot dial %r: its noise_public_key is not a usable key", name)
            return
        sender = routing_id(self._node_id) if routed else address
        self._attempts.append(_Attempt(initiator, sender, trio.current_time()))
        context.transport.send(datagram, address)
        context.counters["dials"] += 1

    def _open_handshake(self, noise_key: bytes, routed: bool) -> tuple[Initiator, bytes]:
        """Return the state of a new handshake that offers sealing, and its first datagram."""
        context = self._context
        ids, secret = (context.identity.node_id, self._node_id), context.random(KEY_BYTES)
        initiator = Initiator(*ids, noise_key, context.psk, secret, routed=routed, seal=True)
        if routed:
            return initiator, encode_handshake(initiator.opening, ids)
        return initiator, encode_handshake(initiator.opening, None, hint=routing_id(ids[0]))

    def _may_dial(self, host: str) -> bool:
        """Return whether an announced address is safe to dial.

        Any member of the mesh can announce any address, so an announcement must not make us send
        packets to this host or to its link-local network.
        """
        if (ip := ip_of(host)) is None:
            return True
        if ip.is_loopback:
            entry = self._context.directory.get(self._node_id, trio.current_time())
            return entry is not None and entry.is_local
        return not (ip.is_link_local or ip.is_multicast or ip.is_unspecified or ip.is_reserved)
