"""When to dial one peer: while it is wanted and has no session, or has only a poor one."""

import math
from collections.abc import Iterable

import trio

from tallynode.journal.peers import Contact
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.connection import STALLED_SECS, Connection
from tallynode.node.mesh.link.dialer import EAGER_SECS, Dialer
from tallynode.wire.trust import Trust

REVISIT_SECS = 10.0  # For so long after our start, we dial the tallynodes that we were linked to.
# While a session is relayed, or only claims to be a peer that we can dial, we try for a better one.
FIRST_IMPROVE_SECS = 1.0
MAX_IMPROVE_SECS = 300.0


class Timetable:
    """What takes a nursery dials if that is due, and returns when to come back."""

    def __init__(self, context: MeshContext, dialler: Dialer) -> None:
        self.revisit_until = -math.inf
        self._context = context
        self._dialler = dialler
        self._improve_at = math.inf
        self._improve_pause = FIRST_IMPROVE_SECS

    def revisit(self, contact: Contact, now: float) -> None:
        self._dialler.contact = contact
        self.revisit_until = now + REVISIT_SECS

    def linked(self, now: float) -> None:
        self._improve_after(FIRST_IMPROVE_SECS, now)

    def seek(
        self, unconfirmed: Iterable[Connection], floor: Trust, nursery: trio.Nursery, now: float
    ) -> float:
        """While no session works."""
        dialler = self._dialler
        for it in unconfirmed:  # One that we began may be about to stand.
            if not it.opening and now < it.session.heard_at + STALLED_SECS:
                return it.session.heard_at + STALLED_SECS
        if now < dialler.due:
            return dialler.due
        if not (ways := dialler.ways(now)):
            return now + EAGER_SECS if dialler.keys(now) else math.inf
        dialler.start(ways, nursery, now, seals=floor is Trust.SEALED)
        return dialler.due

    def improve(self, current: Connection, nursery: trio.Nursery, now: float) -> float:
        """While `current` works."""
        self._dialler.rest()
        if not (current.relayed if current.sealed else current.standing is Trust.CLAIMED):
            return math.inf
        if now >= self._improve_at:
            self._improve_after(min(4 * self._improve_pause, MAX_IMPROVE_SECS), now)
            if ways := [way for way in self._dialler.ways(now) if way.kind != "relay"]:
                self._dialler.start(ways, nursery, now, seals=True)
        return self._improve_at

    def _improve_after(self, pause: float, now: float) -> None:
        self._improve_pause = pause
        self._improve_at = now + self._context.jittered(pause)
