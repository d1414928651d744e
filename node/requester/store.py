"""The one way in which orders change: a lifecycle step and a sync, then word to who waits."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

import trio

from tallynode.journal import orders
from tallynode.journal.database import Db
from tallynode.journal.orders import Key, Order
from tallynode.journal.writer import Journal
from tallynode.node.requester import lifecycle
from tallynode.node.requester.events import Event
from tallynode.node.support.errors import Refused

Decide = Callable[[Db, Order, int], Order]


def _step(event: Event, db: Db, order: Order, now: int) -> Order:
    return lifecycle.step(order, event, now)


def no_such_order(key: Key) -> Refused:
    return Refused("no_such_order", f"there is no order {key[1]!r} with {key[0]}; see `order list`")


class OrderStore:
    def __init__(
        self,
        journal: Journal,
        now_ns: Callable[[], int],
        on_commit: Callable[[list[tuple[Order | None, Order]]], None],
    ) -> None:
        self.read = journal.read
        self.now = now_ns
        self._on_commit = on_commit
        self._journal = journal
        self._turns: dict[Key, trio.lowlevel.ParkingLot] = {}

    def find(self, key: Key) -> Order | None:
        return self.read(lambda db: orders.get(db, key))

    def require(self, key: Key) -> Order:
        if (order := self.find(key)) is None:
            raise no_such_order(key)
        return order

    async def change(
        self, key: Key, first: Callable[[Db, Order | None, int], Order], *more: Decide
    ) -> Order:
        """Each takes the order that the one before it made. All are one write."""
        steps: list[tuple[Order | None, Order]] = []

        def transaction(db: Db) -> Order:
            stored, now = orders.get(db, key), self.now()
            if (order := first(db, stored, now)) is not stored:
                steps.append((stored, order))
            for decide in more:
                if (new := decide(db, order, now)) is not order:
                    steps.append((order, new))
                    order = new
            if steps:
                orders.save(db, stored, order)
            return order

        def tell() -> None:
            if steps:
                self._on_commit(steps)

        return await self._journal.write(transaction, tell)

    async def update(self, key: Key, *decisions: Decide) -> Order:
        """As `change`, for an order that must exist."""

        def require(db: Db, old: Order | None, now: int) -> Order:
            if old is None:
                raise no_such_order(key)
            return old

        return await self.change(key, require, *decisions)

    async def apply(self, key: Key, *events: Event) -> Order:
        return await self.update(key, *(partial(_step, event) for event in events))

    @asynccontextmanager
    async def turn(self, key: Key) -> AsyncIterator[None]:
        """One step of an order at a time, so that no reply arrives for a replaced attempt.

        Each holder's calls have deadlines, which bounds this wait.
        """
        if (waiting := self._turns.get(key)) is None:
            waiting = self._turns[key] = trio.lowlevel.ParkingLot()
        else:
            await waiting.park()
        try:
            yield
        finally:
            if not waiting.unpark():
                del self._turns[key]
