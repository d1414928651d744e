"""Adds up what this node's orders have cost, by day, provider and service.

The sums are made from the orders when they are asked for, so a purchase writes nothing for them.
"""

from functools import partial

import trio
from attrs import define

from tallynode.journal import orders
from tallynode.journal.orders import Order, OrderPhase
from tallynode.journal.values import day_of
from tallynode.journal.writer import Journal

ORDERS_AT_ONCE = 200  # Other tasks get a turn after each page of this many orders.

# The day, provider, service, network and asset, and the origin of a provider on the web.
SpendKey = tuple[int, int, str, str, str, str]


@define
class Spending:
    """The sums of some orders in one asset. A partial refund counts as a refund."""

    purchases: int = 0
    paid: int = 0
    refunds: int = 0
    refunded: int = 0

    def add(self, other: "Spending") -> None:
        self.purchases += other.purchases
        self.paid += other.paid
        self.refunds += other.refunds
        self.refunded += other.refunded


def _day_paid(order: Order) -> int | None:
    if not order.is_spend:
        return None
    if order.phase is not OrderPhase.REFUNDED:
        return order.spent_on
    # A refund releases the order from its day's limit, so only the history still has the day.
    paid_at = [at for at, event in order.history if event.startswith(("paying", "paid"))]
    return day_of(paid_at[0] if paid_at else order.updated_at)


async def spending(journal: Journal, first_day: int, last_day: int) -> dict[SpendKey, Spending]:
    sums: dict[SpendKey, Spending] = {}
    after = 0
    while page := journal.read(partial(orders.page, after=after, limit=ORDERS_AT_ONCE)):
        after = page[-1][0]
        for _, order in page:
            day = _day_paid(order)
            if order.quoted is not None and day is not None and first_day <= day <= last_day:
                price = order.quoted.price
                service, origin = order.brief.service or "", order.web.origin if order.web else ""
                key = day, order.provider, service, price.network, price.asset, origin
                refunded = price.units - order.charged
                one = Spending(1, price.units, int(refunded > 0), refunded)
                sums.setdefault(key, Spending()).add(one)
        await trio.lowlevel.checkpoint()
    return sums
