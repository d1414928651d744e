"""The one way in which admissions change: a lifecycle step, a sync, and then its effect."""

from collections.abc import Callable
from typing import TypeVar

import trio

from tallynode.journal import admissions
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.sales import Admission, Key
from tallynode.journal.writer import Journal
from tallynode.node.provider import lifecycle
from tallynode.node.provider.events import Effect, Event
from tallynode.node.support.aio import backoff
from tallynode.node.support.errors import Refused

T = TypeVar("T")

Change = tuple[
    Admission | None, Admission | None, Effect | None
]  # Before, after, and what follows.
Follow = Callable[
    ["Transaction", Admission, Admission], None
]  # Writes more in the same transaction.


class Transaction:
    """A transaction in progress."""

    def __init__(
        self, db: Db, now: int, changes: list[Change], follow: Follow | None = None
    ) -> None:
        self.afterwards: list[Callable[[], None]] = []  # Called once it is on disk.
        self._follow = follow
        self.db = db
        self.now = now
        self._changes = changes

    def add(self, admission: Admission) -> Admission:
        admissions.save(self.db, None, admission)
        self._changes.append((None, admission, None))
        return admission

    def find(self, key: Key) -> Admission | None:
        return admissions.get(self.db, key)

    def require(self, key: Key) -> Admission:
        if (admission := self.find(key)) is None:
            raise no_such_task(key)
        return admission

    def apply(self, old: Admission, event: Event) -> Admission:
        """Returns the admission as it now stands; if the event dropped it, as it last stood."""
        new, effect = lifecycle.step(old, event, self.now)
        if new is None:
            admissions.delete(self.db, old.key)
        else:
            admissions.save(self.db, old, new)
            if self._follow is not None:
                self._follow(self, old, new)
        self._changes.append((old, new, effect))
        return new or old


def no_such_task(key: Key) -> Refused:
    return Refused("no_such_task", f"owner {key[0]} has no task {key[1]!r}; see `task list`")


class AdmissionStore:
    def __init__(self, journal: Journal, now_ns: Callable[[], int]) -> None:
        self.read = journal.read
        self.now = now_ns
        # Each starts a task in the daemon's nursery, so no caller's timeout can strand a claim.
        self.performers: dict[Effect, Callable[[Admission], None]] = {}
        self.listeners: list[Callable[[Admission | None, Admission | None], None]] = []
        self.follow: Follow | None = None
        self.stopping = False  # Then no slot, quote or payment is taken. Buyers are told to retry.
        self._journal = journal

    def get(self, key: Key) -> Admission | None:
        return self.read(lambda db: admissions.get(db, key))

    async def change(self, decide: Callable[[Transaction], T]) -> T:
        changes: list[Change] = []
        afterwards: list[Callable[[], None]] = []

        def transaction(db: Db) -> T:
            draft = Transaction(db, self.now(), changes, self.follow)
            result = decide(draft)
            afterwards.extend(draft.afterwards)
            return result

        def perform() -> None:
            for old, new, effect in changes:
                if new is not None and effect is not None:
                    self.performers[effect](new)
                for listener in self.listeners:
                    listener(old, new)
            for call in afterwards:
                call()

        return await self._journal.write(transaction, perform)

    async def apply(self, key: Key, event: Event) -> Admission:
        return await self.change(lambda draft: draft.apply(draft.require(key), event))

    async def insist(self, decide: Callable[[Transaction], object]) -> None:
        """Record something that has already happened, however long the journal takes to recover.

        `decide` must check that it is still needed: a write that failed may have landed.
        """
        pauses = backoff(0.1, 5)
        while True:
            try:
                await self.change(decide)
            except JournalUnavailable:
                await trio.sleep(next(pauses))
            else:
                return
