"""Hears of each change once it is on disk, and counts it, logs it and passes it on."""

import logging
from collections.abc import Callable

from tallynode.journal.admissions import Admission
from tallynode.journal.orders import Order
from tallynode.node.observe import outcomes
from tallynode.node.observe.counters import Counters
from tallynode.node.observe.feed import Feed
from tallynode.node.observe.income import Income
from tallynode.node.recovery.queues import QueueWatcher, order_log_fields, task_log_fields

log = logging.getLogger(__name__)


class Observer:
    def __init__(self, queues: QueueWatcher, now_ns: Callable[[], int]) -> None:
        self.feed = Feed()
        self.tally = Counters()
        self.income = Income()
        self._queues = queues
        self._now = now_ns

    def resume(self) -> None:
        """Call at the start, and after a failed commit, which may have landed unheard."""
        self.income.forget()
        self._queues.reload()

    def task_changed(self, old: Admission | None, new: Admission | None) -> None:
        if new is None:
            if old is not None:
                self.feed.publish(old, (self._now(), "released"))
            return
        self.feed.publish(new, new.history[-1])
        self._queues.tasks.update(new)
        if (payment := new.payment) and not new.is_funding:
            asset = payment.price.network, payment.price.asset
            if outcomes.is_earned(new) and not outcomes.is_earned(old):
                self.tally.earned[asset] += payment.price.units
                self.income.moved_at(payment.paid_at)
            if outcomes.is_refunded(new) and not outcomes.is_refunded(old):
                self.tally.refunded[asset] += payment.price.units
                self.income.moved_at(new.updated_at)
                log.info("a task was refunded", extra=task_log_fields(new))
        if outcome := outcomes.task_outcome(old, new):
            self.tally.tasks[new.service, outcome] += 1
            log.info("a task ended", extra=task_log_fields(new, outcome=outcome))

    def order_changed(self, old: Order | None, new: Order) -> None:
        self.feed.publish(new, new.history[-1])
        self._queues.orders.update(new)
        if new.quoted and outcomes.is_spent(old) != outcomes.is_spent(new):
            price = new.quoted.price
            total = self.tally.spent if outcomes.is_spent(new) else self.tally.returned
            total[price.network, price.asset] += price.units
        if outcome := outcomes.order_outcome(old, new):
            self.order_ended(new, outcome)

    def order_ended(self, it: Order, outcome: str) -> None:
        self.tally.orders[outcome] += 1
        reason = it.refusal and it.refusal.reason
        log.info("an order ended", extra=order_log_fields(it, outcome=outcome, reason=reason))
