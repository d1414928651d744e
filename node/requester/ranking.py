"""Which of two prices is the cheaper. Pure.

There are no exchange rates: free comes first, then the assets in the order of their [[spend]]
entries, and only within one asset the lower amount.
"""

from collections.abc import Sequence

from tallynode.config.model import SpendLimit
from tallynode.journal.values import Money
from tallynode.node.requester import spend_policy

Rank = tuple[int, int]

FREE: Rank = (-1, 0)


def rank(price: Money | None, limits: Sequence[SpendLimit]) -> Rank:
    if price is None:
        return FREE
    limit = spend_policy.limit_for(limits, price)
    return len(limits) if limit is None else limits.index(limit), price.units


def best(prices: Sequence[Money], limits: Sequence[SpendLimit]) -> Rank:
    return min((rank(price, limits) for price in prices), default=FREE)
