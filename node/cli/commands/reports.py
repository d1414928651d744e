"""The commands `earnings` and `spend`, which report money as a table, as JSON or as CSV."""

import re
from collections.abc import Callable, Sequence
from datetime import date

import click
from msgspec import Struct
from msgspec.structs import asdict

from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.format import in_tokens
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.node.cli.support.terminal import table
from tallynode.wire.admin.common import TokenView
from tallynode.wire.admin.money import EARNINGS, SPEND, DayRange, EarningView, SpendTotal, SpendView

# A spreadsheet holds a number as a double, and rounds away any further digits.
SPREADSHEET_DIGITS = 15

# The last five columns of each report are numbers, and the others are text.
_NUMBERS = 5
_EARNINGS = ("day", "service", "network", "asset", "sales", "paid", "refunds", "refunded", "net")
_SPEND = ("day", "peer", "peer_name", "service", "network", "asset", "purchases", *_EARNINGS[-4:])


class AssetTotal(Struct):
    """The sums of the report in one asset. Amounts of different assets cannot be added."""

    network: str
    asset: str
    sales: int
    paid: str
    refunds: int
    refunded: str
    net: str


_Entry = EarningView | AssetTotal | SpendView | SpendTotal


class _Report(Struct):
    columns: Sequence[str]
    items: Sequence[_Entry]
    totals: Sequence[_Entry]
    tokens: Sequence[TokenView]


def day(value: str) -> date:
    try:
        return date.fromisoformat(value)
    except ValueError:
        raise click.BadParameter(f"{value!r} is not a date; write it as YYYY-MM-DD") from None


def _totals(items: list[EarningView]) -> list[AssetTotal]:
    by_asset: dict[tuple[str, str], list[EarningView]] = {}
    for item in items:
        by_asset.setdefault((item.network, item.asset), []).append(item)
    return [
        AssetTotal(
            network,
            asset,
            sales=sum(item.sales for item in group),
            paid=str(sum(int(item.paid) for item in group)),
            refunds=sum(item.refunds for item in group),
            refunded=str(sum(int(item.refunded) for item in group)),
            net=str(sum(int(item.net) for item in group)),
        )
        for (network, asset), group in by_asset.items()
    ]


def _amounts(entry: _Entry) -> dict[str, str]:
    return {"paid": entry.paid, "refunded": entry.refunded, "net": entry.net}


def _report_lines(report: _Report) -> list[str]:
    def cells(entry: _Entry) -> list[str]:
        shown = dict.fromkeys(report.columns, "") | {"day": "total"} | asdict(entry)
        for name, atomic in _amounts(entry).items():
            shown[name] = in_tokens(atomic, entry.network, entry.asset, report.tokens) or atomic
        return [str("-" if shown[name] is None else shown[name]) for name in report.columns]

    rows = [*map(cells, report.items), *map(cells, report.totals)]
    headings = [name.upper() for name in report.columns]
    for column in range(-_NUMBERS, 0):  # Numbers align on the right.
        width = max(len(row[column]) for row in (headings, *rows))
        for row in (headings, *rows):
            row[column] = row[column].rjust(width)
    return table(rows, headings)


def _text_cell(name: str) -> str:
    """Add the apostrophe that keeps a spreadsheet from reading a name as a formula or a number."""
    # In locales whose list separator is a semicolon, a semicolon also begins a new cell.
    cell = re.sub(r""";(?=[\s"]*[=+\-@])""", ";'", terminal.escape(name))
    return cell if cell[:1].isalpha() else f"'{cell}"


def _print_csv(report: _Report) -> None:
    import csv
    import io

    entries = [*report.items, *report.totals]
    too_long = any(
        len(atomic.lstrip("-")) > SPREADSHEET_DIGITS
        for entry in entries
        for atomic in _amounts(entry).values()
    )
    if too_long:
        terminal.print_note(
            f"Some amounts have over {SPREADSHEET_DIGITS} digits, which a spreadsheet would round.",
            "Every amount is therefore marked with an apostrophe. For the totals, omit --csv.",
        )
    # Either every amount is marked or none is, because a sum would silently skip a few text cells.
    mark = "'" if too_long else ""
    sheet = io.StringIO()
    writer = csv.DictWriter(sheet, report.columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for item in report.items:
        row = asdict(item)
        row |= {name: _text_cell(row[name]) for name in report.columns[1:-_NUMBERS] if row[name]}
        writer.writerow(row | {name: mark + atomic for name, atomic in _amounts(item).items()})
    terminal.print_pieces([sheet.getvalue().encode()])


def _report_options(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(
            "--csv", "as_csv", is_flag=True, help="Print CSV for a spreadsheet, with no totals."
        ),
        click.option("--until", type=day, metavar="YYYY-MM-DD", help="The last day, in UTC."),
        click.option("--since", type=day, metavar="YYYY-MM-DD", help="The first day, in UTC."),
    ):
        function = option(function)
    return function


def _days(invocation: Invocation, since: date | None, until: date | None, as_csv: bool) -> DayRange:
    if as_csv and invocation.as_json:
        raise click.UsageError("Give only one of --csv and --json.")
    if since and until and since > until:
        raise click.UsageError(f"--since {since} is after --until {until}.")
    return DayRange(since, until)


def _print(
    invocation: Invocation, report: _Report, days: DayRange, verb: str, as_csv: bool
) -> None:
    if as_csv:
        _print_csv(report)
        return
    empty = (
        f"This node has {verb} nothing {'on those days' if days.since or days.until else 'yet'}."
    )
    invocation.answer(
        {"items": report.items, "totals": report.totals},
        lambda _: _report_lines(report) if report.items else [empty],
    )


@command("earnings")
@_report_options
def earnings(invocation: Invocation, since: date | None, until: date | None, as_csv: bool) -> None:
    """Report sales and refunds by day and service."""
    days = _days(invocation, since, until, as_csv)
    found = invocation.daemon.call(EARNINGS, days)
    report = _Report(_EARNINGS, found.items, _totals(found.items), found.tokens)
    _print(invocation, report, days, "earned", as_csv)


@command("spend")
@_report_options
def spend(invocation: Invocation, since: date | None, until: date | None, as_csv: bool) -> None:
    """Report purchases and refunds by day, provider and service."""
    days = _days(invocation, since, until, as_csv)
    found = invocation.daemon.call(SPEND, days)
    report = _Report(_SPEND, found.items, found.totals, found.tokens)
    _print(invocation, report, days, "spent", as_csv)
