"""Hears of each change once it is on disk, and counts it, logs it and passes it on."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import trio

from tallynode.journal import admissions, orders
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.purchases import Order
from tallynode.journal.sales import Admission
from tallynode.journal.writer import Journal
from tallynode.node.observe import outcomes
from tallynode.node.observe.counters import Counters
from tallynode.node.observe.feed import Feed
from tallynode.node.observe.income import Income
from tallynode.node.observe.queues import Queue
from tallynode.node.recovery import unresolved
from tallynode.node.support.logs import fields

log = logging.getLogger(__name__)

LOOK_EVERY_SECS = 1.0


class Observer:
    def __init__(self, journal: Journal, now_ns: Callable[[], int]) -> None:
        self.feed = Feed()
        self.tally = Counters()
        self.income = Income()
        self.sold: Queue[Admission] = Queue()
        self.bought: Queue[Order] = Queue()
        self._journal = journal
        self._now = now_ns

    def resume(self) -> None:
        """Call at the start, and after a failed commit, which may have landed unheard."""
        self.income.forget()
        with suppress(JournalUnavailable):
            self.sold.load(self._journal.read(admissions.at_stake))
            self.bought.load(self._journal.read(orders.unfinished))

    def task_changed(self, old: Admission | None, new: Admission | None) -> None:
        if new is None:
            if old is not None:
                self.feed.publish(old, (self._now(), "released"))
            return
        self.feed.publish(new, new.history[-1])
        self.sold.update(new)
        if (payment := new.payment) and not new.is_funding:
            asset = payment.price.network, payment.price.asset
            if outcomes.is_earned(new) and not outcomes.is_earned(old):
                self.tally.earned[asset] += payment.price.units
                self.income.moved_at(payment.paid_at)
            if outcomes.is_refunded(new) and not outcomes.is_refunded(old):
                self.tally.refunded[asset] += payment.price.units
                self.income.moved_at(new.updated_at)
                log.info("a task was refunded", extra=_about_task(new))
        if outcome := outcomes.task_outcome(old, new):
            self.tally.tasks[new.service, outcome] += 1
            log.info("a task ended", extra=_about_task(new, outcome=outcome))

    def order_changed(self, old: Order | None, new: Order) -> None:
        self.feed.publish(new, new.history[-1])
        self.bought.update(new)
        if new.quoted and outcomes.is_spent(old) != outcomes.is_spent(new):
            price = new.quoted.price
            total = self.tally.spent if outcomes.is_spent(new) else self.tally.returned
            total[price.network, price.asset] += price.units
        if outcome := outcomes.order_outcome(old, new):
            self.order_ended(new, outcome)

    def order_ended(self, it: Order, outcome: str) -> None:
        self.tally.orders[outcome] += 1
        reason = it.refusal and it.refusal.reason
        log.info("an order ended", extra=_about_order(it, outcome=outcome, reason=reason))

    async def watch_queues(self) -> NoReturn:
        """Some entries arrive with no change at all, when their time has passed."""
        while True:
            await trio.sleep(LOOK_EVERY_SECS)
            now = self._now()
            for task in self.sold.arrivals(now):
                reason = unresolved.task_entry(task, now).reason
                log.warning("a task is unresolved", extra=_about_task(task, reason=reason))
            for order in self.bought.arrivals(now):
                reason = unresolved.order_entry(order, now).reason
                log.warning("an order is unresolved", extra=_about_order(order, reason=reason))


def _about_task(it: Admission, **more: object) -> dict[str, object]:
    price = it.payment and it.payment.price
    return fields(task_id=it.task_id, owner=it.owner, service=it.service, price=price, **more)


def _about_order(it: Order, **more: object) -> dict[str, object]:
    brief, price = it.brief, it.quoted and it.quoted.price
    return fields(
        task_id=brief.task_id, peer=it.provider, service=brief.service, price=price, **more
    )
