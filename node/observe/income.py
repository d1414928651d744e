"""Net earnings for today and for all time. The sum of past days is cached between calls."""

from collections import Counter

from tallynode.journal import earnings
from tallynode.journal.database import Db
from tallynode.journal.values import NEVER, day_of

AssetKey = tuple[str, str]  # A network, and an asset on that network.


def _net(rows: list[earnings.Earning]) -> Counter[AssetKey]:
    net: Counter[AssetKey] = Counter()
    for row in rows:
        net[row.network, row.asset] += row.paid - row.refunded
    return net


class Income:
    """Reads payments less refunds from the journal, without summing past days again each time."""

    def __init__(self) -> None:
        # The cache holds the sum of all days before `_cached_day`. None means that it is empty.
        self._cached_day: int | None = None
        self._past_days: Counter[AssetKey] = Counter()

    def clear_cache(self) -> None:
        self._cached_day = None

    def money_moved(self, at: int) -> None:
        """Clear the cache if a payment or refund counts on a past day.

        That happens when a payment arrives before midnight and is settled after midnight.
        """
        if self._cached_day is not None and day_of(at) < self._cached_day:
            self.clear_cache()

    def read(self, db: Db, now: int) -> dict[AssetKey, tuple[int, int]]:
        """Return today's net earnings and the total, for each asset."""
        day = day_of(now)
        if self._cached_day != day:
            self._past_days, self._cached_day = _net(earnings.between(db, -NEVER, day - 1)), day
        # Days after today have earnings if the clock was once ahead.
        recent = earnings.between(db, day, NEVER)
        today, from_today = _net([row for row in recent if row.day == day]), _net(recent)
        return {
            asset: (today[asset], self._past_days[asset] + from_today[asset])
            for asset in {*self._past_days, *from_today}
        }
