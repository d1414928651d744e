"""Net earnings for today and for all time. Past days are summed once, not at each look."""

from collections import Counter

from tallynode.journal import earnings
from tallynode.journal.database import Db
from tallynode.journal.values import NEVER, day_of

Asset = tuple[str, str]  # A network, and an asset on it.


def _net(rows: list[earnings.Earning]) -> Counter[Asset]:
    net: Counter[Asset] = Counter()
    for row in rows:
        net[row.network, row.asset] += row.paid - row.refunded
    return net


class Income:
    def __init__(self) -> None:
        self._day: int | None = None
        self._before: Counter[Asset] = Counter()

    def forget(self) -> None:
        self._day = None

    def moved_at(self, at: int) -> None:
        """A payment that is settled after midnight counts on the day that it came."""
        if self._day is not None and day_of(at) < self._day:
            self.forget()

    def read(self, db: Db, now: int) -> dict[Asset, tuple[int, int]]:
        """Today's net and the total, by asset."""
        day = day_of(now)
        if self._day != day:
            self._before, self._day = _net(earnings.between(db, -NEVER, day - 1)), day
        recent = earnings.between(db, day, NEVER)  # The clock may once have been ahead.
        today, since = _net([row for row in recent if row.day == day]), _net(recent)
        return {
            asset: (today[asset], self._before[asset] + since[asset])
            for asset in {*self._before, *since}
        }
