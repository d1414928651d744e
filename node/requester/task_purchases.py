"""Buying from other nodes on behalf of a sold task, as its service's `may_buy` allows.

Each purchase is an ordinary order, so the node's own spend limits apply. The requester also checks
the task's budget, in the transaction that reserves the price (`spend_policy.py`).

A buyer who makes a task fail gets a refund, while this node has paid for the task's purchases. So a
priced task may begin to buy only if its whole budget could be lost without taking the service over
`max_refunded_per_day`. If only the open budgets of other running tasks would take the service over
that limit, the task waits until those budgets are closed.

When a task ends, for whatever reason, its unfinished purchases are cancelled, also after a crash.
"""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio
from attrs import Factory, define

from tallynode.config.model import Config, MayBuy
from tallynode.journal import admissions, orders, task_budgets
from tallynode.journal.admissions import Admission, ExecutorSpec, Phase
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import SETTLED, Order, OrderPhase
from tallynode.journal.values import Money, day_of
from tallynode.journal.writer import Journal
from tallynode.node.executors.launcher import Buy, CallResult
from tallynode.node.requester import lifecycle
from tallynode.node.requester.requester import Requester
from tallynode.node.support.aio import backoff
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.admin.orders import ANY_PEER

log = logging.getLogger(__name__)

MAX_PURCHASES = 1000  # For one task.
MAX_RESULT_BYTES = 16 << 20
# Nothing more is paid for a task that has ended. So its budget is closed after this long even if a
# seller does not answer the cancel, and does not keep other tasks waiting.
CLOSE_WAIT_SECS = 120.0
_LONGEST_PAUSE_SECS = 30.0


@define(eq=False)
class _Parent:
    """A task that has begun to buy, and whose budget is not closed yet."""

    admission: Admission
    has_ended: bool = False
    purchases: int = 0
    under_way: int = 0
    opening: trio.Lock = Factory(trio.Lock)


def _is_unfinished(order: Order) -> bool:
    """Whether a cancel could still stop the order."""
    if order.phase in (*SETTLED, OrderPhase.INTERRUPTED) or order.restored:
        return False
    step = lifecycle.next_step(order)
    return order.phase is OrderPhase.AWAITING or step not in (None, "reconcile")


def _brought_no_income(parent: Admission) -> bool:
    if (payment := parent.payment) is None:
        return False
    is_refunded = payment.state != "settled" and payment.refund_amount is None
    return is_refunded or parent.phase is Phase.INTERRUPTED or parent.undeliverable


class TaskPurchases:
    """Serves the `buy` calls of running tasks. `peer_id` finds a node by its name or id."""

    def __init__(
        self,
        *,
        nursery: trio.Nursery,
        config: Callable[[], Config],
        journal: Journal,
        requester: Requester,
        peer_id: Callable[[Config, str], int],
        now_ns: Callable[[], int],
        random: Callable[[int], bytes],
    ) -> None:
        self._nursery = nursery
        self._config = config
        self._journal = journal
        self._requester = requester
        self._peer_id = peer_id
        self._now_ns = now_ns
        self._random = random
        self._parents: dict[str, _Parent] = {}
        self._waiting_for_room = trio.lowlevel.ParkingLot()

    def resume(self) -> None:
        """Load the budgets that the journal shows open. Raises JournalUnavailable."""
        for key in self._journal.read(task_budgets.open_keys):
            if admission := self._journal.read(partial(admissions.get, key=key)):
                self._parents.setdefault(admission.admission_id, _Parent(admission))
                if admission.phase is not Phase.RUNNING:
                    self.task_ended(admission)

    def buy(
        self, parent: Admission, spec: ExecutorSpec, call: Buy, done: Callable[[CallResult], None]
    ) -> None:
        if (allowed := spec.may_buy) is None or call.service not in allowed.services:
            why = f"`may_buy` of the service {parent.service!r} does not list {call.service[:80]!r}"
            done(CallResult(call.call, error=why))
            return
        task = self._parents.setdefault(parent.admission_id, _Parent(parent))
        if task.purchases >= MAX_PURCHASES:
            done(CallResult(call.call, error=f"a task may make at most {MAX_PURCHASES} purchases"))
            return
        task.purchases += 1
        task.under_way += 1
        self._nursery.start_soon(self._serve, task, allowed, call, done)

    def task_ended(self, parent: Admission) -> None:
        if (task := self._parents.get(parent.admission_id)) is not None and not task.has_ended:
            task.has_ended = True
            self._waiting_for_room.unpark_all()
            self._nursery.start_soon(self._close, task)

    async def _serve(
        self, task: _Parent, allowed: MayBuy, call: Buy, done: Callable[[CallResult], None]
    ) -> None:
        try:
            done(CallResult(call.call, await self._purchase(task, allowed, call)))
        except (Refused, JournalUnavailable) as error:
            done(CallResult(call.call, error=str(error)))
        finally:
            task.under_way -= 1

    async def _purchase(self, task: _Parent, allowed: MayBuy, call: Buy) -> bytes:
        requester = self._requester
        provider = None if call.peer == ANY_PEER else self._peer_id(self._config(), call.peer)
        async with task.opening:
            await self._open_budget(task, allowed)
        task_id = task_budgets.purchase_prefix(task.admission.admission_id) + self._random(8).hex()
        brief = Brief(task_id, call.prompt, service=call.service)
        brief = await requester.with_inputs(provider, brief, (), None)
        buy = requester.buy_any if provider is None else partial(requester.buy, provider)
        order = await buy(brief, wait=True, until_question=True)
        if order.state is None or order.state.state != "completed":
            raise Refused("not_completed", await self._give_up(order))
        result = await requester.fetch_result(order)
        if result.size > MAX_RESULT_BYTES:
            why = f"the result has {result.size} bytes, and a task can receive {MAX_RESULT_BYTES}"
            raise Refused("too_large", why)
        return await result.read(0, result.size)

    async def _give_up(self, order: Order) -> str:
        """Cancel a purchase that will bring the task no result, and return the cause."""
        state, refusal = order.state, order.refusal
        if lifecycle.open_question(order):
            cause = "the seller asked a question, which a task cannot answer"
        elif state is not None and state.ended:
            cause = ": ".join(filter(None, (state.state, state.error)))
        else:
            cause = refusal.message if refusal else order.phase.value
        if _is_unfinished(order):
            await self._requester.cancel(order.key)
        return f"the purchase of {order.brief.service!r} did not complete: {cause}"

    async def _open_budget(self, task: _Parent, allowed: MayBuy) -> None:
        """Wait until the task has a budget. Raises Refused."""
        parent, budget = task.admission, Money(allowed.network, allowed.asset, allowed.budget)

        def has_room(db: Db) -> bool:
            if parent.payment is None:  # A free task is never refunded.
                return True
            now = day_of(self._now_ns())
            exposure = task_budgets.exposure(db, parent.service, budget, now)
            room = int(allowed.max_refunded_per_day) - exposure.lost
            if budget.units > room:
                log.warning("service %r has reached its max_refunded_per_day", parent.service)
                why = "the service has spent too much today for tasks that were refunded"
                raise Refused("spend_limit", f"{why} (`max_refunded_per_day` in `may_buy`)")
            return budget.units + exposure.at_risk <= room

        def open_if_room(db: Db) -> None:
            if has_room(db):
                task_budgets.open_budget(db, parent, budget, day_of(self._now_ns()))

        while not task.has_ended:
            if self._journal.read(
                partial(task_budgets.budget_of, admission_id=parent.admission_id)
            ):
                return
            if self._journal.read(has_room):
                await self._journal.write(open_if_room)
            else:
                await self._waiting_for_room.park()
        raise Refused("ended", "the task has ended")

    async def _close(self, task: _Parent) -> None:
        """Cancel the purchases of a task that has ended, and then close its budget."""
        admission_id = task.admission.admission_id
        pauses = backoff(0.05, _LONGEST_PAUSE_SECS)
        close_at = trio.current_time() + CLOSE_WAIT_SECS
        while True:
            with suppress(JournalUnavailable):
                bought = self._journal.read(partial(orders.for_task, admission_id=admission_id))
                unfinished = [order for order in bought if _is_unfinished(order)]
                async with trio.open_nursery() as nursery:
                    for order in unfinished:
                        nursery.start_soon(self._cancel, order)
                is_done = not (unfinished or task.under_way)
                if close_at != math.inf and (is_done or trio.current_time() >= close_at):
                    await self._record_loss(task)
                    close_at = math.inf
                if is_done:
                    break
            await trio.sleep(next(pauses))
        del self._parents[admission_id]

    async def _cancel(self, order: Order) -> None:
        with suppress(JournalUnavailable, Refused):
            await self._requester.cancel(order.key)

    async def _record_loss(self, task: _Parent) -> None:
        def record(db: Db) -> None:
            parent, admission_id = (
                admissions.get(db, task.admission.key),
                task.admission.admission_id,
            )
            is_lost = parent is not None and _brought_no_income(parent)
            lost = orders.spent_for_task(db, admission_id) if is_lost else 0
            task_budgets.close_budget(db, admission_id, lost, day_of(self._now_ns()))

        await self._journal.write(record)
        self._waiting_for_room.unpark_all()
