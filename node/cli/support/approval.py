"""Approves a market task or an order, and asks first if the other side has changed the price."""

from collections.abc import Callable
from typing import TypeVar

from tallynode.client.failure import Failure
from tallynode.node.cli.support import terminal
from tallynode.node.cli.support.invocation import Invocation
from tallynode.wire.admin.common import PRICE_CHANGED

T = TypeVar("T")


def approve_or_ask(
    invocation: Invocation,
    approve: Callable[[str | None], T],
    stated_price: str | None,
    current_price: Callable[[], tuple[str, str]],
) -> T:
    """Call `approve` with the price that the user stated, or else with one that the user confirms.

    `current_price` returns the price in atomic units, and the same price as people should read it.
    """
    try:
        return approve(stated_price)
    except Failure as failure:
        if failure.code != PRICE_CHANGED or stated_price is not None:
            raise
        price, shown = current_price()
        can_ask = terminal.can_ask() and not invocation.as_json
        if not (can_ask and terminal.confirm(f"The price has changed to {shown}. Approve it?")):
            failure.detail += f"\nTo agree, add --price {terminal.escape(price)}"
            raise
    return approve(price)
