"""Receives each change of an admission or an order once it is on disk, and counts and logs it."""

import logging
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable

from attrs import Factory, define

from tallynode.journal import admissions, orders
from tallynode.journal.admissions import Admission, Phase
from tallynode.journal.orders import Order, OrderPhase
from tallynode.node.observe.changed_keys import ChangedKeys
from tallynode.node.observe.feed import ChangeFeed
from tallynode.node.observe.income import AssetKey, Income
from tallynode.node.recovery.queues import QueueWatcher, order_log_fields, task_log_fields
from tallynode.wire.payments.prepaid import BUILT_IN_SERVICES

log = logging.getLogger(__name__)

TASK_OUTCOMES = ("completed", "failed", "cancelled", "interrupted", "revoked")
ORDER_OUTCOMES = ("completed", "failed", "cancelled", "interrupted", "refused", "closed")
COMMIT_BOUNDS_SECS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0)

_ENDED_PHASES = (Phase.FINISHED, Phase.INTERRUPTED, Phase.REVOKED)
_OUTCOME_OF_ORDER_PHASE = {
    OrderPhase.INTERRUPTED: "interrupted",
    OrderPhase.DENIED: "refused",
    OrderPhase.AMBIGUOUS: "refused",
    OrderPhase.UNEXECUTABLE: "refused",
    OrderPhase.CLOSED: "closed",
}


class Histogram:
    """Counts values in buckets with fixed upper bounds. The last bucket has no upper bound."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


@define
class Totals:
    """What has happened since the daemon started.

    Every key comes from the config or from our own code, so a peer cannot make these grow.
    """

    tasks: Counter[tuple[str, str]] = Factory(Counter)  # The key is a service and an outcome.
    orders: Counter[str] = Factory(Counter)  # The key is an outcome.
    earned: Counter[AssetKey] = Factory(Counter)
    refunded: Counter[AssetKey] = Factory(Counter)
    spent: Counter[AssetKey] = Factory(Counter)
    returned: Counter[AssetKey] = Factory(Counter)
    commits: Histogram = Factory(lambda: Histogram(COMMIT_BOUNDS_SECS))


def _task_outcome(old: Admission | None, new: Admission) -> str | None:
    """Return how the task ended, if this change ended it. A later resolution is not counted."""
    if new.phase not in _ENDED_PHASES or (old is not None and old.phase in _ENDED_PHASES):
        return None
    if new.phase is Phase.FINISHED and new.outcome is not None:
        return new.outcome.state
    return new.phase.value


def _order_outcome(order: Order) -> str | None:
    """Return how the order ended, or None if the order is still in progress."""
    if order.phase is OrderPhase.FINISHED and order.state is not None:
        return order.state.state
    if order.phase is OrderPhase.REFUSED and not order.driven:  # A driven order is tried again.
        return "refused"
    if order.phase is OrderPhase.REFUNDED:
        # The refund note can arrive before the requester has learned how the task ended.
        return order.state.state if order.state is not None and order.state.ended else None
    if order.phase is OrderPhase.AMBIGUOUS and order.quoted and order.quoted.decided_by:
        return None  # The chain will show whether the payment was made.
    return _OUTCOME_OF_ORDER_PHASE.get(order.phase)


class Observer:
    """Keeps the totals, the event streams and the unresolved queues up to date with the journal."""

    def __init__(self, queues: QueueWatcher, now_ns: Callable[[], int]) -> None:
        self.feed = ChangeFeed()
        self.totals = Totals()
        self.income = Income()
        self.changed_tasks = ChangedKeys[admissions.Key]()
        self.changed_orders = ChangedKeys[orders.Key]()
        self._queues = queues
        self._now = now_ns

    def resume(self) -> None:
        """Call this at the start, and after a failed commit, which may have reached the disk."""
        self.income.clear_cache()
        self.changed_tasks.stop()
        self.changed_orders.stop()
        self._queues.reload()

    def task_changed(self, old: Admission | None, new: Admission | None) -> None:
        if new is None:
            if old is not None:
                self.feed.publish(old, self._now(), "released")
            return
        if self.feed.listeners and not (old and old.history == new.history):
            self.feed.publish(new, *new.history[-1])
        self.changed_tasks.add(new.key)
        self._queues.tasks.update(old, new)
        payment, old_payment = new.payment, old.payment if old else None
        # Most changes leave the payment's state alone, and then no money has moved.
        if payment and not (old_payment and old_payment.state == payment.state) and new.is_sale:
            asset = payment.price.network, payment.price.asset
            if payment.has_settled and not (old_payment and old_payment.has_settled):
                self.totals.earned[asset] += payment.price.units
                self.income.money_moved(payment.paid_at)
            if payment.state == "refunded":
                self.totals.refunded[asset] += payment.refund.units
                self.income.money_moved(new.updated_at)
                log.info("a task was refunded", extra=task_log_fields(new))
        if (outcome := _task_outcome(old, new)) and new.service not in BUILT_IN_SERVICES:
            self.totals.tasks[new.service, outcome] += 1
            log.info("a task ended", extra=task_log_fields(new, outcome=outcome))

    def order_changed(self, old: Order | None, new: Order) -> None:
        if self.feed.listeners:
            self.feed.publish(new, *new.history[-1])
        self.changed_orders.add(new.key)
        self._queues.orders.update(old, new)
        # An order has `spent_on` for as long as its price counts against the spend limit.
        was_spent, is_spent = old is not None and old.spent_on is not None, new.spent_on is not None
        if new.quoted and was_spent != is_spent and new.is_spend:
            price = new.quoted.price
            total = self.totals.spent if is_spent else self.totals.returned
            total[price.network, price.asset] += price.units
        outcome = None if new.transfer else _order_outcome(new)
        if outcome and (old is None or _order_outcome(old) is None):
            self.order_ended(new, outcome)

    def order_ended(self, order: Order, outcome: str) -> None:
        self.totals.orders[outcome] += 1
        reason = order.refusal and order.refusal.reason
        log.info("an order ended", extra=order_log_fields(order, outcome=outcome, reason=reason))
