"""Formats the admin API's values for people."""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tallynode.node.cli.support.terminal import table

if TYPE_CHECKING:
    from tallynode.wire.admin.common import HistoryEntry, PriceView, TokenView, WorkView
    from tallynode.wire.admin.orders import OrderView

_TIME_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def price(first: "PriceView", *alternatives: "PriceView") -> str:
    if first.amount is None:
        return "free"
    return " or ".join(
        f"{view.price or f'{view.amount} {view.asset}'} on {view.network}"
        for view in (first, *alternatives)
    )


def charged(work: "WorkView") -> str | None:
    """Format what a task has cost, or return None if the task is free."""
    if work.amount is None:
        return None
    if work.transfer and work.charged == "0":
        return "nothing (a top-up)" if work.transfer == "top_up" else "nothing (a withdrawal)"
    amount = work.charged_text or f"{work.charged} {work.asset}"
    return f"{amount} (prepaid)" if work.prepaid else amount


def in_tokens(
    amount: str | int, network: str, asset: str, tokens: "Iterable[TokenView]"
) -> str | None:
    """Format an amount as whole tokens, or return None if its asset is not among `tokens`."""
    for token in tokens:
        if (token.network, token.asset) == (network, asset):
            from tallynode.wire.payments import units

            return units.show(int(amount), token.symbol, token.decimals)
    return None


def peer_of(order: "OrderView") -> str:
    """Return the name of an order's provider, or its node id if the provider has no name."""
    return order.peer_name or order.peer


def duration(seconds: float) -> str:
    for unit, size in _TIME_UNITS:
        if seconds >= 2 * size:
            return f"{int(seconds // size)} {unit}"
    return f"{int(seconds)} s"


def timestamp(unix_seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(unix_seconds))


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def section(lines: list[str]) -> list[str]:
    """Put a blank line before the lines, if there are any."""
    return ["", *lines] if lines else []


def history(entries: "Iterable[HistoryEntry]") -> list[str]:
    return section(table((timestamp(entry.at), entry.event) for entry in entries))


def named_node(node_id: str, announced_name: str | None) -> str:
    """Show an announced name only beside its node id, because any node can announce any name."""
    return node_id if announced_name is None else f"{node_id} ({announced_name})"
