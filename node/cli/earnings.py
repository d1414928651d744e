"""What this node earned, for a person or for a spreadsheet."""

import re
from collections import Counter

import click

from tallynode.node.cli import terminal
from tallynode.node.cli.format import Record, in_units
from tallynode.node.cli.invocation import Invocation, command

# Spreadsheets hold numbers as doubles, and round away whatever follows.
SPREADSHEET_DIGITS = 15

_COLUMNS = ("day", "service", "network", "asset", "sales", "paid", "refunds", "refunded", "net")
_NAMES = ("service", "network", "asset")
_COUNTS = ("sales", "refunds")
_AMOUNTS = ("paid", "refunded", "net")


def day(value: str) -> str:
    from datetime import date

    try:
        return date.fromisoformat(value).isoformat()
    except ValueError:
        raise click.BadParameter(f"{value!r} is not a date; write it as YYYY-MM-DD") from None


def totals_of(items: list[Record]) -> list[Record]:
    """One for each asset: amounts of different assets do not add up."""
    sums: dict[tuple[str, str], Counter[str]] = {}
    for item in items:
        total = sums.setdefault((item["network"], item["asset"]), Counter())
        total.update({name: int(item[name]) for name in _COUNTS + _AMOUNTS})
    return [
        {"network": network, "asset": asset}
        | {name: total[name] if name in _COUNTS else str(total[name]) for name in _COLUMNS[4:]}
        for (network, asset), total in sums.items()
    ]


def _report(report: Record, tokens: list[Record], whole_time: bool) -> list[str]:
    if not report["items"]:
        return ["This node has earned nothing" + (" yet." if whole_time else " on those days.")]
    records = report["items"] + [it | {"day": "total", "service": ""} for it in report["totals"]]
    shown = [it | {n: in_units(it, n, tokens) or it[n] for n in _AMOUNTS} for it in records]
    rows = [[str(it[name]) for name in _COLUMNS] for it in shown]
    headings = [name.upper() for name in _COLUMNS]
    for column in range(_COLUMNS.index("sales"), len(_COLUMNS)):
        width = max(len(row[column]) for row in (headings, *rows))
        for row in (headings, *rows):
            row[column] = row[column].rjust(width)
    return terminal.table(rows, headings)


def _text_cell(name: str) -> str:
    """An apostrophe keeps a spreadsheet from taking it for a formula, a number or a date."""
    # Where the list separator is a semicolon, one of those begins a cell too.
    cell = re.sub(r""";(?=[\s"]*[=+\-@])""", ";'", terminal.escape(name))
    return cell if cell[:1].isalpha() else f"'{cell}"


def _print_csv(report: Record) -> None:
    import csv
    import io

    too_long = any(
        len(it[name].lstrip("-")) > SPREADSHEET_DIGITS
        for it in report["items"] + report["totals"]
        for name in _AMOUNTS
    )
    if too_long:
        terminal.print_note(
            f"Some amounts have over {SPREADSHEET_DIGITS} digits, which a spreadsheet would round.",
            "So every amount is marked as text, with an apostrophe. For the totals, omit --csv.",
        )
    # All or none, because a sum would silently pass over a few cells of text.
    mark = "'" if too_long else ""
    sheet = io.StringIO()
    writer = csv.DictWriter(sheet, _COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for item in report["items"]:
        names = {name: _text_cell(item[name]) for name in _NAMES}
        writer.writerow(item | names | {name: mark + item[name] for name in _AMOUNTS})
    terminal.print_result(sheet.getvalue().encode())


@command("earnings")
@click.option("--since", type=day, metavar="YYYY-MM-DD", help="The first day, in UTC.")
@click.option("--until", type=day, metavar="YYYY-MM-DD", help="The last day, in UTC.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV for a spreadsheet, with no totals.")
def earnings(invocation: Invocation, since: str | None, until: str | None, as_csv: bool) -> None:
    """Report sales and refunds by day and service."""
    if as_csv and invocation.as_json:
        raise click.UsageError("Give only one of --csv and --json.")
    if since and until and since > until:
        raise click.UsageError(f"--since {since} is after --until {until}.")
    days = {name: value for name, value in (("since", since), ("until", until)) if value}
    reply = invocation.daemon.get("/v1/earnings", **days)
    items, tokens = reply["items"], reply.get("tokens", [])
    report = {"items": items, "totals": totals_of(items)}
    if as_csv:
        _print_csv(report)
    else:
        invocation.answer(report, lambda _: _report(report, tokens, whole_time=not days))


COMMANDS = [earnings]
