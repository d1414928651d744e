"""Opens sessions with one peer: when to dial, where to dial, and the handshakes in progress."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Literal

import trio
from attrs import frozen

from tallynode.config.model import HostPort, Peer
from tallynode.journal.peers import Contact
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.connection import STALLED_SECS, Connection
from tallynode.node.mesh.nat.puncher import PUNCH_SECS, HolePuncher
from tallynode.node.mesh.udp import Address
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import KEY_BYTES
from tallynode.wire.transport.announcement import Announcement
from tallynode.wire.transport.noise import Initiator, SessionKeys
from tallynode.wire.transport.packet import encode_handshake, routing_id
from tallynode.wire.transport.rendezvous import CONE_TAG, SYMMETRIC_TAG
from tallynode.wire.transport.routing import may_send_to
from tallynode.wire.trust import Trust

log = logging.getLogger(__name__)

FAST_RETRY_SECS = 1.0
FAST_DIALS = 40  # We retry fast for this many dials, since Net can ignore us for 30 s.
SLOW_RETRY_SECS = 4.0
STAGGER_SECS = 0.25  # Each target is dialed this long after the target before it.
RESOLVE_SECS = 10.0
MAX_ADDRESSES = 8  # Each dial tries at most this many of a name's addresses, within SPREAD_SECS.
SPREAD_SECS = 0.7
OPEN_ATTEMPTS = 16  # Several attempts stay open, since a reply may arrive after the next dial.
FIRST_UPGRADE_SECS = 1.0
MAX_UPGRADE_SECS = 300.0
# Once a session has carried a call, Net lets a new session replace it only after 15 s of silence.
NET_SILENCE_SECS = 15.5
NET_UPGRADE_SECS = 3.0  # We stay silent this much longer, for the punch and the handshake.


@frozen
class DialTarget:
    """An address at which the peer may answer, and the Noise key to use there."""

    kind: Literal["punched", "configured", "remembered", "announced", "relay"]
    address: HostPort
    key: bytes


@frozen
class _Attempt:
    initiator: Initiator
    sender: int | Address  # Who must send the reply: a routing id if routed, else an address.
    sent_at: float


def _is_behind_nat(announced: Announcement) -> bool:
    """Return whether a call should go through a relay at once, and not wait for a direct dial.

    A Net node behind a cone NAT does not count. Its punch usually ends before the relay's turn,
    whereas a relayed session that has carried a call is hard to replace.
    """
    return SYMMETRIC_TAG in announced.tags or (announced.seals and CONE_TAG in announced.tags)


class Dialer:
    """Dials one peer.

    `dial_if_due` and `upgrade_if_due` start a dial if one is due, and return the time at which to
    call them again.

    A handshake has two forms. The *routed* form is wrapped in an envelope that names both nodes,
    and the *direct* form is not. A configured address gets the two forms in turn, because a
    started Net node answers only the routed form, and one that waits in `accept()` only the direct.
    """

    def __init__(
        self,
        context: MeshContext,
        node_id: int,
        puncher: HolePuncher,
        wake: Callable[[float], None],
    ) -> None:
        self.peer: Peer | None = None
        self.contact: Contact | None = None  # Where the peer was before our restart.
        self.unresolved: set[HostPort] = set()  # The last addresses that failed to resolve.
        self._context = context
        self._node_id = node_id
        self._puncher = puncher
        self._wake = wake
        self._punched: HostPort | None = None  # A punch has opened this address; dial it once.
        self._punched_until = -math.inf
        self._relay_dialed_at = -math.inf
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
        last = self._context.last_addresses.get(self._node_id)
        found = (
            self.peer and self.peer.noise_public_key,
            entry and entry.announcement.noise_key,
            self.contact and self.contact.noise_key,
            last and last.noise_key,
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
        if self._punched and now < self._punched_until:
            targets.append(DialTarget("punched", self._punched, key))
        if peer and peer.address:
            targets.append(DialTarget("configured", peer.address, keys[0]))
        if contact and contact.noise_key:
            targets.append(DialTarget("remembered", HostPort(contact.host, contact.port), key))
        if entry and entry.address:
            targets.append(DialTarget("announced", entry.address, key))
        elif last := context.last_addresses.get(self._node_id):
            targets.append(DialTarget("announced", HostPort(last.host, last.port), key))
        route = context.routes.get(self._node_id, now)
        if route and route.distance > 1:
            for each in context.routes.candidates(self._node_id, now):
                targets.append(DialTarget("relay", HostPort(*context.neighbours[each.via]), key))
        if entry and _is_behind_nat(entry.announcement):
            targets.sort(key=lambda target: target.kind == "announced")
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
        if required_trust is not Trust.SEALED:
            self._request_punch(now)
        self._start_dials(targets, nursery, now, only_routed=required_trust is Trust.SEALED)
        return self._dial_at

    def upgrade_if_due(
        self, current: Connection, nursery: trio.Nursery, now: float, *, calling: bool, used: bool
    ) -> float:
        """The link calls this while `current` works, to replace a poor session with a better one.

        A session is poor if it is relayed, or if the peer has only claimed its node id. `calling`
        says that a call of either end is open, and `used` that the session has carried a call.
        """
        # The attempts stay open, because Net drops its old session if it answers one of them.
        self._dials = 0
        if not (current.relayed or current.rank is Trust.CLAIMED):
            return math.inf
        if now < self._upgrade_at and now >= self._punched_until:
            return self._upgrade_at
        if current.dialed and not current.sealed:
            # Net has one session for each peer, so a new session would lose a call on the old one.
            if calling:
                return math.inf
            if used or current.keys.epoch:
                replaceable_at = current.session.heard_at + NET_SILENCE_SECS
                current.quiet_until = replaceable_at + NET_UPGRADE_SECS
                if now < replaceable_at:
                    return replaceable_at
            self._request_punch(now)
        self.schedule_upgrade(now, min(4 * self._upgrade_pause, MAX_UPGRADE_SECS))
        if targets := [target for target in self.targets(now) if target.kind != "relay"]:
            self._start_dials(targets, nursery, now, only_routed=True)
        self._punched_until = -math.inf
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

    def _request_punch(self, now: float) -> None:
        """Ask for a punch to a Net node. A tallynode opens its NAT by dialing us in turn."""
        entry = self._context.directory.get(self._node_id, now)
        if not (entry and entry.announcement.seals):
            self._puncher.request(self._node_id, self._dial_punched, now)

    def _dial_punched(self, address: Address, now: float) -> None:
        self._punched, self._punched_until = HostPort(*address), now + PUNCH_SECS
        # Net keeps the session whose opening arrives last, so do not overtake a relayed opening.
        self._dial_at = self._relay_dialed_at + STAGGER_SECS
        self._wake(now)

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
        if targets[0].kind == "punched":
            self._generation += 1
            targets, self._punched_until = targets[:1], -math.inf
        for index, target in enumerate(targets):
            if target not in self._in_progress:
                self._in_progress.add(target)
                routed = only_routed or target.kind != "configured" or self._dials % 2 == 0
                delay = index * STAGGER_SECS
                nursery.start_soon(self._dial, target, routed, delay, self._generation)
        self._dials += 1

    async def _dial(self, target: DialTarget, routed: bool, delay: float, generation: int) -> None:
        addresses = []
        if delay:
            await trio.sleep(delay)
        if target.kind in ("punched", "relay", "remembered"):
            addresses = [(target.address.host, target.address.port)]
        elif generation == self._generation:
            addresses = await self._resolve(target)
        self._in_progress.remove(target)
        for index, address in enumerate(addresses):
            if index:
                await trio.sleep(min(STAGGER_SECS, SPREAD_SECS / len(addresses)))
            if generation == self._generation:
                for psk in self._mesh_keys():
                    self._send_opening(target, address, psk, routed)

    async def _resolve(self, target: DialTarget) -> list[Address]:
        context, found = self._context, []
        with trio.move_on_after(RESOLVE_SECS):
            found = await context.transport.resolve(target.address.host, target.address.port)
        if target.kind == "announced":
            entry = context.directory.get(self._node_id, trio.current_time())
            known = entry or context.last_addresses.get(self._node_id)
            is_local = known is not None and known.is_local
            found = [each for each in found if may_send_to(each[0], from_this_host=is_local)]
        if not found:
            self.unresolved = {target.address, *list(self.unresolved)[:1]}
            context.counters["resolve_failures"] += 1
            return []
        self.unresolved.discard(target.address)
        # If there are too many addresses, each dial takes another part of the list.
        first = int.from_bytes(context.random(2)) % len(found) if len(found) > MAX_ADDRESSES else 0
        return (found[first:] + found[:first])[:MAX_ADDRESSES]

    def _mesh_keys(self) -> tuple[bytes, ...]:
        keyring = self._context.keyring
        chance = self._context.random(1)[0] if keyring.old_keys and self._dials > 1 else None
        return keyring.keys_to_dial(self._node_id, chance)

    def _send_opening(self, target: DialTarget, address: Address, psk: bytes, routed: bool) -> None:
        context = self._context
        try:
            initiator, datagram = self._open_handshake(target.key, psk, routed)
        except Malformed:
            if self.peer and target.key == self.peer.noise_public_key:
                name = self.peer.name
                log.warning("cannot dial %r: its noise_public_key is not a usable key", name)
            return
        sender = routing_id(self._node_id) if routed else address
        self._attempts.append(_Attempt(initiator, sender, trio.current_time()))
        context.transport.send(datagram, address)
        context.counters["dials"] += 1
        if target.kind == "relay":
            self._relay_dialed_at = trio.current_time()

    def _open_handshake(
        self, noise_key: bytes, psk: bytes, routed: bool
    ) -> tuple[Initiator, bytes]:
        """Return the state of a new handshake that offers sealing, and its first datagram."""
        context = self._context
        ids, secret = (context.identity.node_id, self._node_id), context.random(KEY_BYTES)
        initiator = Initiator(*ids, noise_key, psk, secret, routed=routed, seal=True)
        if routed:
            return initiator, encode_handshake(initiator.opening, ids)
        return initiator, encode_handshake(initiator.opening, None, hint=routing_id(ids[0]))
