"""Values of the admin API, in words."""

import time
from collections.abc import Iterable
from typing import Any

from tallynode.node.cli.terminal import table

Record = dict[str, Any]

_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def price(record: Record) -> str:
    if record["amount"] is None:
        return "free"
    prices = (record, *record.get("other_prices", ()))
    return " or ".join(f"{it.get('price') or _atomic(it)} on {it['network']}" for it in prices)


def _atomic(record: Record) -> str:
    return f"{record['amount']} {record['asset']}"


def in_units(record: Record, name: str, tokens: Iterable[Record]) -> str | None:
    """One of a record's amounts, if its asset is among the `tokens` of the reply."""
    for token in tokens:
        if (token["network"], token["asset"]) == (record["network"], record["asset"]):
            from tallynode.wire.payments import units

            return units.show(int(record[name]), token["symbol"], token["decimals"])
    return None


def peer_of(order: Record) -> str:
    return str(order["peer_name"] or order["peer"])


def duration(seconds: float) -> str:
    for unit, size in _UNITS:
        if seconds >= 2 * size:
            return f"{int(seconds // size)} {unit}"
    return f"{int(seconds)} s"


def moment(unix_seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(unix_seconds))


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def section(lines: list[str]) -> list[str]:
    return ["", *lines] if lines else []


def history(record: Record) -> list[str]:
    return section(table((moment(entry["at"]), entry["event"]) for entry in record["history"]))
