"""Lays out earnings as bar charts, with one chart for each asset and one bar for each day."""

from collections.abc import Sequence
from datetime import date, timedelta

from attrs import frozen

from tallynode.journal.earnings import Earning

_EPOCH = date(1970, 1, 1)
_BAR_SHARE = 0.76  # The fraction of a day's width that its bar covers.


@frozen
class Bar:
    """One day's earnings. `x`, `y` and `height` are percentages of the plot, from its top left."""

    day: date
    sales: int
    paid: int
    refunded: int
    x: float
    y: float
    height: float

    @property
    def net(self) -> int:
        return self.paid - self.refunded


@frozen
class Chart:
    """The earnings in one asset, from the day `first` to the day `last`."""

    network: str
    asset: str
    first: date
    last: date
    bar_width: float
    bars: list[Bar]  # A day on which no money moved has no bar.
    ticks: list[tuple[int, float]]  # Each mark on the axis is an amount and its `y`.


def _step(span: int) -> int:
    """Return the smallest step in 1, 2, 5, 10, 20... such that four steps cover the span."""
    steps = (digit * 10**power for power in range(len(str(span)) + 1) for digit in (1, 2, 5))
    return int(next(step for step in steps if 4 * step >= span))


def _chart(rows: Sequence[Earning], days: range) -> Chart:
    sums: dict[int, tuple[int, int, int]] = {}
    for row in rows:
        sales, paid, refunded = sums.get(row.day, (0, 0, 0))
        sums[row.day] = sales + row.sales, paid + row.paid, refunded + row.refunded
    nets = [0, *(paid - refunded for _, paid, refunded in sums.values())]
    step = _step(max(nets) - min(nets))
    bottom = min(nets) // step * step
    top = max(-(-max(nets) // step) * step, bottom + step)

    def y(amount: int) -> float:
        return 100 * (top - amount) / (top - bottom)

    slot, bars = 100 / len(days), []
    for day, (sales, paid, refunded) in sorted(sums.items()):
        x = (day - days[0] + (1 - _BAR_SHARE) / 2) * slot
        upper, lower = sorted((y(paid - refunded), y(0)))
        bars.append(Bar(_EPOCH + timedelta(day), sales, paid, refunded, x, upper, lower - upper))
    ticks = [(amount, y(amount)) for amount in range(bottom, top + 1, step)]
    first, last = _EPOCH + timedelta(days[0]), _EPOCH + timedelta(days[-1])
    return Chart(rows[0].network, rows[0].asset, first, last, slot * _BAR_SHARE, bars, ticks)


def charts(rows: Sequence[Earning], days: range) -> list[Chart]:
    by_asset: dict[tuple[str, str], list[Earning]] = {}
    for row in rows:
        by_asset.setdefault((row.network, row.asset), []).append(row)
    return [_chart(by_asset[asset], days) for asset in sorted(by_asset)]
