"""The only way in which a running node changes an order: commit first, then tell the listener."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

import trio

from tallynode.journal import orders
from tallynode.journal.database import Db
from tallynode.journal.orders import Key, Order
from tallynode.journal.writer import Journal
from tallynode.node.requester import lifecycle
from tallynode.node.requester.events import Event
from tallynode.node.requester.selection import record
from tallynode.node.support.errors import Refused

# An update runs inside a transaction. It takes an order and the time, and returns the new order, or
# the same object to change nothing.
Update = Callable[[Db, Order, int], Order]
OrderChange = tuple[Order | None, Order]  # These are the order before a change and after it.


class OrderStore:
    """Reads and changes orders, and has a lock for each order.

    After a write is on disk, `on_commit` is called with the changes that the write made, in order.
    """

    def __init__(
        self,
        journal: Journal,
        now_ns: Callable[[], int],
        on_commit: Callable[[Sequence[OrderChange]], None],
    ) -> None:
        self.read = journal.read
        # This is the highest time that `now` has returned. `DormantOrders` compares the clock with
        # this time to notice a clock that was set back, and then lowers this time to the present.
        self.latest_time = 0
        self._now_ns = now_ns
        self._on_commit = on_commit
        self._journal = journal
        self._lock_waiters: dict[Key, trio.lowlevel.ParkingLot] = {}

    def now(self) -> int:
        now = self._now_ns()
        self.latest_time = max(self.latest_time, now)
        return now

    def find(self, key: Key) -> Order | None:
        return self.read(partial(orders.get, key=key))

    def require(self, key: Key) -> Order:
        return _existing(key, self.find(key))

    async def apply(self, key: Key, *events: Event) -> Order:
        """Apply the events to an existing order, all in one write."""
        return await self.update(key, *(partial(_apply, event) for event in events))

    async def update(self, key: Key, *updates: Update) -> Order:
        """Apply the updates to an existing order, all in one write."""
        return await self.upsert(key, lambda db, stored, now: _existing(key, stored), *updates)

    async def upsert(
        self, key: Key, first: Callable[[Db, Order | None, int], Order], *updates: Update
    ) -> Order:
        """Do what `update` does, except that `first` is given None if there is no order yet."""
        changes: list[OrderChange] = []

        def transaction(db: Db) -> Order:
            stored, now = orders.get(db, key), self.now()
            if (order := first(db, stored, now)) is not stored:
                changes.append((stored, order))
            for update in updates:
                if (new := update(db, order, now)) is not order:
                    changes.append((order, new))
                    order = new
            if changes:
                orders.save(db, stored, order)
                record.save_change(db, stored, order)
            return order

        def notify() -> None:
            if changes:
                self._on_commit(changes)

        return await self._journal.write(transaction, notify)

    async def discard(self, unpaid: Order) -> bool:
        """Delete an unpaid order unless it has changed, and say whether the order is gone."""

        def transaction(db: Db) -> bool:
            if (stored := orders.get(db, unpaid.key)) == unpaid:
                orders.delete(db, unpaid.key)
            return stored in (None, unpaid)

        return await self._journal.write(transaction)

    @asynccontextmanager
    async def lock(self, key: Key) -> AsyncIterator[None]:
        """Let one step of an order run at a time, so that no reply arrives for a replaced attempt.

        Every call that a holder makes has a deadline, and those deadlines bound the wait here.
        """
        if (waiters := self._lock_waiters.get(key)) is None:
            waiters = self._lock_waiters[key] = trio.lowlevel.ParkingLot()
        else:
            await waiters.park()
        try:
            yield
        finally:
            if not waiters.unpark():
                del self._lock_waiters[key]


def _apply(event: Event, db: Db, order: Order, now: int) -> Order:
    return lifecycle.step(order, event, now)


def _existing(key: Key, order: Order | None) -> Order:
    if order is None:
        why = f"there is no order {key[1]!r} with {key[0]}; see `order list`"
        raise Refused("no_such_order", why)
    return order
