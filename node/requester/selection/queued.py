"""Offers the waiting orders of `buy any` to the other providers of their service.

One task for each service offers one order at a time, so the number of calls does not grow with the
number of orders that wait. The orders take turns, because one of them may suit no other provider.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

import trio

from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Key, Order, Refusal
from tallynode.node.support.aio import backoff
from tallynode.node.support.errors import Refused

FIRST_PAUSE_SECS = 1.0
LONGEST_PAUSE_SECS = 5.0

Refusals = dict[int, Refusal]  # By provider.


def _new_pauses() -> Iterator[float]:
    return backoff(FIRST_PAUSE_SECS, LONGEST_PAUSE_SECS)


class QueuedOrders:
    """The orders that wait for a slot and may still move, by service.

    `offer` returns whether another provider has taken the order. It skips the providers whose
    refusals it is given, and adds the refusals that it gets.
    """

    def __init__(
        self, nursery: trio.Nursery, offer: Callable[[Key, Refusals], Awaitable[bool]]
    ) -> None:
        self._nursery = nursery
        self._offer = offer
        self._by_service: dict[str | None, dict[Key, Refusals]] = {}

    def add(self, order: Order) -> None:
        if (service := order.brief.service) not in self._by_service:
            self._by_service[service] = {}
            self._nursery.start_soon(self._offer_in_turn, service)
        self._by_service[service].setdefault(order.key, {})

    def discard(self, order: Order) -> None:
        if queued := self._by_service.get(order.brief.service):
            queued.pop(order.key, None)

    async def _offer_in_turn(self, service: str | None) -> None:
        queued, pauses = self._by_service[service], _new_pauses()
        await trio.sleep(next(pauses))
        while queued:
            key = next(iter(queued))
            refusals = queued[key] = queued.pop(key)
            with suppress(JournalUnavailable, Refused):
                if await self._offer(key, refusals):
                    pauses = _new_pauses()
                    continue
            for provider in [node_id for node_id in refusals if refusals[node_id].retryable]:
                del refusals[provider]
            await trio.sleep(next(pauses))
        del self._by_service[service]
