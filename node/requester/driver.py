"""Takes each next step of every order that has one, whether or not a client is waiting.

The store tells the driver of each order that has changed. While `lifecycle.next_step` names a step
for an order, one trio task runs `_drive` for that order. `buy` only stores the order and then
watches it, so an order continues after its client has gone, and resumes after a restart.
"""

from collections.abc import Iterator
from functools import partial

import trio
from attrs import Factory, define
from msgspec.structs import replace

from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Key, Order, OrderPhase, unfinished
from tallynode.journal.values import SECOND
from tallynode.node.requester import events, lifecycle, task_end
from tallynode.node.requester.provider_client import ProviderClients
from tallynode.node.requester.reconcile import Reconciler
from tallynode.node.requester.refusals import BUSY, PAYMENT_PENDING, STILL_SETTLING, UNREACHABLE
from tallynode.node.requester.steps import Steps, require_same_work
from tallynode.node.requester.store import OrderStore
from tallynode.node.support.aio import backoff, detached
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import Brief

MAX_ACTIVE_ORDERS = 10_000
# This is how long an unpaid order waits for a provider that is busy or absent.
BUSY_TIMEOUT_SECS = 25.0
# `buy` stops watching after this long with no answer from the provider. The order continues.
SILENCE_TIMEOUT_SECS = 60.0
WATCH_TIMEOUT_SECS = 7 * 86_400.0

_BUSY_REASONS = (BUSY, STILL_SETTLING)
_FIRST_PAUSE_SECS = 0.002
_LONGEST_BUSY_PAUSE_SECS = 1.0
_LONGEST_PAUSE_SECS = 10.0
_CHAIN_POLL_SECS = 2.0


def _new_backoff() -> Iterator[float]:
    return backoff(_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS)


@define
class _ActiveOrder:
    """What the driver keeps in memory about an order that has a next step."""

    order: Order  # This is the order as it was last committed.
    changed: trio.Event = Factory(trio.Event)
    answered_at: float = Factory(trio.current_time)
    phase: OrderPhase | None = None  # This is the phase in which the latest step began.
    phase_since: float = 0.0
    busy_since: float | None = None
    end_notified: bool = False  # A notice of the task's end came after the latest step began.
    pauses: Iterator[float] = Factory(_new_backoff)
    _pause: trio.CancelScope | None = None

    def begin_step(self, phase: OrderPhase) -> None:
        self.end_notified = False
        if phase is not self.phase:
            self.phase, self.phase_since = phase, trio.current_time()
            # A refused order goes back and forth between these phases, which is no progress.
            if phase not in (*lifecycle.UNPAID, OrderPhase.SUBMITTING):
                self.pauses = _new_backoff()

    def secs_in_phase(self) -> float:
        return trio.current_time() - self.phase_since

    async def pause(self, secs: float) -> None:
        """Sleep until the time has passed or `wake` is called."""
        with trio.move_on_after(secs) as self._pause:
            await trio.sleep_forever()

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
    ) -> None:
        self._nursery = nursery
        self._orders = orders
        self._steps = steps
        self._providers = providers
        self._reconciler = reconciler
        self._active: dict[Key, _ActiveOrder] = {}
        # The `buy` of each of these orders returns once the task is accepted, so their submits
        # must not wait for the task's end.
        self._waiting_for_acceptance: set[Key] = set()

    def resume(self) -> None:
        for order in self._orders.read(unfinished):
            self.order_changed(order)

    def order_changed(self, order: Order) -> None:
        """Wake whatever waits for the order, or start driving the order if it has a next step."""
        key = order.key
        if order.refund_claim is not None:
            self._reconciler.confirm_refund(order)
        if (active := self._active.get(key)) is not None:
            active.order = order
            active.changed.set()
            active.changed = trio.Event()
            active.wake()
        elif self._next_step(order) is not None:
            self._active[key] = active = _ActiveOrder(order)
            self._nursery.start_soon(self._drive, key, active)

    def task_ended(self, key: Key) -> None:
        """Ask for the task's status at once, because its provider says that the task has ended."""
        if (active := self._active.get(key)) is not None:
            active.end_notified = True
            active.wake()

    def require_capacity(self) -> None:
        if len(self._active) >= MAX_ACTIVE_ORDERS:
            raise Refused("too_many_orders", f"{MAX_ACTIVE_ORDERS} orders are already under way")

    async def buy(
        self, provider: int, wanted: Brief, *, wait: bool, max_price: str | None = None
    ) -> Order:
        """Begin or resume an order, and watch it. Cancelling this call stops only the watching."""
        key = provider, wanted.task_id
        if not wait:
            self._waiting_for_acceptance.add(key)
        try:
            begin = partial(self._begin, provider, wanted, events.Drive(max_price))
            return await self._watch(key, await detached(self._nursery, begin), wait)
        finally:
            self._waiting_for_acceptance.discard(key)

    async def _begin(self, provider: int, wanted: Brief, drive: events.Drive) -> Order:
        """Store the order as driven, or return the refusal that kept it from being stored."""
        key = provider, wanted.task_id
        deadline = trio.current_time() + BUSY_TIMEOUT_SECS
        pauses = backoff(0.01, _LONGEST_BUSY_PAUSE_SECS)
        while (order := self._orders.find(key)) is None:
            self.require_capacity()
            order = await self._steps.prepare(provider, wanted, drive)
            if order.driven:
                return order
            if order.refusal is not None:
                if not order.refusal.retryable or trio.current_time() >= deadline:
                    return order
                await trio.sleep(next(pauses))
        require_same_work(order, wanted)
        if (active := self._active.get(key)) is not None:
            active.answered_at = trio.current_time()
        return await self._orders.apply(key, drive)

    async def _watch(self, key: Key, order: Order, wait: bool) -> Order:
        watch_deadline = trio.current_time() + WATCH_TIMEOUT_SECS
        if key not in self._active:
            return self._orders.find(key) or order
        while (active := self._active.get(key)) is not None:
            order = active.order
            deadline = min(active.answered_at + SILENCE_TIMEOUT_SECS, watch_deadline)
            if order.phase is OrderPhase.INTERRUPTED or (order.accepted and not wait):
                return order
            if trio.current_time() >= deadline:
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
        while True:
            try:
                # After the first step the journal is read, because a write that reported a failure
                # may have been committed without a call to `order_changed`.
                order = active.order if active.phase is None else self._orders.require(key)
                if (step := self._next_step(order)) is None:
                    break
                active.begin_step(order.phase)
                order = await self._take_step(key, step, order, active)
                if self._was_answered(step, order):
                    active.answered_at = trio.current_time()
                await self._give_up_if_busy_too_long(order, active)
            except (JournalUnavailable, Refused):  # Refused means that another command came first.
                await trio.sleep(next(active.pauses))
                continue
            if (step := self._next_step(order)) is None:
                if order is active.order:  # Otherwise the order has changed since the step.
                    break
            elif order.refusal or order.accepted or order.phase is active.phase:
                await active.pause(self._pause_before(step, order, active))
        del self._active[key]
        active.order = order
        active.changed.set()

    def _next_step(self, order: Order) -> lifecycle.Step | None:
        step = lifecycle.next_step(order)
        return None if step == "reconcile" and not self._reconciler.can_check(order) else step

    async def _take_step(
        self, key: Key, step: lifecycle.Step, order: Order, active: _ActiveOrder
    ) -> Order:
        await_end = key not in self._waiting_for_acceptance
        match step:
            case "prepare":
                drive = events.Drive(order.max_price)
                return await self._steps.prepare(order.provider, order.brief, drive)
            case "purchase":
                return await self._steps.purchase_and_start(key, await_end=await_end)
            case "reconcile":
                return await self._reconciler.check_payment(key)
            case "submit":
                return await self._steps.start(key, await_end=await_end)
            case "status":
                is_long = active.secs_in_phase() >= task_end.SHORT_TASK_SECS
                return await self._steps.status(key, record_running=is_long)

    def _pause_before(self, step: lifecycle.Step, order: Order, active: _ActiveOrder) -> float:
        backoff_secs = next(active.pauses)
        if step == "reconcile":
            return _LONGEST_PAUSE_SECS if self._is_unresolved(order) else _CHAIN_POLL_SECS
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

    async def _give_up_if_busy_too_long(self, order: Order, active: _ActiveOrder) -> None:
        refusal = order.refusal
        if refusal and refusal.reason in _BUSY_REASONS and order.phase in lifecycle.UNPAID:
            now = trio.current_time()
            active.busy_since = active.busy_since or now
            if now - active.busy_since >= BUSY_TIMEOUT_SECS:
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
