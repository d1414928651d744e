"""The purchases that wait for a slot at a busy provider, oldest first.

There is one queue here for each provider and service that has such purchases, and one task for
each queue. The task asks the provider for turns, and gives them to the oldest purchases. A
tallynode answers when it has slots for us. Any other provider cannot be asked, so the oldest
purchase simply tries again after a pause.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import islice

import trio
from attrs import Factory, define, frozen

from tallynode.journal.orders import Key, Order
from tallynode.node.requester.provider_client import ProviderClients
from tallynode.node.requester.refusals import UNREACHABLE, StepError
from tallynode.node.support.aio import backoff
from tallynode.wire.a2a.queue import QueueReply, QueueRequest

_FIRST_PAUSE_SECS = 0.01
_LONGEST_PAUSE_SECS = 1.0
_ATTEMPT_SECS = 10.0  # A slow attempt delays the purchases behind it by at most this long.

_QueueKey = tuple[int, str]  # A provider's node id, and a service id.


@frozen
class Place:
    """Where a purchase stands in the queue. The place 1 is served next."""

    number: int
    reason: str | None  # The provider's explanation, if it gave one.


@define(eq=False)
class _Purchase:
    """One purchase in a queue."""

    seniority: tuple[int, str]  # When the purchase began, and its task id.
    queue: "_Queue"
    turn: trio.Event = Factory(trio.Event)  # This stays set while the purchase makes its attempt.


def _seniority(purchase: _Purchase) -> tuple[int, str]:
    return purchase.seniority


@define(eq=False)
class _Queue:
    """The purchases that wait for one service of one provider."""

    purchases: list[_Purchase] = Factory(list)
    attempting: set[_Purchase] = Factory(set)
    attempts_ended: trio.Event = Factory(trio.Event)
    was_refused: bool = True  # The latest attempt found the provider busy.
    reply: QueueReply | None = None
    answered_at: float = Factory(trio.current_time)
    asking: trio.CancelScope = Factory(trio.CancelScope)

    def end_attempt(self, purchase: _Purchase) -> None:
        self.attempting.discard(purchase)
        if not self.attempting:
            self.attempts_ended.set()


class WaitingPurchases:
    """Lets purchases try a busy provider one after another, in the order in which they began."""

    def __init__(self, nursery: trio.Nursery, providers: ProviderClients) -> None:
        self._nursery = nursery
        self._providers = providers
        self._queues: dict[_QueueKey, _Queue] = {}
        self._purchases: dict[Key, _Purchase] = {}

    def would_overtake(self, key: Key, service: str | None) -> bool:
        """Say whether other purchases wait for the service, while this one is not in the queue."""
        queue = self._queues.get((key[0], service or ""))
        return queue is not None and bool(queue.purchases) and key not in self._purchases

    def join(self, order: Order, began_at: int) -> None:
        """Put the purchase in its queue, unless it is there. The caller must `leave` later."""
        if order.key in self._purchases:
            return
        queue_key = order.provider, order.brief.service or ""
        if (queue := self._queues.get(queue_key)) is None:
            queue = self._queues[queue_key] = _Queue()
            self._nursery.start_soon(self._give_turns, queue_key, queue)
        purchase = self._purchases[order.key] = _Purchase((began_at, order.brief.task_id), queue)
        insort(queue.purchases, purchase, key=_seniority)

    def refused(self, order: Order) -> None:
        """Note that the purchase has used its turn, if it had one, and has no slot."""
        if (purchase := self._purchases.get(order.key)) is not None and purchase.turn.is_set():
            if order.refusal is None or order.refusal.reason != UNREACHABLE:
                purchase.queue.answered_at = trio.current_time()
            purchase.turn = trio.Event()
            purchase.queue.was_refused = True
            purchase.queue.end_attempt(purchase)

    def leave(self, key: Key) -> None:
        if (purchase := self._purchases.pop(key, None)) is not None:
            queue = purchase.queue
            del queue.purchases[bisect_left(queue.purchases, purchase.seniority, key=_seniority)]
            queue.end_attempt(purchase)
            purchase.turn.set()
            if not queue.purchases:
                queue.asking.cancel()

    async def wait_for_turn(self, key: Key) -> None:
        """Return when the purchase may try again, or is no longer in a queue."""
        if (purchase := self._purchases.get(key)) is not None:
            await purchase.turn.wait()

    def answered_at(self, key: Key) -> float:
        """Return when the provider last answered any purchase in the same queue as this one."""
        purchase = self._purchases.get(key)
        return -math.inf if purchase is None else purchase.queue.answered_at

    def place(self, key: Key) -> Place | None:
        if (purchase := self._purchases.get(key)) is None:
            return None
        queue = purchase.queue
        index = bisect_left(queue.purchases, purchase.seniority, key=_seniority)
        reply = queue.reply or QueueReply(0)
        return Place(reply.place(index), reply.reason)

    async def _give_turns(self, queue_key: _QueueKey, queue: _Queue) -> None:
        pauses = _new_pauses()
        while queue.purchases:
            turns = 0
            with trio.CancelScope() as queue.asking:
                if queue.was_refused:
                    await trio.sleep(next(pauses))
                else:
                    pauses = _new_pauses()
                queue.was_refused = False
                turns = await self._ask(queue_key, queue)
            queue.attempts_ended = trio.Event()
            idle = (purchase for purchase in queue.purchases if not purchase.turn.is_set())
            queue.attempting = set(islice(idle, turns))
            for purchase in sorted(queue.attempting, key=_seniority):
                purchase.turn.set()
            if queue.attempting:
                with trio.move_on_after(_ATTEMPT_SECS):
                    await queue.attempts_ended.wait()
            elif turns:  # Every purchase is still in a slow attempt.
                queue.was_refused = True
            if not queue.purchases:
                with trio.move_on_after(_LONGEST_PAUSE_SECS):
                    await self._ask(queue_key, queue)  # The provider can give our turns to others.
        del self._queues[queue_key]

    async def _ask(self, queue_key: _QueueKey, queue: _Queue) -> int:
        """Return how many purchases may try. Without an answer, the oldest one tries."""
        (provider, service), waiting = queue_key, len(queue.purchases)
        request = QueueRequest(service, waiting, hold=queue.reply is not None)
        try:
            queue.reply = await self._providers.get(provider).wait_for_slots(request)
        except StepError:
            queue.reply = None
        if queue.reply is None:
            return 1
        queue.answered_at = trio.current_time()
        return queue.reply.granted


def _new_pauses() -> Iterator[float]:
    return backoff(_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS)
