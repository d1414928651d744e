"""Checks on unresolved orders now and then, at a cost that does not grow with their number.

An order that `lifecycle.is_dormant` has no task, timer or memory of its own. One task here reads a
few such orders from the journal in each round, and has the driver take one step of each. A
provider's notice or refund note, and any command, act on a dormant order at once.

An order becomes dormant as time passes, so a clock that is set back can end its dormancy while the
order has no task. A round that finds the clock set back therefore resumes every unfinished order.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

import trio

from tallynode.journal import orders
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Order
from tallynode.node.requester import lifecycle
from tallynode.node.requester.store import OrderStore

ROUND_SECS = 10.0
PROVIDERS_PER_ROUND = 16
ORDERS_PER_PROVIDER = 16
_HURRIED_ROUND_SECS = 0.1


class DormantOrders:
    """Goes through each provider's dormant orders, newest first, and passes them to `check`."""

    def __init__(
        self, store: OrderStore, check: Callable[[Order], None], resume_all: Callable[[], object]
    ) -> None:
        self._store = store
        self._check = check
        self._resume_all = resume_all
        self._providers: list[int] = []  # The providers whose turn is still to come.
        self._cursors: dict[int, int] = {}  # The position of each provider's last checked order.
        self._hurry = trio.Event()
        self._next_round_at = 0.0

    def hurry(self) -> None:
        """Start the next round soon. One order has moved on, so others probably can too."""
        self._hurry.set()

    def secs_until_round(self) -> float:
        """Return the earliest time from now at which a dormant order is checked."""
        return max(0.0, self._next_round_at - trio.current_time())

    async def run(self) -> NoReturn:
        while True:
            self._hurry = trio.Event()
            with suppress(JournalUnavailable):
                self._check_some()
            self._next_round_at = trio.current_time() + ROUND_SECS
            await trio.sleep(_HURRIED_ROUND_SECS)
            with trio.move_on_at(self._next_round_at):
                await self._hurry.wait()

    def _check_some(self) -> None:
        read, now = self._store.read, self._store.now()
        if now < self._store.latest_time:
            self._resume_all()
            self._store.latest_time = self._store.now()
        if not self._providers:
            self._providers = read(orders.providers_with_unresolved)
        for _ in range(min(PROVIDERS_PER_ROUND, len(self._providers))):
            provider = self._providers.pop()
            page = partial(orders.unresolved_with, provider=provider, limit=ORDERS_PER_PROVIDER)
            rows = read(partial(page, now=now, before=self._cursors.pop(provider, None)))
            if len(rows) == ORDERS_PER_PROVIDER:
                self._cursors[provider] = rows[-1][0]
            for _, order in rows:
                if lifecycle.is_dormant(order, now):
                    self._check(order)
