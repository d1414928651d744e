"""The link to one peer: the state machine that decides which of its sessions carries calls.

How it works
------------

Each handshake makes a new session, held in a `Connection`. A peer can have several at once, because
both ends may dial at the same time, the peer may restart, and anyone with the mesh key can start a
handshake in the peer's name. A connection moves through these states, and can be dropped in each:

    handshake --> unconfirmed --> candidate --> current <--> previous --> draining

unconfirmed
    The handshake is complete, but its opening may have been a replay or a forgery. The connection
    replaces nothing until the peer shows that it holds the keys (`Connection.require_confirmation`
    has the rules). A link keeps at most MAX_UNCONFIRMED in each direction.

candidate
    The connection is confirmed. It becomes current as soon as two things hold: its rank reaches the
    link's `required_trust`, and the current connection is missing, stalled, or of no higher rank.
    Usually both hold at once. Otherwise the candidate waits, since its rank rises if the peer gives
    an identity proof. A newer candidate replaces an older one.

current
    New calls use this connection, and gossip and the peer store are told about it.

previous
    This was the current connection until a candidate replaced it. It is kept because it may still
    carry calls, and because two ends that dial at once can disagree on which session is newer. It
    becomes current again if the current connection is dropped, or stalls while this one answers.

draining
    This was the previous connection, is sealed, and still answers. It stays until its calls have
    ended. When both ends of a relayed link dial a direct path at once, two new sessions arrive
    together, and the relayed session's calls would otherwise be lost.

`required_trust` protects against a downgrade. It is the highest trust level that the peer has
proved, now or before a restart, and it is SEALED if the peer's announcement or our config says
that the peer is a tallynode. Only the operator's `unpin` lowers it.

Each link has one task, `run`, which serves the timers of all its connections and of its `Dialer`.
The task ends when the link has no connection and nobody needs the peer.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from tallynode.config.model import HostPort, Peer
from tallynode.journal.peers import Contact
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.connection import OUTAGE_SECS, Connection
from tallynode.node.mesh.link.dialer import Dialer
from tallynode.node.mesh.link.duplicates import DuplicateWatch
from tallynode.node.mesh.nat.puncher import HolePuncher
from tallynode.node.mesh.udp import Address
from tallynode.wire.transport.noise import SessionKeys
from tallynode.wire.transport.packet import Dropped
from tallynode.wire.trust import Trust

log = logging.getLogger(__name__)

# This much silence ends a session. Net refuses a new session while it hears us on the old one, so
# a session that we can dial again ends early. If Net dialed us, it will never dial again and keeps
# its own end for 900 s, so we keep ours as long.
DIALED_SILENCE_SECS = 30.0
ANSWERED_SILENCE_SECS = 900.0
STRANGER_CONFIRM_SECS = 30.0
MAX_UNCONFIRMED = 4
# Net dials only once, so `ping` and the log remember a refused downgrade for this long.
DOWNGRADE_MEMORY_SECS = 3600.0
# Calls on the previous session fail when this many resend timeouts pass without an answer.
GRACE_RESENDS = 3
DRAIN_SECS = 3.0  # A draining session stays at least this long, for requests that are on their way.
RESTORE_SECS = 10.0  # For this long after our start, we dial the tallynodes that we had links to.
# A link that we opened for a call ends when it is idle, since every neighbour adds to the gossip.
# A few such links stay, and keep the mesh connected when configured peers fail.
IDLE_SECS = 600.0
KEPT_NEIGHBOURS = 8
RELAY_PROBE_SECS = 0.25  # A suspect relayed session probes its relays this often.

DOWNGRADED = (
    "the peer is known as a tallynode, but a Net link was offered in its name; if the peer has "
    "really gone back to Net, `unpin` it"
)


class Link:
    """All sessions with one peer. `on_change` is called when the current connection changes."""

    def __init__(
        self,
        context: MeshContext,
        node_id: int,
        sessions: dict[int, Connection],
        puncher: HolePuncher,
        on_change: Callable[["Link"], None],
    ) -> None:
        self.node_id = node_id
        self.peer: Peer | None = None  # The peer's `[[peers]]` entry, if it has one.
        self.entity: bytes | None = None
        self.required_trust = Trust.CLAIMED
        self.current: Connection | None = None
        self.dialer = Dialer(context, node_id, puncher, self.wake)
        self.duplicates = DuplicateWatch(context, self.wake)
        self.changed = trio.Event()  # `notify_waiters` sets this event and replaces it.
        self.waiting_calls = 0
        self.used_at = -math.inf  # When a request or a response last arrived.
        self._downgraded_at = -math.inf  # When we last refused an unsealed session.
        self._context = context
        self._sessions = sessions  # The connections of all links, by session id.
        self._on_change = on_change
        self._previous: Connection | None = None
        self._draining: Connection | None = None
        self._candidate: Connection | None = None
        self._unconfirmed: list[Connection] = []
        self._lost_heard_at: float | None = None
        self._reported: object = None
        self._linked_at = -math.inf
        self._restore_until = -math.inf
        self._probe_relays_at = -math.inf
        self._due = -math.inf
        self._timer = trio.CancelScope()

    def __str__(self) -> str:
        return self.peer.name if self.peer else str(self.node_id)

    @property
    def heard_at(self) -> float | None:
        return self.current.session.heard_at if self.current else self._lost_heard_at

    @property
    def is_removed(self) -> bool:
        return self.node_id in self._context.keyring.removed

    @property
    def where(self) -> str:
        """The peer's address in parentheses, for the end of an error. It is empty if unknown."""
        if self.current is not None:
            via = "through the relay at" if self.current.relayed else "at"
            return f" ({via} {HostPort(*self.current.address)})"
        return f" (at {self.peer.address})" if self.peer and self.peer.address else ""

    def is_up(self, now: float) -> bool:
        return self.current is not None and now < self.current.stalls_at

    def is_downgraded(self, now: float) -> bool:
        """Return whether the last thing heard in the peer's name was a Net link that we refused."""
        return self._downgraded_at > max(now - DOWNGRADE_MEMORY_SECS, self.heard_at or -math.inf)

    def runs_newer_net(self, now: float) -> bool:
        """Return whether the last thing heard in the peer's name was an opening of Net 0.47."""
        seen_at = self._context.incompatible.seen_at(self.node_id, now)
        return seen_at > (self.heard_at or -math.inf)

    def knows_services(self) -> bool:
        """Return whether there is a session, and waiting would tell no more about its services.

        A tallynode always sends its announcement on a new session. A Net node may never do so.
        """
        current = self.current
        return current is not None and bool(current.peer_announcement or not current.sealed)

    def connections(self) -> list[Connection]:
        held = (self.current, self._previous, self._draining, self._candidate, *self._unconfirmed)
        return [connection for connection in held if connection is not None]

    def configure(self, peer: Peer | None) -> None:
        if peer != self.peer:
            self.peer = self.dialer.peer = peer
            self._dial_soon()

    @contextmanager
    def needed(self) -> Iterator[None]:
        """Keep the link for the duration of the block, and dial if no session works."""
        self.waiting_calls += 1
        self._dial_soon()
        try:
            yield
        finally:
            self.waiting_calls -= 1
            self.wake(-math.inf)

    def wake(self, at: float) -> None:
        """Make the link's task run its timers no later than `at`."""
        if at < self._due:
            self._due = self._timer.deadline = at

    def notify_waiters(self) -> None:
        self.changed.set()
        self.changed = trio.Event()

    def update_required_trust(self, now: float) -> None:
        """Raise `required_trust` to what is now known, and drop the sessions that fall short."""
        context = self._context
        pinned = context.peer_store.pins.get(self.node_id, Trust.CLAIMED)
        required = Trust.SEALED if self._must_be_sealed(now) else max(self.required_trust, pinned)
        self.required_trust = required
        for connection in self.connections():
            if required is Trust.SEALED:
                is_weak = not connection.sealed
            else:
                # A connection that is not in use yet may still give an identity proof.
                in_use = connection in (self.current, self._previous)
                is_weak = in_use and connection.rank < required
            if is_weak:
                context.counters["dropped_downgrade"] += 1
                self._drop(connection)
                self.wake(now)

    def apply_keyring(self) -> None:
        """Drop the sessions that a new keyring does not allow."""
        for connection in reversed(self.connections()):
            if not self._is_allowed(connection.keys, connection.credentials.entity):
                self._drop(connection)
        self._dial_soon()

    def forget_trust(self) -> None:
        """Forget what the peer has proved, and drop the sessions that proved it."""
        self.required_trust = Trust.CLAIMED
        for connection in self.connections():
            if connection.trust >= Trust.PROVED:
                self._drop(connection)
        self._dial_soon()

    def identity_updated(self, connection: Connection, now: float) -> None:
        """Call this when a connection is confirmed, or its peer has announced or proved itself."""
        self.entity = connection.credentials.entity or self.entity
        if connection.trust >= Trust.PROVED:
            configured = self.peer is not None
            self._context.peer_store.pin(self.node_id, connection.trust, configured=configured)
            self.required_trust = max(self.required_trust, connection.trust)
        self.update_required_trust(now)
        self._consider_candidate(now)
        self.wake(now)
        self.notify_waiters()

    def add(
        self, keys: SessionKeys, address: Address, now: float, *, dialed: bool, relayed: bool
    ) -> Connection:
        """Add an unconfirmed connection. Raises Dropped if the session is not allowed."""
        if not self._is_allowed(keys, None):
            raise Dropped("dropped_not_member")
        self.update_required_trust(now)
        if self.required_trust is Trust.SEALED and not keys.sealed:
            if now > self._downgraded_at + DOWNGRADE_MEMORY_SECS:
                log.warning("refused a link in the name of %s: %s", self, DOWNGRADED)
            self._downgraded_at = now
            raise Dropped("dropped_downgrade")
        connection = Connection(
            self._context,
            self.node_id,
            keys,
            address,
            self.wake,
            now,
            dialed=dialed,
            relayed=relayed,
        )
        self._sessions[keys.session_id] = connection
        same_direction = [other for other in self._unconfirmed if other.dialed == dialed]
        if len(same_direction) >= MAX_UNCONFIRMED:
            # Drop the oldest connection of the host that has the most.
            hosts = [other.address[0] for other in (*same_direction, connection)]
            self._drop(max(same_direction, key=lambda other: hosts.count(other.address[0])))
        self._unconfirmed.append(connection)
        if self.current is not None and not dialed:
            self.current.subscribed.clear()  # The peer may have restarted.
        self.wake(now)
        return connection

    def confirm(self, connection: Connection, now: float) -> None:
        """Make an unconfirmed connection the candidate, and promote it if that is allowed."""
        if not self._is_allowed(connection.keys, connection.credentials.entity):
            self._drop(connection)
            raise Dropped("dropped_not_member")
        index = self._unconfirmed.index(connection)
        for older in self._unconfirmed[:index]:
            if older.dialed == connection.dialed and older.rank <= connection.rank:
                self._drop(older)
        self._unconfirmed.remove(connection)
        connection.confirm(now)
        if self._candidate is not None:
            self._drop(self._candidate)
        self._candidate = connection
        self.identity_updated(connection, now)
        if self._candidate is not None and self.current is not None:
            self.current.start_probing(now)  # If the current session is dead, it will stall.

    def restore(self, contact: Contact, now: float) -> None:
        """Bring back the link that we had before our restart, by resuming it or by dialing."""
        self.dialer.contact = contact
        self._restore_until = now + RESTORE_SECS
        if keys := self._context.peer_store.resumed_keys(self.node_id, contact):
            address = contact.host, contact.port
            resumed = self.add(keys, address, now, dialed=contact.dialed, relayed=contact.relayed)
            if contact.trust == Trust.PROVED:
                resumed.credentials.trust = Trust.PROVED
            resumed.start_probing(now)

    def report_changes(self) -> None:
        """Tell the peer store and `on_change` if the current connection or its state changed."""
        current = self.current
        state = current and (
            current,
            current.address,
            current.relayed,
            current.failed,
            current.credentials.trust,
        )
        if state != self._reported:
            self._reported = state
            contact = self._contact_for(current) if current else None
            self._context.peer_store.set_contact(self.node_id, contact)
            self._on_change(self)

    async def run(self, nursery: trio.Nursery) -> None:
        """Serve this link's timers. Return when the link has no connection and is not needed."""
        while True:
            self._due = math.inf
            due = self._tick(nursery, trio.current_time())
            self._due = min(due, self._due)
            if not (self._is_needed() or self.connections()):
                return
            with trio.CancelScope(deadline=self._due) as self._timer:
                await trio.sleep_forever()

    def _is_needed(self) -> bool:
        return bool(self.peer or self.waiting_calls or self.dialer.contact)

    def _is_allowed(self, keys: SessionKeys, entity: bytes | None) -> bool:
        keyring = self._context.keyring
        return keyring.allows(self.node_id, keys.mesh_key, sealed=keys.sealed, entity=entity)

    def _must_be_sealed(self, now: float) -> bool:
        """Return whether the peer's announcement or our config says that it is a tallynode."""
        entry = self._context.directory.get(self.node_id, now)
        return bool((entry and entry.announcement.seals) or (self.peer and self.peer.sealed))

    def _dial_soon(self) -> None:
        self.dialer.reset_backoff()
        self.wake(-math.inf)

    def _contact_for(self, connection: Connection) -> Contact | None:
        """Return what `restore` will need after a restart."""
        host, port = connection.address
        if connection.sealed:
            noise_key = connection.credentials.noise_key
            return None if connection.relayed else Contact(host, port, noise_key)
        secret = self._context.peer_store.encrypt_session(self.node_id, connection.keys)
        trust = int(Trust.PROVED if connection.trust is Trust.PROVED else Trust.CLAIMED)
        return Contact(host, port, None, secret, connection.dialed, connection.relayed, trust)

    def _consider_candidate(self, now: float) -> None:
        candidate, current = self._candidate, self.current
        if candidate is None or candidate.rank < self.required_trust:
            return
        may_replace = current is None or now >= current.stalls_at
        if current is not None and candidate.rank >= current.rank:
            may_replace |= not self.duplicates.must_wait(candidate, now)
        if may_replace:
            self._candidate = None
            if not candidate.dialed and candidate.rank >= Trust.PROVED:
                self.dialer.cancel_dials()
            self._make_current(candidate, now)

    def _make_current(self, connection: Connection, now: float) -> None:
        if self._previous is not None and self._previous is not connection:
            self._drain(self._previous)
        self._previous, self.current = self.current, connection
        if self._previous is not None:
            self._previous.session.unanswered_since = now
            self._previous.start_probing(now)
        self._linked_at = now
        self.dialer.schedule_upgrade(now)
        self._context.counters["sessions"] += 1
        where = "through the relay at" if connection.relayed else "at"
        log.info("linked to %s %s %s port %d", self, where, *connection.address)
        self.report_changes()
        self.wake(now)
        self.notify_waiters()

    def _drain(self, connection: Connection) -> None:
        if self._draining is not None:
            self._drop(self._draining)
        if connection.sealed:
            self._draining = connection
        else:
            self._close(connection)  # Net has only one session for each peer.

    def _end_draining(self, now: float) -> float:
        if (draining := self._draining) is None:
            return math.inf
        is_idle = not (draining.calls or draining.calls_served)
        if now < draining.stalls_at and not (is_idle and now > self._linked_at + DRAIN_SECS):
            return draining.stalls_at
        self._drop(draining)
        return math.inf

    def _close(self, connection: Connection) -> None:
        del self._sessions[connection.session.id]
        connection.close()

    def _expires_at(self, connection: Connection) -> float:
        if connection is self._previous:
            silence = OUTAGE_SECS
        elif connection.dialed or connection.sealed:
            silence = DIALED_SILENCE_SECS
        elif connection.confirmed or (self.peer and connection.opening):
            # A Net node may dial long before it starts, and sends nothing in between.
            silence = ANSWERED_SILENCE_SECS
        else:
            silence = STRANGER_CONFIRM_SECS
        return connection.session.heard_at + silence

    def _drop(self, connection: Connection) -> None:
        self._close(connection)
        if connection is self.current:
            log.info("lost the link to %s", self)
            self._lost_heard_at = connection.session.heard_at
            self.current, self._previous = self._previous, None
            self.report_changes()
            self.notify_waiters()
        elif connection is self._previous:
            self._previous = None
        elif connection is self._draining:
            self._draining = None
        elif connection is self._candidate:
            self._candidate = None
        else:
            self._unconfirmed.remove(connection)

    def _tick(self, nursery: trio.Nursery, now: float) -> float:
        """Run the timers that are due, and return the time at which the next one is due.

        The helpers below that return a time likewise return when they next need to run.
        """
        due = math.inf
        for connection in self.connections():
            if now >= self._expires_at(connection):
                self._drop(connection)
        if self._is_idle(now):
            for connection in reversed(self.connections()):
                self._drop(connection)
        self._consider_candidate(now)
        self._fall_back_to_previous(now)
        self._keep_original_process(now)
        for connection in self.connections():
            due = min(due, connection.tick(now), self._expires_at(connection))
        self.report_changes()
        due = min(due, self._end_restore(now), self._fail_calls_on_previous(now))
        due = min(due, self._end_draining(now), self._probe_relays(now))
        return min(due, self._run_dialer(nursery, now))

    def _is_idle(self, now: float) -> bool:
        current = self.current
        if current is None or now < max(self.used_at, self._linked_at) + IDLE_SECS:
            return False
        if self.peer or self.waiting_calls or current.calls:
            return False
        if not (current.sealed and current.dialed):
            return False
        return current.relayed or len(self._context.neighbours) > KEPT_NEIGHBOURS

    def _fall_back_to_previous(self, now: float) -> None:
        current, previous = self.current, self._previous
        if current is None or previous is None or now < current.stalls_at:
            return
        if previous.session.heard_at > current.session.unanswered_since:
            self._make_current(previous, now)

    def _keep_original_process(self, now: float) -> None:
        """If the current session leads to a duplicate of the peer, make it a candidate again."""
        current, previous = self.current, self._previous
        if current and previous and self.duplicates.both_run(current, previous, now):
            self._make_current(previous, now)
            if self._candidate is not None:
                self._drop(self._candidate)
            self._candidate, self._previous = current, None
        if self.current and self._candidate:
            self.duplicates.report(self, self.current, self._candidate, now)

    def _end_restore(self, now: float) -> float:
        if self.dialer.contact is None:
            return math.inf
        if self.current is None and now < self._restore_until:
            return self._restore_until
        self.dialer.contact = None
        if self.current is None:
            self._context.peer_store.set_contact(self.node_id, None)
        return math.inf

    def _fail_calls_on_previous(self, now: float) -> float:
        previous = self._previous
        if previous is None or not previous.calls:
            return math.inf
        session = previous.session
        grace_ends = session.unanswered_since + GRACE_RESENDS * session.round_trip.resend_timeout
        if now < grace_ends:
            return grace_ends
        previous.fail_calls()
        return math.inf

    def _probe_relays(self, now: float) -> float:
        """Look for another relay for a suspect session, so that its open calls survive.

        Net always answers through the relay of the handshake, so only a sealed session can move.
        """
        current, context = self.current, self._context
        if current is None or current.failed or not (current.sealed and current.relayed):
            return math.inf
        if now >= max(current.suspect_at, self._probe_relays_at):
            self._probe_relays_at = now + RELAY_PROBE_SECS
            for route in context.routes.candidates(self.node_id, now):
                current.probe_through(context.neighbours[route.via])
        return max(current.suspect_at, self._probe_relays_at)

    def _run_dialer(self, nursery: trio.Nursery, now: float) -> float:
        current = self.current
        if current is not None and now < (stalls_at := current.stalls_at):
            calling = bool(self.waiting_calls or current.calls or current.calls_served)
            used = self.used_at >= self._linked_at
            due = self.dialer.upgrade_if_due(current, nursery, now, calling=calling, used=used)
            return min(stalls_at, due)
        if self._is_needed() or (current and current.calls):
            return self.dialer.dial_if_due(self._unconfirmed, self.required_trust, nursery, now)
        return math.inf
