"""A session with a peer: where it leads, whether it is alive, and its open calls."""

import math
from collections.abc import Callable

from tallynode.node.mesh.answers import Answer
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.credentials import PROOF_TRIES, Credentials
from tallynode.node.mesh.subscriptions import Subscriptions
from tallynode.node.mesh.udp import Address
from tallynode.wire.transport import packet, routing
from tallynode.wire.transport.noise import Keys
from tallynode.wire.transport.packet import Dropped, Header
from tallynode.wire.transport.session import HEARTBEAT_SECS, Session
from tallynode.wire.transport.streams import FEEDBACK_STREAM
from tallynode.wire.trust import Trust

STALLED_SECS = 1.5  # Unanswered for this long, a session may be dead.
FAILED_SECS = 5.0  # After this long, we stop routing through it.
PROBE_SECS = HEARTBEAT_SECS + 1.5  # After this much silence we ask for a sign of life.
OUTAGE_SECS = 3 * HEARTBEAT_SECS  # After this much, the peer may have written us off.
OUTAGE_PROBE_SECS = 120.0
ANNOUNCE_SECS = 60.0  # Net forgets a route after 90 s.
PROOF_SECS = 1.0
# An opening can be replayed from any address, so little is sent until the peer has spoken.
UNCONFIRMED_PROBES = 4


class Connection:
    def __init__(
        self,
        context: MeshContext,
        node_id: int,
        keys: Keys,
        address: Address,
        wake: Callable[[float], None],
        now: float,
        *,
        dialled: bool,
        relayed: bool = False,
    ) -> None:
        self.node_id = node_id
        self.keys = keys
        self.address = address  # The relay's, if `relayed`.
        self.relayed = relayed
        self.dialled = dialled
        self.sealed = keys.sealed
        self.confirmed = False  # Whether the peer holds the keys now and, if sealed, has signed.
        self.failed = False
        self.closed = False
        self.opening = self.reply = b""  # The handshake, if we answered it.
        self.introduction = b""  # The peer's own announcement, as it last came.
        self.tags: frozenset[str] = frozenset()  # From that, in case the directory has no room.
        self.session = Session(keys, context.identity.origin, context.queued, self._emit, wake, now)
        self.credentials = Credentials(context, node_id, keys, self.tell, dialled=dialled)
        self.subscriptions = Subscriptions()
        self.calls: dict[int, Answer] = {}
        self.asked_to_announce = False
        self._context = context
        self._wake = wake
        self._envelope = packet.envelope_for(context.identity.node_id, node_id)
        self._ours = b""
        self._probes = 0
        self._probe_at = math.inf
        self._prove_at = math.inf

    @property
    def trust(self) -> Trust:
        return self.credentials.trust

    @property
    def standing(self) -> Trust:
        """For choosing among sessions. Whoever answers our dial holds the peer's Noise key, which
        says as much as a proof. An announcement says nothing, since anyone can replay it."""
        if self.trust >= Trust.PROVED:
            return self.trust
        return Trust.PROVED if self.dialled else Trust.CLAIMED

    @property
    def host(self) -> str | None:
        return None if self.relayed else self.address[0]

    @property
    def stalls_at(self) -> float:
        return self.session.unanswered_since + STALLED_SECS

    def admit(self, header: Header, payload: bytes, now: float) -> None:
        """Take a packet while unconfirmed. Raises Dropped unless it confirms the session."""
        if not self.sealed and not self.keys.epoch:
            return
        events = packet.decode_events(payload, header.event_count)
        if self.sealed and header.subprotocol == packet.HELLO and events:
            self.credentials.take_hello(events[0], now)
        elif self.sealed or header.subprotocol != packet.PROOF:
            raise Dropped("ignored_early_packet")
        elif any(map(self.credentials.is_our_answer, events)):
            # Which packets the last run took is forgotten. None from before this one will do.
            self.session.cipher.window.refuse_the_past()
        else:
            raise Dropped("ignored_early_packet")

    def confirm(self, now: float) -> None:
        self.confirmed = True
        self.session.heard_at, self.session.unanswered_since = now, math.inf
        if self.sealed:
            self._probe_at = math.inf
        elif self._context.seals:
            self.prove(now)
        if self._probe_at == math.inf or self.keys.epoch:
            self.announce(now)

    def receive(
        self, header: Header, payload: bytes, source: Address, relayed: bool, now: float
    ) -> list[bytes]:
        """Take an opened packet, and return its events."""
        moved = source != self.address or relayed != self.relayed
        if moved and header.counter == self.session.cipher.window.highest:
            self.address, self.relayed = source, relayed  # An older packet would not show it.
            self._wake(now)
        if self.failed:
            self.failed = False
            self._wake(now)
        if now - self.session.heard_at > OUTAGE_SECS:
            self.session.heard_at = now  # Or the announcement would not be repeated.
            self.reintroduce(now)
        return self.session.receive(header, payload, now)

    def tell(self, subprotocol: int, event: bytes) -> None:
        """Send one message, which is not even acknowledged."""
        origin, payload = self._context.identity.origin, packet.encode_event(event)
        seal = self.session.cipher.seal
        self._emit(seal(0, subprotocol, 0, FEEDBACK_STREAM, 0, origin, payload, 1))

    def deliver(self, subprotocol: int, event: bytes, now: float) -> bool:
        """Send one message, reliably if the peer is a tallynode. False if there is no room."""
        if self.sealed:
            return self.session.send_reliably(subprotocol, event, now) is not None
        self.tell(subprotocol, event)
        return True

    def announce(self, now: float) -> None:
        """Send our announcement, until it is acknowledged. Net needs a new version each time."""
        announcer = self._context.announcer
        if not self.sealed:
            self._ours = announcer.body(now)
            self.probe(now)
            return
        body = announcer.body(now, ANNOUNCE_SECS)
        age_ms = int((now - announcer.signed_at) * 1000)
        offer = routing.Offer(self._context.identity.node_id, 0, announcer.version, 0, age_ms, body)
        self.deliver(packet.OFFER, routing.encode_offer(offer), now)

    def reintroduce(self, now: float) -> None:
        """Net drops our identity and subscriptions when it marks us failed, and does not say so."""
        self.subscriptions.doubt()
        self.announce(now)

    def prove(self, now: float) -> None:
        """Give Net's identity proof."""
        self.credentials.proofs_left = PROOF_TRIES
        self._prove_at = now
        self._wake(now)

    def probe(self, now: float) -> None:
        """Draw a packet from the peer, which heartbeats do not."""
        self.session.announcement_acked = False
        self._probes = 0
        self._probe(now)

    def tick(self, now: float) -> float:
        """Do what is due, and return when to come back."""
        session = self.session
        if session.unanswered_since == math.inf if self.sealed else session.announcement_acked:
            self._probe_at = math.inf
        if now >= self._probe_at:
            self._probe(now)
        if not self.confirmed:
            return self._probe_at
        if now >= self._prove_at:
            self._ask_to_prove(now)
        if self._probe_at == math.inf and now >= session.heard_at + PROBE_SECS:
            self.probe(now)
        probe_at = session.heard_at + PROBE_SECS if self._probe_at == math.inf else self._probe_at
        due = min(session.tick(now), probe_at, self._prove_at)
        fails_at = session.unanswered_since + FAILED_SECS
        self.failed = now >= fails_at
        return due if self.failed else min(due, fails_at)

    def fail_calls(self) -> None:
        for answer in self.calls.values():
            answer.settled.set()

    def close(self) -> None:
        self.closed = True
        self.session.close()
        self.fail_calls()

    def _ask_to_prove(self, now: float) -> None:
        credentials = self.credentials
        credentials.proofs_left = max(0, credentials.proofs_left - 1)
        self._prove_at = now + PROOF_SECS if credentials.proofs_left else math.inf
        if credentials.proofs_left:
            credentials.ask()

    def _probe(self, now: float) -> None:
        if self.sealed and not self.confirmed:
            self.credentials.say_hello()
        elif self.sealed or (self.keys.epoch and not self.confirmed):
            self.credentials.ask()
        else:
            self.session.send_control(packet.ANNOUNCEMENT, self._ours)
        self.session.expect_answer(now)
        self._probes += 1
        self._probe_at = now + self.session.trip.wait(self._probes)
        if not self.confirmed and self.opening and self._probes >= UNCONFIRMED_PROBES:
            self._probe_at = math.inf
        elif now > self.session.heard_at + OUTAGE_SECS and self.confirmed:
            self._probe_at = now + OUTAGE_PROBE_SECS  # Heartbeats will do until the peer is back.
        self._wake(self._probe_at)

    def _emit(self, datagram: bytes) -> None:
        if self.relayed:
            datagram = self._envelope + datagram
        self._context.transport.send(datagram, self.address)
