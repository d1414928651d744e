"""One session with a peer, together with its address, its liveness probes and its open calls."""

import math
from collections.abc import Callable

import trio

from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.credentials import PROOF_TRIES, Credentials
from tallynode.node.mesh.udp import Address
from tallynode.wire.members import roster
from tallynode.wire.session import HEARTBEAT_SECS, Session
from tallynode.wire.transport import packet, routing
from tallynode.wire.transport.noise import SessionKeys
from tallynode.wire.transport.packet import Dropped, Header
from tallynode.wire.trust import Trust

# A session is *suspect* when a packet has gone unanswered for this long, and for this many resend
# timeouts. Other relays are then tried, which costs nothing if the session was only slow.
SUSPECT_SECS = 0.5
SUSPECT_RESENDS = 3
# A session is *stalled*, and may be dead, when a packet has gone unanswered for this long.
STALLED_SECS = 1.5
# A session has *failed* when a packet has gone unanswered for this long. We stop routing over it.
FAILED_SECS = 5.0
PROBE_SECS = HEARTBEAT_SECS + 1.5  # After this much silence we send a probe.
OUTAGE_SECS = 3 * HEARTBEAT_SECS  # After this much silence the peer may have marked us as failed.
OUTAGE_PROBE_SECS = 120.0
ANNOUNCE_SECS = 60.0  # Net forgets a route after 90 s.
PROOF_SECS = 1.0
# A handshake opening can be replayed with any source address. So we send only a few packets to
# that address until the peer has shown that it holds the keys.
UNCONFIRMED_PROBES = 4


class Connection:
    """Connects one `Session`, which does no I/O, to the network and to its link's timer.

    `wake` asks the link to call `tick` no later than the given time. `dialed` says that we, and
    not the peer, began the handshake.
    """

    def __init__(
        self,
        context: MeshContext,
        node_id: int,
        keys: SessionKeys,
        address: Address,
        wake: Callable[[float], None],
        now: float,
        *,
        dialed: bool,
        relayed: bool = False,
    ) -> None:
        self.node_id = node_id
        self.keys = keys
        self.address = address  # This is the relay's address if `relayed` is set.
        self.relayed = relayed
        self.dialed = dialed
        self.sealed = keys.sealed
        # The peer has shown that it holds the keys now and, on a sealed session, has signed.
        self.confirmed = False
        # The handshake used an old mesh key, and the peer has not yet taken the current one.
        self.catching_up = keys.mesh_key != context.psk
        self.failed = False
        self.closed = False
        self.opening = self.reply = b""  # The two handshake messages, if the peer dialed us.
        self.peer_announcement = b""  # The last announcement that the peer sent about itself.
        # What the peer's clock read at trio's time 0, in seconds, going by that announcement.
        self.peer_clock: float | None = None
        self.tags: frozenset[str] = frozenset()  # Its tags, in case the directory has no room.
        self.session = Session(keys, context.identity.origin, context.queued, self._emit, wake, now)
        self.credentials = Credentials(
            context, node_id, keys, self.session.send_unacknowledged, dialed=dialed
        )
        # The RPC services whose reply channels we are subscribed to. Clearing this set makes the
        # next call to each service subscribe again.
        self.subscribed: set[str] = set()
        # Our calls that wait for a response, by call id. Setting a call's event ends its wait.
        self.calls: dict[int, trio.Event] = {}
        self.calls_served = 0  # The number of the peer's calls that we have not answered yet.
        self.asked_to_announce = False
        self.demands_membership = False  # The peer refused a call that had no organisation's proof.
        self.quiet_until = -math.inf  # Before this time, silence alone causes no probe.
        self._context = context
        self._wake = wake
        self._envelope = packet.envelope_for(context.identity.node_id, node_id)
        self._our_announcement = b""
        self._probes = 0
        self._probe_at = math.inf
        self._prove_at = math.inf

    @property
    def trust(self) -> Trust:
        return self.credentials.trust

    @property
    def rank(self) -> Trust:
        """The trust level by which a link chooses among its sessions.

        Whoever answers our dial holds the peer's Noise key, which counts as much as a proof. An
        announcement counts for nothing here, since anyone can replay one.
        """
        if self.trust >= Trust.PROVED:
            return self.trust
        return Trust.PROVED if self.dialed else Trust.CLAIMED

    @property
    def suspect_at(self) -> float:
        wait = max(SUSPECT_SECS, SUSPECT_RESENDS * self.session.round_trip.resend_timeout)
        return self.session.unanswered_since + min(wait, STALLED_SECS)

    @property
    def stalls_at(self) -> float:
        return self.session.unanswered_since + STALLED_SECS

    def carries(self, service: str | None) -> bool:
        """Return whether this session may carry calls to the RPC service, in either direction."""
        return not self.catching_up or service == roster.SERVICE

    def require_confirmation(self, header: Header, payload: bytes, now: float) -> None:
        """Raise Dropped unless this decrypted packet confirms the session.

        Any packet confirms a new session with Net. A sealed session needs the peer's hello. A
        resumed session needs an answer to our own probe, since other packets may be replays.
        """
        if not self.sealed and not self.keys.epoch:
            return
        events = packet.decode_events(payload, header.event_count)
        if self.sealed and header.subprotocol == packet.HELLO and events:
            self.credentials.receive_hello(events[0], now)
        elif self.sealed or header.subprotocol != packet.PROOF:
            raise Dropped("ignored_early_packet")
        elif any(map(self.credentials.answers_our_request, events)):
            # We do not know which packets our last run accepted, so refuse all earlier packets.
            self.session.cipher.window.reject_older()
        else:
            raise Dropped("ignored_early_packet")

    def confirm(self, now: float) -> None:
        self.confirmed = True
        self.session.heard_at, self.session.unanswered_since = now, math.inf
        if self.sealed:
            self._probe_at = math.inf
        else:
            self.start_proof(now)
        if self._probe_at == math.inf or self.keys.epoch:
            self.announce(now)

    def receive(
        self, header: Header, payload: bytes, source: Address, relayed: bool, now: float
    ) -> list[bytes]:
        """Handle a decrypted packet, and return its events."""
        moved = source != self.address or relayed != self.relayed
        # Only the newest packet shows where the peer is now. An older one may have been delayed.
        if moved and header.counter == self.session.cipher.window.highest:
            self.address, self.relayed = source, relayed
            self._wake(now)
        if self.failed:
            self.failed = False
            self._wake(now)
        if now - self.session.heard_at > OUTAGE_SECS:
            # End the outage first, or the announcement would be retried only at the slow rate.
            self.session.heard_at = now
            self.reannounce(now)
        return self.session.receive(header, payload, now)

    def announce(self, now: float) -> None:
        """Send our announcement, and repeat it until the peer acknowledges it."""
        announcer = self._context.announcer
        if not self.sealed:
            self._our_announcement = announcer.body(now)  # Net needs a new version each time.
            self.start_probing(now)
            return
        body = announcer.body(now, ANNOUNCE_SECS)
        self._announce_privately(now)
        age_ms = int((now - announcer.signed_at) * 1000)
        own_id = self._context.identity.node_id
        offer = routing.RouteOffer(own_id, 0, announcer.version, 0, age_ms, body)
        self.session.send_gossip(packet.OFFER, routing.encode_offer(offer), now)

    def reannounce(self, now: float) -> None:
        """Announce and subscribe again. Net silently drops both when it marks us as failed."""
        self.subscribed.clear()
        self.announce(now)

    def start_proof(self, now: float) -> None:
        """Begin to prove our identity to a Net peer."""
        self.credentials.proofs_left = PROOF_TRIES
        self._prove_at = now
        self._wake(now)

    def start_probing(self, now: float) -> None:
        """Send packets that the peer must answer, until it does. Heartbeats get no answer."""
        self.session.announcement_acked = False
        self._probes = 0
        self._send_probe(now)

    def check_alive(self, now: float) -> bool:
        """Return False if the session is suspect. Probe the peer if it has been silent."""
        if now > self.session.heard_at + SUSPECT_SECS and self._probe_at == math.inf:
            self.start_probing(now)
        return now < self.suspect_at

    def probe_through(self, relay: Address) -> None:
        """Probe a tallynode through a relay. If the answer comes that way, the session moves."""
        usual, self.address = self.address, relay
        self.credentials.request_challenge()
        self.address = usual

    def tick(self, now: float) -> float:
        """Run the timers that are due, and return the time at which to call `tick` again."""
        session = self.session
        if session.unanswered_since == math.inf if self.sealed else session.announcement_acked:
            self._probe_at = math.inf
        if now >= self._probe_at:
            self._send_probe(now)
        if not self.confirmed:
            return self._probe_at
        if now >= self._prove_at:
            self._retry_proof(now)
        silent_at = max(session.heard_at + PROBE_SECS, self.quiet_until)
        if self._probe_at == math.inf and now >= silent_at:
            self.start_probing(now)
        probe_at = silent_at if self._probe_at == math.inf else self._probe_at
        due = min(session.tick(now), probe_at, self._prove_at)
        fails_at = session.unanswered_since + FAILED_SECS
        self.failed = now >= fails_at
        return due if self.failed else min(due, fails_at)

    def fail_calls(self) -> None:
        for finished in self.calls.values():
            finished.set()

    def close(self) -> None:
        self.closed = True
        self.session.close()
        self.fail_calls()

    def _announce_privately(self, now: float) -> None:
        if event := self._context.announcer.private_event:
            self.session.send_gossip(packet.PRIVATE_ANNOUNCEMENT, event, now)

    def _retry_proof(self, now: float) -> None:
        credentials = self.credentials
        credentials.proofs_left = max(0, credentials.proofs_left - 1)
        self._prove_at = now + PROOF_SECS if credentials.proofs_left else math.inf
        if credentials.proofs_left:
            credentials.request_challenge()

    def _send_probe(self, now: float) -> None:
        if self.sealed and not self.confirmed:
            self.credentials.send_hello()
        elif self.sealed or (self.keys.epoch and not self.confirmed):
            self.credentials.request_challenge()
        else:
            self.session.send_control(packet.ANNOUNCEMENT, self._our_announcement)
            self._announce_privately(now)
        self.session.expect_answer(now)
        self._probes += 1
        self._probe_at = now + self.session.round_trip.timeout_after(self._probes)
        if not self.confirmed and self.opening and self._probes >= UNCONFIRMED_PROBES:
            self._probe_at = math.inf
        elif now > self.session.heard_at + OUTAGE_SECS and self.confirmed:
            self._probe_at = now + OUTAGE_PROBE_SECS  # Heartbeats suffice until the peer is back.
        self._wake(self._probe_at)

    def _emit(self, datagram: bytes) -> None:
        if self.relayed:
            datagram = self._envelope + datagram
        self._context.transport.send(datagram, self.address)
