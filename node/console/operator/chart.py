"""Lays out earnings and spend as bar charts, with one chart for each asset and two bars a day."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date

from attrs import define, frozen

from tallynode.config.tokens import Assets
from tallynode.journal.earnings import Earning
from tallynode.journal.values import Money
from tallynode.node.console.amounts import Unit, unit_of
from tallynode.node.console.records import date_of

_DAY_SHARE = 0.8  # The fraction of a day's width that its bars cover.


@define
class Day:
    """The totals of one UTC day in one asset."""

    date: date
    sales: int = 0
    paid: int = 0
    refunded: int = 0
    spent: int = 0

    @property
    def earned(self) -> int:
        return self.paid - self.refunded


@frozen
class Bar:
    """A day's earnings or spend. `x`, `y` and `height` are percentages, from the top left."""

    series: str  # Either "earned" or "spent".
    date: date
    amount: int
    x: float
    y: float
    height: float


@frozen
class Chart:
    """The money in one asset, from the day `first` to the day `last`."""

    network: str
    unit: Unit
    first: date
    last: date
    days: list[Day]  # A day on which no money moved is left out.
    bar_width: float
    bars: list[Bar]
    ticks: list[tuple[int, float]]  # Each mark on the axis is an amount and its `y`.


def _step(span: int) -> int:
    """Return the smallest step in 1, 2, 5, 10, 20... such that four steps cover the span."""
    steps = (digit * 10**power for power in range(len(str(span)) + 1) for digit in (1, 2, 5))
    return int(next(step for step in steps if 4 * step >= span))


def _chart(network: str, unit: Unit, totals: dict[int, Day], period: range) -> Chart:
    days = dict(sorted(totals.items()))
    series = [name for name in ("earned", "spent") if any(getattr(d, name) for d in days.values())]
    amounts = [0, *(getattr(day, name) for day in days.values() for name in series)]
    step = _step(max(amounts) - min(amounts))
    bottom = min(amounts) // step * step
    top = max(-(-max(amounts) // step) * step, bottom + step)

    def y(amount: int) -> float:
        return 100 * (top - amount) / (top - bottom)

    slot, bars = 100 / len(period), []
    width = slot * _DAY_SHARE / max(len(series), 1)
    for number, day in days.items():
        for place, name in enumerate(series):
            if amount := getattr(day, name):
                x = (number - period[0] + (1 - _DAY_SHARE) / 2) * slot + place * width
                upper, lower = sorted((y(amount), y(0)))
                bars.append(Bar(name, day.date, amount, x, upper, lower - upper))
    ticks = [(amount, y(amount)) for amount in range(bottom, top + 1, step)]
    first, last = date_of(period[0]), date_of(period[-1])
    return Chart(network, unit, first, last, list(days.values()), width, bars, ticks)


def charts(
    earned: Sequence[Earning], spent: Sequence[tuple[int, Money]], period: range, assets: Assets
) -> list[Chart]:
    by_asset: dict[tuple[str, str], dict[int, Day]] = defaultdict(dict)

    def totals_of(network: str, asset: str, day: int) -> Day:
        # Sellers spell an EVM token's address in either case.
        known = assets.find(network, asset)
        days = by_asset[network, known.asset if known else asset]
        return days.setdefault(day, Day(date_of(day)))

    for row in earned:
        totals = totals_of(row.network, row.asset, row.day)
        totals.sales += row.sales
        totals.paid += row.paid
        totals.refunded += row.refunded
    for day, money in spent:
        totals_of(money.network, money.asset, day).spent += money.units
    return [
        _chart(network, unit_of(assets, network, asset), days, period)
        for (network, asset), days in sorted(by_asset.items())
    ]
