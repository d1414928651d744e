"""The `earnings` command, which reports sales as a table, as JSON or as CSV."""

import re
from datetime import date

import click
from msgspec import Struct
from msgspec.structs import asdict

from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.format import in_tokens
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.node.cli.support.terminal import table
from tallynode.wire.admin.money import EARNINGS, DayRange, EarningsReport, EarningView

# A spreadsheet holds a number as a double, and rounds away any further digits.
SPREADSHEET_DIGITS = 15

_COLUMNS = ("day", "service", "network", "asset", "sales", "paid", "refunds", "refunded", "net")


class AssetTotal(Struct):
    """The sums of the report in one asset. Amounts of different assets cannot be added."""

    network: str
    asset: str
    sales: int
    paid: str
    refunds: int
    refunded: str
    net: str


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


def _amounts(entry: EarningView | AssetTotal) -> dict[str, str]:
    return {"paid": entry.paid, "refunded": entry.refunded, "net": entry.net}


def _report_lines(report: EarningsReport, totals: list[AssetTotal], all_days: bool) -> list[str]:
    if not report.items:
        return ["This node has earned nothing" + (" yet." if all_days else " on those days.")]

    def cells(entry: EarningView | AssetTotal) -> list[str]:
        shown = {"day": "total", "service": ""} | asdict(entry)
        for name, atomic in _amounts(entry).items():
            shown[name] = in_tokens(atomic, entry.network, entry.asset, report.tokens) or atomic
        return [str(shown[name]) for name in _COLUMNS]

    rows = [*map(cells, report.items), *map(cells, totals)]
    headings = [name.upper() for name in _COLUMNS]
    for column in range(_COLUMNS.index("sales"), len(_COLUMNS)):  # Numbers align on the right.
        width = max(len(row[column]) for row in (headings, *rows))
        for row in (headings, *rows):
            row[column] = row[column].rjust(width)
    return table(rows, headings)


def _text_cell(name: str) -> str:
    """Add the apostrophe that keeps a spreadsheet from reading a name as a formula or a number."""
    # In locales whose list separator is a semicolon, a semicolon also begins a new cell.
    cell = re.sub(r""";(?=[\s"]*[=+\-@])""", ";'", terminal.escape(name))
    return cell if cell[:1].isalpha() else f"'{cell}"


def _print_csv(items: list[EarningView], totals: list[AssetTotal]) -> None:
    import csv
    import io

    entries: list[EarningView | AssetTotal] = [*items, *totals]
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
    writer = csv.DictWriter(sheet, _COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for item in items:
        row = asdict(item)
        row |= {name: _text_cell(row[name]) for name in ("service", "network", "asset")}
        writer.writerow(row | {name: mark + atomic for name, atomic in _amounts(item).items()})
    terminal.print_pieces([sheet.getvalue().encode()])


@command("earnings")
@click.option("--since", type=day, metavar="YYYY-MM-DD", help="The first day, in UTC.")
@click.option("--until", type=day, metavar="YYYY-MM-DD", help="The last day, in UTC.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV for a spreadsheet, with no totals.")
def earnings(invocation: Invocation, since: date | None, until: date | None, as_csv: bool) -> None:
    """Report sales and refunds by day and service."""
    if as_csv and invocation.as_json:
        raise click.UsageError("Give only one of --csv and --json.")
    if since and until and since > until:
        raise click.UsageError(f"--since {since} is after --until {until}.")
    report = invocation.daemon.call(EARNINGS, DayRange(since, until))
    totals = _totals(report.items)
    if as_csv:
        _print_csv(report.items, totals)
    else:
        invocation.answer(
            {"items": report.items, "totals": totals},
            lambda _: _report_lines(report, totals, all_days=not (since or until)),
        )
