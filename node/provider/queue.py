"""The queue for the slots of a busy service, and the RPC service `tally.queue`.

The queue holds requesters, not tasks, and it is only in memory. A free slot is *granted* to the
waiting requester that holds the fewest slots, and among those to the one that has waited longest
since its last grant. Only that requester's prepare or submit can then take the slot.

A requester joins the queue in one of two ways. A tallynode calls `tally.queue`, and is answered
when it has a grant. Any other requester is noticed when it repeats a call that was answered `busy`.
A requester that stops calling leaves the queue, and its grants go to others.
"""

import heapq
import itertools
import math
from collections.abc import Callable
from contextlib import suppress

import trio
from attrs import Factory, define

from tallynode.journal import admissions
from tallynode.journal.admissions import Admission, Key, Terms
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import Owner
from tallynode.node.provider import rules
from tallynode.node.provider.refund_limit import reason_to_wait
from tallynode.node.provider.store import AdmissionStore
from tallynode.wire.a2a.queue import MAX_OTHERS, QueueReply, QueueRequest

HOLD_SECS = 3.0  # The longest that a reply to `tally.queue` is delayed.
# A requester that has made no call for this long has left. Until then it can use its grants.
SILENCE_SECS = 20.0
MAX_REQUESTERS = 4096  # For each service. Any further requester gets only slots that nobody wants.

_ALL_TAKEN = "every slot of the service is taken"
_OWN_LIMIT = "this buyer holds as many slots as the provider allows one buyer"


@define
class _Requester:
    """One requester in the queue of one service."""

    turn: int  # Of two requesters that hold equally many slots, the lower turn is served first.
    heard_at: float = -math.inf
    waits_until: float = -math.inf
    waiting: int = 0  # How many slots the requester wants, including those already granted.
    granted: int = 0
    reported: int = 0  # How many of the grants the requester has been told about.
    held: int = 0  # How many slots the requester held when grants were last made.
    delay: str | None = None  # Why the requester gets no grant even if a slot is free.
    has_grant: trio.Event = Factory(trio.Event)


@define
class _ServiceQueue:
    """The requesters that wait for one service."""

    terms: Terms
    requesters: dict[Owner, _Requester] = Factory(dict)
    # A paid task whose reservation has lapsed goes before everyone. A slot is kept for each such
    # task until the time given here.
    paid: dict[Key, float] = Factory(dict)

    def drop_silent(self, now: float) -> None:
        self.paid = {key: until for key, until in self.paid.items() if until > now}
        for owner, requester in list(self.requesters.items()):
            if now >= requester.heard_at + SILENCE_SECS:
                del self.requesters[owner]
            elif now >= requester.waits_until:
                requester.waiting = requester.granted = requester.reported = 0


class SlotQueue:
    """Decides who gets each free slot. A service that nobody waits for has no state here.

    `count_free` returns how many slots of a service are free.
    """

    def __init__(self, store: AdmissionStore, count_free: Callable[[Db, Terms], int]) -> None:
        self._store = store
        self._count_free = count_free
        self._queues: dict[str, _ServiceQueue] = {}
        self._turns = itertools.count()

    def take(self, db: Db, owner: Owner, terms: Terms, *, has_room: bool) -> bool:
        """Say whether the owner may have a slot now. If not, note that the owner wants one.

        `has_room` says whether the limits of the service would allow the owner one more slot.
        """
        if has_room and terms.offer.service_id not in self._queues:
            return True
        queue, now = self._queue_of(terms), trio.current_time()
        requester = self._join(queue, owner)
        since_last_call, requester.heard_at = now - requester.heard_at, now
        if has_room and not requester.granted:
            self._grant(db, queue, asking=(owner, requester))
        if has_room and requester.granted:
            requester.granted -= 1
            requester.reported = max(0, requester.reported - 1)
            requester.waiting = max(0, requester.waiting - 1)
            self._forget_if_unwanted(queue)
            return True
        requester.granted = requester.reported = 0
        # A requester that is refused once may never come back, so no slot is kept for it yet.
        if since_last_call < SILENCE_SECS:
            requester.waiting = max(1, requester.waiting)
            requester.waits_until = max(requester.waits_until, now + 2 * since_last_call + 1)
        return False

    def keep_slot_for_paid(self, key: Key, terms: Terms) -> None:
        """Keep the next free slot for a paid task whose submit has just found none."""
        if len((queue := self._queue_of(terms)).paid) < MAX_REQUESTERS:
            queue.paid[key] = trio.current_time() + SILENCE_SECS

    def admission_changed(self, old: Admission, new: Admission | None) -> None:
        """Call this after each change of an admission is on disk, which may have freed a slot."""
        queue = self._queues.get(old.service)
        if queue is not None and (new is None or new.phase is not old.phase):
            queue.paid.pop(old.key, None)
            self._grant_now(queue)
            self._forget_if_unwanted(queue)

    def waiting(self, service: str) -> int:
        """Return how many purchases are known to wait for a service."""
        if (queue := self._queues.get(service)) is None:
            return 0
        queue.drop_silent(trio.current_time())
        return sum(requester.waiting for requester in queue.requesters.values())

    async def wait(self, owner: Owner, terms: Terms, request: QueueRequest) -> QueueReply:
        """Answer a call to `tally.queue`."""
        queue, now = self._queue_of(terms), trio.current_time()
        requester = self._join(queue, owner)
        requester.heard_at, requester.waits_until = now, now + SILENCE_SECS
        requester.waiting = request.waiting
        # The requester has had its chance to use the grants that the last reply reported.
        requester.granted = min(requester.granted - requester.reported, request.waiting)
        requester.reported = 0
        self._grant_now(queue)
        if not request.waiting:
            queue.requesters.pop(owner, None)
            self._forget_if_unwanted(queue)
        elif request.hold and not requester.granted:
            requester.has_grant = trio.Event()
            with trio.move_on_after(HOLD_SECS):
                await requester.has_grant.wait()
        requester.reported = requester.granted
        return _reply(queue, requester)

    def _queue_of(self, terms: Terms) -> _ServiceQueue:
        if (queue := self._queues.get(terms.offer.service_id)) is None:
            queue = self._queues[terms.offer.service_id] = _ServiceQueue(terms)
        queue.terms = terms
        queue.drop_silent(trio.current_time())
        return queue

    def _join(self, queue: _ServiceQueue, owner: Owner) -> _Requester:
        requester = queue.requesters.get(owner) or _Requester(next(self._turns))
        if len(queue.requesters) < MAX_REQUESTERS:
            queue.requesters[owner] = requester
        return requester

    def _forget_if_unwanted(self, queue: _ServiceQueue) -> None:
        if not (queue.paid or any(each.waiting for each in queue.requesters.values())):
            self._queues.pop(queue.terms.offer.service_id, None)

    def _grant_now(self, queue: _ServiceQueue) -> None:
        queue.drop_silent(trio.current_time())
        with suppress(JournalUnavailable):  # The next call to `tally.queue` tries again.
            self._store.read(lambda db: self._grant(db, queue))

    def _grant(
        self, db: Db, queue: _ServiceQueue, asking: tuple[Owner, _Requester] | None = None
    ) -> None:
        """Grant the free slots. `asking` wants a slot right now, and has room for one."""
        terms, requesters = queue.terms, queue.requesters
        free = self._count_free(db, terms) - len(queue.paid)
        free -= sum(requester.granted for requester in requesters.values())
        holdings = admissions.slots_by_owner(db, terms.offer.service_id, self._store.now())
        candidates = []
        for owner, requester in (requesters | dict([asking] if asking else [])).items():
            requester.held, unpaid = holdings.get(owner, (0, 0))
            room = rules.room_for_owner(terms, owner, requester.held, unpaid)
            if asking and asking[0] == owner:
                limit = max(1, min(requester.waiting, room))
            elif requester.waiting:
                requester.delay = self._delay(db, owner, terms) or (None if room else _OWN_LIMIT)
                limit = 0 if requester.delay else min(requester.waiting, room)
            else:
                continue
            if requester.granted < limit:
                candidates.append((*_rank(requester), limit, requester))
        heapq.heapify(candidates)
        while free > 0 and candidates:
            *_, limit, requester = heapq.heappop(candidates)
            free -= 1
            requester.granted += 1
            requester.turn = next(self._turns)
            requester.has_grant.set()
            if requester.granted < limit:
                heapq.heappush(candidates, (*_rank(requester), limit, requester))

    def _delay(self, db: Db, owner: Owner, terms: Terms) -> str | None:
        """Return why the owner would be refused a slot even if one were free."""
        if self._store.stopping:
            return "the provider is stopping"
        return reason_to_wait(db, owner, terms, self._store.now())


def _rank(requester: _Requester) -> tuple[int, int]:
    return requester.held + requester.granted, requester.turn


def _reply(queue: _ServiceQueue, requester: _Requester) -> QueueReply:
    ahead, others = 0, []
    for other in queue.requesters.values():
        if other is not requester and not other.delay and other.waiting > other.granted:
            is_ahead = _rank(other) < _rank(requester)
            ahead += is_ahead
            others.append(other.waiting - other.granted - is_ahead)
    longest = tuple(heapq.nlargest(MAX_OTHERS, others))
    reason = None if requester.granted else requester.delay or _ALL_TAKEN
    return QueueReply(requester.granted, ahead, longest, reason)
