"""The one way in which admissions change: a lifecycle step, a commit, and then the step's effect.

`AdmissionStore.change` runs a function inside a journal transaction. The function applies events
to admissions through a `Transaction`. Once the journal has synced that transaction, the store
reports each change to the provider, which starts the effect that the change asks for.
"""

from collections.abc import Callable
from typing import TypeVar

from tallynode.journal import admissions
from tallynode.journal.admissions import Admission, Key
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.writer import Journal
from tallynode.node.provider import lifecycle
from tallynode.node.provider.events import Effect, Event
from tallynode.node.support.aio import retry_on
from tallynode.node.support.errors import Refused

T = TypeVar("T")

# Receives the admission before a change (None if the admission is new), the admission after the
# change (None if the admission was deleted), and the effect that the change asks for.
AfterCommit = Callable[[Admission | None, Admission | None, Effect | None], None]
# Receives an admission before and after a change, and may write more in the same transaction.
InTransaction = Callable[["Transaction", Admission, Admission], None]


def no_such_task(key: Key) -> Refused:
    return Refused("no_such_task", f"owner {key[0]} has no task {key[1]!r}; see `task list`")


class Transaction:
    """A journal transaction in progress, through which admissions are read and changed."""

    def __init__(self, db: Db, now: int, in_transaction: InTransaction | None = None) -> None:
        self.db = db
        self.now = now
        self._in_transaction = in_transaction
        self._changes: list[tuple[Admission | None, Admission | None, Effect | None]] = []
        self._callbacks: list[Callable[[], None]] = []

    def add(self, admission: Admission, *events: Event) -> Admission:
        """Store a new admission, after applying any events to it."""
        return self._apply(None, admission, events)

    def find(self, key: Key) -> Admission | None:
        return admissions.get(self.db, key)

    def require(self, key: Key) -> Admission:
        if (admission := admissions.get(self.db, key)) is None:
            raise no_such_task(key)
        return admission

    def apply(self, old: Admission, *events: Event) -> Admission:
        """Apply events and return the changed admission, or `old` if an event deleted it."""
        return self._apply(old, old, events) if events else old

    def _apply(
        self, stored: Admission | None, first: Admission, events: tuple[Event, ...]
    ) -> Admission:
        """Write the row once, however many events there are. A refused event changes nothing."""
        steps: list[tuple[Admission, Admission, Effect | None]] = []
        current = first
        for event in events:
            new, effect = lifecycle.step(current, event, self.now)
            if new is None:
                admissions.delete(self.db, first.key)
                self._changes.append((first, None, None))
                return first
            # A payment that a later event settles in the same write needs no transfer.
            is_superseded = effect is Effect.SETTLE and event is not events[-1]
            steps.append((current, new, None if is_superseded else effect))
            current = new
        admissions.save(self.db, stored, current)
        if self._in_transaction is not None:
            for old, new, _ in steps:
                self._in_transaction(self, old, new)
        if stored is None:
            self._changes.append((None, first, None))
        self._changes += steps
        return current

    def call_after_commit(self, callback: Callable[[], None]) -> None:
        """Run `callback` once this transaction is on disk, and never if it is rolled back."""
        self._callbacks.append(callback)

    def report_commit(self, after_commit: AfterCommit) -> None:
        for change in self._changes:
            after_commit(*change)
        for callback in self._callbacks:
            callback()


class AdmissionStore:
    """Reads admissions from the journal, and commits changes to them."""

    def __init__(
        self,
        journal: Journal,
        now_ns: Callable[[], int],
        after_commit: AfterCommit,
        in_transaction: InTransaction | None,
    ) -> None:
        self.read = journal.read
        self.now = now_ns
        # While the node stops, no slot, quote or payment is accepted. Requesters are told to retry.
        self.stopping = False
        self._journal = journal
        self._after_commit = after_commit
        self._in_transaction = in_transaction

    def get(self, key: Key) -> Admission | None:
        return self.read(lambda db: admissions.get(db, key))

    async def change(self, decide: Callable[[Transaction], T]) -> T:
        """Run `decide` in one transaction, and return its result once that is on disk.

        The journal's writer starts the effects, so cancelling the caller cannot leave a committed
        claim without its launch.
        """
        transaction: Transaction

        def run(db: Db) -> T:
            nonlocal transaction
            transaction = Transaction(db, self.now(), self._in_transaction)
            return decide(transaction)

        return await self._journal.write(run, lambda: transaction.report_commit(self._after_commit))

    async def apply(self, key: Key, event: Event) -> Admission:
        """Apply one event to one admission, in a transaction of its own."""
        return await self.change(
            lambda transaction: transaction.apply(transaction.require(key), event)
        )

    async def commit_with_retry(self, decide: Callable[[Transaction], object]) -> None:
        """Record something that has already happened, however long the journal takes to recover.

        `decide` must check that its change is still needed, because a commit that reported a
        failure may have reached the disk.
        """
        await retry_on(JournalUnavailable, lambda: self.change(decide))
