"""Everything we have with one peer: its sessions, and which of them to use.

New calls take the newest session that the peer has proved it holds. The one before it is kept,
because the two ends can disagree on which is newest when both dial at once, and because a
session that only looked dead may still carry calls. A session of lower standing than a live one,
or than the peer has shown before, waits as the contender.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from tallynode.config.model import Peer
from tallynode.journal.peers import Contact
from tallynode.node.mesh import resume
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.connection import OUTAGE_SECS, Connection
from tallynode.node.mesh.link.dialer import Dialer
from tallynode.node.mesh.link.timetable import Timetable
from tallynode.node.mesh.udp import Address
from tallynode.wire.transport.noise import Keys
from tallynode.wire.transport.packet import Dropped
from tallynode.wire.trust import Trust

log = logging.getLogger(__name__)

# How much silence ends a session. Net refuses a new one while it hears us on the old, so one
# that we can dial again goes early. Net never dials again, and keeps its own end for 900 s.
DIALLED_SILENCE_SECS = 30.0
ANSWERED_SILENCE_SECS = 900.0
STRANGER_CONFIRM_SECS = 30.0
MAX_UNCONFIRMED = 4
DOWNGRADE_MEMORY_SECS = 3600.0  # For `ping` and the log. Net dials only once.
GRACE_RESENDS = 3  # The calls on a replaced session end when this many waits bring no answer.
# A link that we opened for a call ends when idle, since every neighbour adds to the gossip. A few
# stay, and hold the mesh together when configured peers fail.
IDLE_SECS = 600.0
KEPT_NEIGHBOURS = 8

DOWNGRADED = (
    "it is known as a tallynode, and a Net link has been offered in its name; if it has really "
    "gone back to Net, `unpin` it"
)


class Link:
    def __init__(
        self,
        context: MeshContext,
        node_id: int,
        sessions: dict[int, Connection],
        on_change: Callable[["Link"], None],
    ) -> None:
        self.node_id = node_id
        self.peer: Peer | None = None
        self.entity: bytes | None = None
        self.floor = Trust.CLAIMED  # The standing that a session needs to carry calls.
        self.current: Connection | None = None
        self.dialler = Dialer(context, node_id)
        self.changed = trio.Event()
        self.waiting_calls = 0
        self.used_at = -math.inf  # When a request or a response last came.
        self.downgraded_at = -math.inf  # When an unsealed session was last offered as its own.
        self._context = context
        self._sessions = sessions  # The whole mesh's, by session id.
        self._on_change = on_change
        self._previous: Connection | None = None
        self._contender: Connection | None = None
        self._unconfirmed: list[Connection] = []
        self._lost_heard_at: float | None = None
        self._published: object = None
        self._linked_at = -math.inf
        self._timetable = Timetable(context, self.dialler)
        self._due = -math.inf
        self._alarm = trio.CancelScope()

    def __str__(self) -> str:
        return self.peer.name if self.peer else str(self.node_id)

    @property
    def heard_at(self) -> float | None:
        return self.current.session.heard_at if self.current else self._lost_heard_at

    def is_up(self, now: float) -> bool:
        return self.current is not None and now < self.current.stalls_at

    def is_downgraded(self, now: float) -> bool:
        """Whether the last that we heard in its name was a Net link, which we refused."""
        return self.downgraded_at > max(now - DOWNGRADE_MEMORY_SECS, self.heard_at or -math.inf)

    def is_introduced(self) -> bool:
        """Whether there is a link, and what the peer serves is as well known as it will be."""
        return self.current is not None and bool(
            self.current.introduction or not self.current.sealed
        )

    def connections(self) -> list[Connection]:
        held = (self.current, self._previous, self._contender, *self._unconfirmed)
        return [connection for connection in held if connection is not None]

    def configure(self, peer: Peer | None) -> None:
        if peer != self.peer:
            self.peer = self.dialler.peer = peer
            self.hurry()

    def hurry(self) -> None:
        self.dialler.hurry()
        self.wake(-math.inf)

    @contextmanager
    def awaited(self) -> Iterator[None]:
        """Keeps the link, and dials if need be."""
        self.waiting_calls += 1
        self.hurry()
        try:
            yield
        finally:
            self.waiting_calls -= 1
            self.wake(-math.inf)

    def wake(self, at: float) -> None:
        if at < self._due:
            self._due = self._alarm.deadline = at

    def notify(self) -> None:
        self.changed.set()
        self.changed = trio.Event()

    def raise_floor(self, now: float) -> None:
        """Demand what the peer has proved before, or is said to be able to. End what is less."""
        context = self._context
        floor = max(self.floor, context.peer_store.pins.get(self.node_id, Trust.CLAIMED))
        entry = context.directory.get(self.node_id, now)
        if context.seals and ((entry and entry.said.seals) or (self.peer and self.peer.sealed)):
            floor = Trust.SEALED
        self.floor = floor
        for connection in self.connections():
            if floor is Trust.SEALED:
                is_weak = not connection.sealed
            else:
                in_use = connection in (self.current, self._previous)
                is_weak = in_use and connection.standing < floor
            if is_weak:
                context.counters["dropped_downgrade"] += 1
                self._drop(connection)
                self.wake(now)

    def reset(self) -> None:
        """Forget what the peer has proved, and with it the sessions that proved it."""
        self.floor = Trust.CLAIMED
        for connection in self.connections():
            if connection.trust >= Trust.PROVED:
                self._drop(connection)
        self.hurry()

    def identified(self, connection: Connection, now: float) -> None:
        """More is known of who is on that session."""
        self.entity = connection.credentials.entity or self.entity
        if connection.trust >= Trust.PROVED:
            configured = self.peer is not None
            self._context.peer_store.pin(self.node_id, connection.trust, configured=configured)
            self.floor = max(self.floor, connection.trust)
        self.raise_floor(now)
        self._settle_contest(now)
        self.wake(now)
        self.notify()

    def add(
        self, keys: Keys, address: Address, now: float, *, dialled: bool, relayed: bool
    ) -> Connection:
        """It displaces nothing until it is confirmed: an opening may be a replay, or a lie."""
        self.raise_floor(now)
        if self.floor is Trust.SEALED and not keys.sealed:
            if now > self.downgraded_at + DOWNGRADE_MEMORY_SECS:
                log.warning("refused a link in the name of %s: %s", self, DOWNGRADED)
            self.downgraded_at = now
            raise Dropped("dropped_downgrade")
        connection = Connection(
            self._context,
            self.node_id,
            keys,
            address,
            self.wake,
            now,
            dialled=dialled,
            relayed=relayed,
        )
        self._sessions[keys.session_id] = connection
        rivals = [it for it in self._unconfirmed if it.dialled == dialled]
        if len(rivals) >= MAX_UNCONFIRMED:
            hosts = [it.address[0] for it in (*rivals, connection)]  # The busiest loses its oldest.
            self._drop(max(rivals, key=lambda it: hosts.count(it.address[0])))
        self._unconfirmed.append(connection)
        if self.current is not None and not dialled:
            self.current.subscriptions.doubt()  # The peer may have restarted.
        self.wake(now)
        return connection

    def confirm(self, connection: Connection, now: float) -> None:
        place = self._unconfirmed.index(connection)
        for older in self._unconfirmed[:place]:
            if older.dialled == connection.dialled and older.standing <= connection.standing:
                self._drop(older)
        self._unconfirmed.remove(connection)
        connection.confirm(now)
        if self._contender is not None:
            self._drop(self._contender)
        self._contender = connection
        self.identified(connection, now)
        if self._contender is not None and self.current is not None:
            self.current.probe(now)

    def revisit(self, contact: Contact, now: float) -> None:
        """Take up the link that we had before our restart."""
        self._timetable.revisit(contact, now)
        if keys := resume.keys_of(self._context, self.node_id, contact):
            address = contact.host, contact.port
            resumed = self.add(keys, address, now, dialled=contact.dialled, relayed=contact.relayed)
            if contact.trust == Trust.PROVED:
                resumed.credentials.trust = Trust.PROVED
            resumed.probe(now)

    async def run(self, nursery: trio.Nursery) -> None:
        """Keep this link's timers. Returns when nothing is left of it."""
        while True:
            self._due = math.inf
            due = self._tick(nursery, trio.current_time())
            self._due = min(due, self._due)
            if not (self.peer or self.waiting_calls or self.dialler.contact or self.connections()):
                return
            with trio.CancelScope(deadline=self._due) as self._alarm:
                await trio.sleep_forever()

    def _settle_contest(self, now: float) -> None:
        contender, current = self._contender, self.current
        if contender is None or contender.standing < self.floor:
            return
        if current is None or contender.standing >= current.standing or now >= current.stalls_at:
            self._contender = None
            if not contender.dialled and contender.standing >= Trust.PROVED:
                self.dialler.abandon()
            self._promote(contender, now)

    def _promote(self, connection: Connection, now: float) -> None:
        if self._previous is not None and self._previous is not connection:
            self._close(self._previous)
        self._previous, self.current = self.current, connection
        if self._previous is not None:
            self._previous.session.unanswered_since = now
            self._previous.probe(now)
        self._linked_at = now
        self._timetable.linked(now)
        self._context.counters["sessions"] += 1
        way = "through the relay at" if connection.relayed else "at"
        log.info("linked to %s %s %s port %d", self, way, *connection.address)
        self.publish()
        self.wake(now)
        self.notify()

    def publish(self) -> None:
        """Tell routing and the journal, if there is anything new."""
        it = self.current
        state = it and (it, it.address, it.relayed, it.failed, it.trust)
        if state != self._published:
            self._published = state
            contact = resume.contact_of(self._context, it) if it else None
            self._context.peer_store.note(self.node_id, contact)
            self._on_change(self)

    def _close(self, connection: Connection) -> None:
        del self._sessions[connection.session.id]
        connection.close()

    def _expiry(self, connection: Connection) -> float:
        if connection is self._previous:
            silence = OUTAGE_SECS
        elif connection.dialled or connection.sealed:
            silence = DIALLED_SILENCE_SECS
        elif connection.confirmed or (self.peer and connection.opening):
            silence = ANSWERED_SILENCE_SECS  # Net may also dial long before it starts.
        else:
            silence = STRANGER_CONFIRM_SECS
        return connection.session.heard_at + silence

    def _drop(self, connection: Connection) -> None:
        self._close(connection)
        if connection is self.current:
            log.info("lost the link to %s", self)
            self._lost_heard_at = connection.session.heard_at
            self.current, self._previous = self._previous, None
            self.publish()
            self.notify()
        elif connection is self._previous:
            self._previous = None
        elif connection is self._contender:
            self._contender = None
        else:
            self._unconfirmed.remove(connection)

    def _tick(self, nursery: trio.Nursery, now: float) -> float:
        due = math.inf
        for connection in self.connections():
            if now >= self._expiry(connection):
                self._drop(connection)
        if self._is_idle(now):
            for connection in reversed(self.connections()):
                self._drop(connection)
        self._settle_contest(now)
        self._fall_back(now)
        for connection in self.connections():
            due = min(due, connection.tick(now), self._expiry(connection))
        self.publish()
        due = min(due, self._end_revisit(now), self._end_stranded_calls(now))
        return min(due, self._dial(nursery, now))

    def _is_idle(self, now: float) -> bool:
        it = self.current
        if it is None or now < max(self.used_at, self._linked_at) + IDLE_SECS:
            return False
        if self.peer or self.waiting_calls or it.calls or not (it.sealed and it.dialled):
            return False
        return it.relayed or len(self._context.neighbours) > KEPT_NEIGHBOURS

    def _fall_back(self, now: float) -> None:
        current, previous = self.current, self._previous
        if current is None or previous is None or now < current.stalls_at:
            return
        if previous.session.heard_at > current.session.unanswered_since:
            self._promote(previous, now)

    def _end_revisit(self, now: float) -> float:
        if self.dialler.contact is None:
            return math.inf
        if self.current is None and now < self._timetable.revisit_until:
            return self._timetable.revisit_until
        self.dialler.contact = None
        if self.current is None:
            self._context.peer_store.note(self.node_id, None)
        return math.inf

    def _end_stranded_calls(self, now: float) -> float:
        previous = self._previous
        if previous is None or not previous.calls:
            return math.inf
        session = previous.session
        grace_ends = session.unanswered_since + GRACE_RESENDS * session.trip.patience
        if now < grace_ends:
            return grace_ends
        previous.fail_calls()
        return math.inf

    def _dial(self, nursery: trio.Nursery, now: float) -> float:
        it = self.current
        if it is not None and now < it.stalls_at:
            return min(it.stalls_at, self._timetable.improve(it, nursery, now))
        if self.peer or self.waiting_calls or self.dialler.contact or (it and it.calls):
            return self._timetable.seek(self._unconfirmed, self.floor, nursery, now)
        return math.inf
