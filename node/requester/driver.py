"""Takes each next step of every order that has one, whether or not a client is waiting.

The store tells the driver of each order that has changed. While `lifecycle.next_step` names a step
for an order, one trio task runs `_drive` for that order. `buy` only stores the order and then
watches it, so an order continues after its client has gone, and resumes after a restart.

There are two exceptions. An order that waits for a slot takes its step only when `waiting.py` gives
it a turn. A dormant order has no task, except for the single steps that `dormant.py` asks for.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import trio
from attrs import Factory, define, frozen
from msgspec.structs import replace

from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import SETTLED, Key, Order, OrderPhase, Refusal, unfinished
from tallynode.journal.values import SECOND
from tallynode.node.artifacts.download import Downloader
from tallynode.node.requester import events, lifecycle, results, task_end
from tallynode.node.requester.dormant import DormantOrders
from tallynode.node.requester.provider_client import ProviderClients
from tallynode.node.requester.reconcile import Reconciler
from tallynode.node.requester.refusals import BUSY, PAYMENT_PENDING, STILL_SETTLING, UNREACHABLE
from tallynode.node.requester.steps import Steps, require_same_work
from tallynode.node.requester.store import OrderStore
from tallynode.node.requester.waiting import WaitingPurchases
from tallynode.node.support.aio import backoff, detached
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import Brief

MAX_ACTIVE_ORDERS = 10_000
MAX_FAILURE_COUNTS = 1024
# This is how long a new order is tried again if its provider is absent or has a passing fault.
RETRY_TIMEOUT_SECS = 25.0
# Most waits for a slot are shorter than this. They are not stored, and do not end a `buy`.
BRIEF_WAIT_SECS = 1.0
# `buy` stops watching after this long with no answer from the provider. The order continues.
SILENCE_TIMEOUT_SECS = 60.0
WATCH_TIMEOUT_SECS = 7 * 86_400.0

_BUSY_REASONS = (BUSY, STILL_SETTLING)
_FIRST_PAUSE_SECS = 0.002
_LONGEST_BUSY_PAUSE_SECS = 1.0
_LONGEST_PAUSE_SECS = 10.0
_CHAIN_POLL_SECS = 2.0
_SHORTEST_WEB_PAUSE_SECS = 0.5
# After a server has refused a payment, `fetch` waits this long for the chain to show the payment.
_REFUSED_FETCH_WAIT_SECS = 3


def _new_backoff() -> Iterator[float]:
    return backoff(_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS)


def _is_busy(order: Order) -> bool:
    return order.refusal is not None and order.refusal.reason == BUSY


def _waited_too_long(last: Refusal) -> Refusal:
    message = f"no slot was free within the limit on the wait, and nothing was paid: {last.message}"
    return Refusal(last.reason, message, retryable=False)


@frozen
class Retries:
    """How the daemon is getting on with an order whose last step failed."""

    attempts: int  # The failed attempts in a row, as far as this process remembers them.
    next_in_secs: float | None  # None means that the daemon does not try again by itself.


@define
class _ActiveOrder:
    """What the driver keeps in memory about an order that has a next step."""

    order: Order  # This is the order as it was last committed.
    changed: trio.Event = Factory(trio.Event)
    answered_at: float = Factory(trio.current_time)
    phase: OrderPhase | None = None  # This is the phase in which the latest step began.
    phase_since: float = 0.0
    settling_since: float | None = None
    end_notified: bool = False  # A notice of the task's end came after the latest step began.
    pauses: Iterator[float] = Factory(_new_backoff)
    _pause: trio.CancelScope | None = None

    def begin_step(self, order: Order) -> None:
        self.end_notified, phase = False, order.phase
        if phase is not self.phase:
            self.phase, self.phase_since = phase, trio.current_time()
            # A refused order goes back and forth between these phases, which is no progress.
            is_voucher = phase is OrderPhase.PAYING and order.is_prepaid
            if not is_voucher and phase not in (*lifecycle.UNPAID, OrderPhase.SUBMITTING):
                self.pauses = _new_backoff()

    def secs_in_phase(self) -> float:
        return trio.current_time() - self.phase_since

    def pausing(self, secs: float) -> trio.CancelScope:
        """Return a scope that ends when the time has passed or `wake` is called."""
        self._pause = trio.move_on_at(trio.current_time() + secs)
        return self._pause

    def secs_until_step(self) -> float:
        """Return how long the current pause goes on, which is 0 during a step."""
        if self._pause is None or self._pause.cancel_called or self._pause.deadline == math.inf:
            return 0.0
        return max(0.0, self._pause.deadline - trio.current_time())

    def wake(self) -> None:
        if self._pause is not None:
            self._pause.cancel()


class OrderDriver:
    """Runs one trio task for each order that has a next step, and lets `buy` wait for orders."""

    def __init__(
        self,
        nursery: trio.Nursery,
        orders: OrderStore,
        steps: Steps,
        providers: ProviderClients,
        reconciler: Reconciler,
        waiting: WaitingPurchases,
        downloader: Downloader,
    ) -> None:
        self._nursery = nursery
        self._orders = orders
        self._steps = steps
        self._providers = providers
        self._reconciler = reconciler
        self._waiting = waiting
        self._downloader = downloader
        self._dormant = DormantOrders(orders, self._activate, self.resume)
        self._failures: dict[Key, int] = {}  # The latest orders whose last step failed.
        self._is_started = False
        self._active: dict[Key, _ActiveOrder] = {}
        # The `buy` of each of these orders returns once the task is accepted, so their submits
        # must not wait for the task's end.
        self._waiting_for_acceptance: set[Key] = set()

    def start(self) -> None:
        """Start checking on dormant orders. Call this once, after the first `resume`."""
        self._is_started = True
        self._nursery.start_soon(self._dormant.run)

    def resume(self) -> list[Order]:
        """Continue the unfinished orders. Return those whose last attempt was refused or failed."""
        refused = []

        def resume_each(db: Db) -> None:
            for order in unfinished(db):
                self.order_changed(order)
                if order.driven and order.refusal is not None:
                    refused.append(order)
                if not (self._is_started or order.driven) and order.phase is OrderPhase.WAITING:
                    self._nursery.start_soon(self._adopt, order)

        self._orders.read(resume_each)
        return refused

    async def _adopt(self, order: Order) -> None:
        """Continue an order whose inputs `buy any` was uploading when the daemon stopped."""
        with suppress(JournalUnavailable, Refused):
            await self._orders.apply(order.key, events.Drive(order.max_price, order.wait_until))

    def order_changed(self, order: Order) -> None:
        """Wake whatever waits for the order, or start driving the order if it has a next step."""
        if not lifecycle.waits_for_slot(order):
            self._waiting.leave(order.key)
        if (active := self._active.get(order.key)) is not None:
            if active.order.phase is OrderPhase.WAITING and order.refusal is None:
                active.answered_at = trio.current_time()  # The upload or the wait has ended.
            active.order = order
            active.changed.set()
            active.changed = trio.Event()
            active.wake()
        if not self._is_dormant(order):
            self._activate(order)

    def _activate(self, order: Order) -> None:
        if order.refund_claim is not None:
            self._reconciler.confirm_refund(order)
        if order.key not in self._active and self._next_step(order) is not None:
            self._active[order.key] = active = _ActiveOrder(order)
            self._nursery.start_soon(self._drive, order.key, active)

    def task_ended(self, key: Key) -> None:
        """Ask for the task's status at once, because the task has ended or has a question."""
        if (active := self._active.get(key)) is not None:
            active.end_notified = True
            active.wake()
            return
        with suppress(JournalUnavailable):
            if (order := self._orders.find(key)) is not None:
                self._activate(order)

    @property
    def orders(self) -> list[Order]:
        """The orders that have a next step."""
        return [active.order for active in self._active.values()]

    def next_change(self, key: Key) -> trio.Event | None:
        """Return an event that the order's next change sets, or None if it has no next step."""
        return active.changed if (active := self._active.get(key)) is not None else None

    def require_capacity(self) -> None:
        if len(self._active) >= MAX_ACTIVE_ORDERS:
            raise Refused("too_many_orders", f"{MAX_ACTIVE_ORDERS} orders are already under way")

    def count_attempt(self, order: Order) -> Order:
        """Count a step that has returned this order, if the step failed. Return the order."""
        attempts = self._failures.pop(order.key, 0)
        if order.refusal is not None:
            self._failures[order.key] = attempts + 1
            if len(self._failures) > MAX_FAILURE_COUNTS:
                del self._failures[next(iter(self._failures))]
        return order

    def retries(self, order: Order) -> Retries:
        attempts = self._failures.get(order.key, 0 if order.refusal is None else 1)
        if (active := self._active.get(order.key)) is not None:
            waits = lifecycle.waits_for_slot(order)
            return Retries(attempts, 0.0 if waits else active.secs_until_step())
        is_checked = self._next_step(order) is not None
        return Retries(attempts, self._dormant.secs_until_round() if is_checked else None)

    async def buy(
        self,
        provider: int,
        wanted: Brief,
        drive: events.Drive,
        *,
        wait: bool,
        until_question: bool = False,
    ) -> Order:
        """Begin or resume an order, and watch it. Cancelling this call stops only the watching."""
        key, began = (provider, wanted.task_id), trio.current_time()
        if not wait:
            self._waiting_for_acceptance.add(key)
        try:
            order = await detached(self._nursery, partial(self._begin, provider, wanted, drive))
            return await self._watch(key, order, began, wait=wait, until_question=until_question)
        finally:
            self._waiting_for_acceptance.discard(key)

    async def _begin(self, provider: int, wanted: Brief, drive: events.Drive) -> Order:
        """Store the order as driven, or return the refusal that kept it from being stored."""
        key = provider, wanted.task_id
        order = self._orders.find(key)
        if order is None or await self._steps.discard_if_replaced(order, wanted):
            try:
                order = await self._begin_new(provider, wanted, drive)
            finally:
                if key not in self._active:
                    self._waiting.leave(key)
            if order.driven or order.refusal is not None:
                return order
        require_same_work(order, wanted)
        if (active := self._active.get(key)) is not None:
            active.answered_at = trio.current_time()
        order = await self._orders.apply(key, drive)
        if self._is_dormant(order):
            self._activate(self._orders.require(key))
        return order

    async def _begin_new(self, provider: int, wanted: Brief, drive: events.Drive) -> Order:
        """Prepare a new order. If the provider stays busy for a moment, store it as waiting."""
        key, began, began_at = (provider, wanted.task_id), trio.current_time(), self._orders.now()
        pauses = backoff(0.01, _LONGEST_BUSY_PAUSE_SECS)
        while True:
            self.require_capacity()
            order = await self._steps.prepare(provider, wanted, drive)
            if order.driven or order.refusal is None or not order.refusal.retryable:
                return order
            if order.refusal.reason != BUSY:
                self._waiting.leave(key)
                if trio.current_time() >= began + RETRY_TIMEOUT_SECS:
                    return order
                await trio.sleep(next(pauses))
                continue
            if drive.wait_until is not None and self._orders.now() >= drive.wait_until:
                return replace(order, refusal=_waited_too_long(order.refusal))
            self._waiting.refused(order)
            self._waiting.join(order, began_at)
            with trio.move_on_at(began + BRIEF_WAIT_SECS) as brief_wait:
                await self._waiting.wait_for_turn(key)
            if brief_wait.cancelled_caught:
                return await self._steps.store_waiting(
                    provider, wanted, drive, order.refusal, began_at=began_at
                )

    async def _watch(
        self, key: Key, order: Order, began: float, *, wait: bool, until_question: bool
    ) -> Order:
        if key not in self._active:
            return self._orders.find(key) or order
        while (active := self._active.get(key)) is not None:
            order, now = active.order, trio.current_time()
            if (
                order.phase is OrderPhase.INTERRUPTED
                or order.download
                or (order.web and order.phase in SETTLED)
                or (order.accepted and not wait)
                or (until_question and lifecycle.open_question(order))
            ):
                return order
            answered_at = max(active.answered_at, self._waiting.answered_at(key))
            if order.phase is OrderPhase.WAITING and order.refusal is None:
                answered_at = now  # An upload is in progress, and has its own timeout.
            if order.web and order.phase is OrderPhase.PAYING and order.refusal is None:
                answered_at = now  # The paid request is in progress, and has its own timeout.
            deadline = min(answered_at + SILENCE_TIMEOUT_SECS, began + WATCH_TIMEOUT_SECS)
            if order.web and order.phase is OrderPhase.AMBIGUOUS:
                waited_secs = (self._orders.now() - order.updated_at) / SECOND
                deadline = now + _REFUSED_FETCH_WAIT_SECS - waited_secs
            if not wait and lifecycle.waits_for_slot(order) and _is_busy(order):
                deadline = began + BRIEF_WAIT_SECS
            if now >= deadline:
                return order
            with trio.move_on_at(deadline):
                await active.changed.wait()
            order = active.order
        return order

    async def _drive(self, key: Key, active: _ActiveOrder) -> None:
        """Take the order's steps until none is left, and pause after each that made no progress.

        Nothing is awaited between the last read of the order and its removal from `_active`. A
        later change therefore starts a new task, and is never missed.
        """
        was_dormant = self._is_dormant(active.order)
        while True:
            try:
                # After the first step the journal is read, because a write that reported a failure
                # may have been committed without a call to `order_changed`.
                is_first = active.phase is None
                order = active.order if is_first else self._orders.require(key)
                if (step := self._next_step(order)) is None:
                    break
                if not (is_first or active.end_notified) and self._is_dormant(order):
                    break
                active.begin_step(order)
                if lifecycle.waits_for_slot(order) and not await self._await_turn(order, active):
                    continue
                order = self.count_attempt(await self._take_step(key, step, order, active))
                if self._was_answered(step, order):
                    active.answered_at = trio.current_time()
                await self._give_up_if_settling_too_long(order, active)
            except (JournalUnavailable, Refused):  # Refused means that another command came first.
                await trio.sleep(next(active.pauses))
                continue
            if was_dormant and order.queue_from is None:
                was_dormant = False
                self._dormant.hurry()
            if (step := self._next_step(order)) is None:
                if order is active.order:  # Otherwise the order has changed since the step.
                    break
            elif lifecycle.waits_for_slot(order):
                self._waiting.refused(order)
            elif self._is_dormant(order) or (step == "download" and not order.refusal):
                continue
            elif order.refusal or order.accepted or order.phase is active.phase:
                with active.pausing(self._pause_before(step, order, active)):
                    await trio.sleep_forever()
        del self._active[key]
        self._waiting.leave(key)
        active.order = order
        active.changed.set()

    async def _await_turn(self, order: Order, active: _ActiveOrder) -> bool:
        """Return True when the order may ask for a slot, or False if the order may have changed."""
        began_at, waited_to = order.history[0][0], self._orders.now()
        if order.wait_until is not None and began_at <= order.wait_until:
            # A clock that is set back must not lengthen the wait.
            waited_to = max(waited_to, began_at + int(active.secs_in_phase() * SECOND))

        def give_up(db: Db, stored: Order, now: int) -> Order:
            if stored.refusal is None or not lifecycle.has_waited_too_long(stored, waited_to):
                return stored
            return lifecycle.step(
                stored, events.AttemptRefused(_waited_too_long(stored.refusal)), now
            )

        if lifecycle.has_waited_too_long(order, waited_to):
            await self._orders.update(order.key, give_up)
            return False
        self._waiting.join(order, began_at)
        secs_left = (
            math.inf if order.wait_until is None else (order.wait_until - waited_to) / SECOND
        )
        with active.pausing(max(secs_left, _FIRST_PAUSE_SECS)) as pause:
            await self._waiting.wait_for_turn(order.key)
        active.answered_at = max(active.answered_at, self._waiting.answered_at(order.key))
        return not pause.cancel_called

    def _is_dormant(self, order: Order) -> bool:
        return lifecycle.is_dormant(order, self._orders.now())

    def _next_step(self, order: Order) -> lifecycle.Step | None:
        step = lifecycle.next_step(order)
        return None if step == "reconcile" and not self._reconciler.can_check(order) else step

    async def _take_step(
        self, key: Key, step: lifecycle.Step, order: Order, active: _ActiveOrder
    ) -> Order:
        await_end = key not in self._waiting_for_acceptance
        match step:
            case "prepare":
                drive = events.Drive(order.max_price, order.wait_until)
                return await self._steps.prepare(key[0], order.brief, drive, only_if_driven=True)
            case "purchase":
                return await self._steps.purchase_and_start(key, await_end=await_end)
            case "reconcile":
                return await self._reconciler.check_payment(key)
            case "submit":
                return await self._steps.start(key, await_end=await_end)
            case "status":
                is_long = active.secs_in_phase() >= task_end.SHORT_TASK_SECS
                return await self._steps.status(key, record_running=is_long)
            case "download":
                return await results.download(self._orders, self._downloader, order)

    def _pause_before(self, step: lifecycle.Step, order: Order, active: _ActiveOrder) -> float:
        backoff_secs = next(active.pauses)
        if step == "reconcile":
            return _LONGEST_PAUSE_SECS if self._is_unresolved(order) else _CHAIN_POLL_SECS
        if order.web is not None:
            return max(backoff_secs, _SHORTEST_WEB_PAUSE_SECS)
        if order.refusal is not None:
            is_busy = order.refusal.reason in _BUSY_REASONS
            return min(backoff_secs, _LONGEST_BUSY_PAUSE_SECS) if is_busy else backoff_secs
        if step != "status":
            return backoff_secs
        return task_end.poll_pause(
            backoff_secs,
            active.secs_in_phase(),
            running=order.phase is OrderPhase.SUBMITTED,
            expects_notice=self._providers.get(order.provider).sends_end_notices,
            notified=active.end_notified,
        )

    async def _give_up_if_settling_too_long(self, order: Order, active: _ActiveOrder) -> None:
        refusal = order.refusal
        if refusal and refusal.reason == STILL_SETTLING and order.phase in lifecycle.UNPAID:
            now = trio.current_time()
            active.settling_since = active.settling_since or now
            if now - active.settling_since >= RETRY_TIMEOUT_SECS:
                permanent = replace(refusal, retryable=False)
                await self._orders.apply(order.key, events.AttemptRefused(permanent))

    def _was_answered(self, step: lifecycle.Step, order: Order) -> bool:
        """Say whether the step gave `buy` a reason to keep watching.

        Once a doubtful payment is in the unresolved queue, it probably needs an operator, so the
        repeated answers of the chain or of the provider do not count.
        """
        if order.refusal is not None and order.refusal.reason == UNREACHABLE:
            return False
        return not (
            self._is_unresolved(order) and (step == "reconcile" or self._is_settling_late(order))
        )

    def _is_unresolved(self, order: Order) -> bool:
        return order.queue_from is not None and order.queue_from <= self._orders.now()

    def _is_settling_late(self, order: Order) -> bool:
        """Say whether the provider is still settling a payment whose authorization has expired."""
        if order.refusal is None or order.refusal.reason not in (PAYMENT_PENDING, "not_settled"):
            return False
        signed = lifecycle.authorization(order)
        return signed is not None and self._orders.now() >= signed.valid_before * SECOND
