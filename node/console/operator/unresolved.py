"""The page of the sales, purchases, payouts and balances that are not yet accounted for."""

from typing import Any

from tallynode.journal.queues import ORDERS, TASKS
from tallynode.node.console.context import PageData, PageRequest
from tallynode.node.console.operator import entries
from tallynode.node.console.operator.acting import bulk_buttons, buttons_for
from tallynode.node.console.operator.entries import Entry
from tallynode.node.console.operator.explanations import explain
from tallynode.node.console.operator.lists import PAGE_SIZE, cursor, split_page
from tallynode.node.market.payouts import overdue
from tallynode.node.recovery.balances import balance_entries
from tallynode.node.support.errors import Refused


def _page(request: PageRequest, kind: str) -> tuple[list[Entry[Any]], str | None]:
    read, now, after = request.backend.journal.read, request.backend.now_ns(), cursor(request, 0)
    if kind == "sale":
        sales, later = split_page(read(lambda db: TASKS.page(db, now, after, PAGE_SIZE + 1)))
        return [entries.sale_entry(request, sale) for sale in sales], later
    if kind == "purchase":
        orders, later = split_page(read(lambda db: ORDERS.page(db, now, after, PAGE_SIZE + 1)))
        return [entries.purchase_entry(request, order) for order in orders], later
    payouts, later = split_page(list(enumerate(read(lambda db: overdue(db, now)), 1))[after:])
    return [entries.payout_entry(request, payout) for payout in payouts], later


async def read(request: PageRequest) -> PageData:
    """Show the first page of each queue, or with `kind` any page of one queue."""
    gauges = request.backend.read_gauges()
    counts = {
        "sale": gauges.unresolved_tasks.count,
        "purchase": gauges.unresolved_orders.count,
        "payout": gauges.unresolved_payouts.count,
    }
    if (only := request.query.get("kind")) not in (None, *counts):
        raise Refused("bad_request", "there is no such queue")
    queues = []
    for kind in [only] if only else counts:
        listed, later = _page(request, kind)
        if listed:
            cards = [(entry, explain(entry), buttons_for(entry)) for entry in listed]
            queues.append((kind, counts[kind], cards, bulk_buttons(listed), later))
    assets, now = request.backend.config().assets, request.backend.now_ns()
    balances = request.backend.journal.read(lambda db: balance_entries(db, now, assets))
    return {"queues": queues, "balances": () if only else balances[:PAGE_SIZE]}
