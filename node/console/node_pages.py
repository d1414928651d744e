"""The operator's pages about the node itself: prepaid tasks, earnings and the unresolved queues."""

import re

from msgspec.structs import replace

from tallynode.journal import admissions, earnings
from tallynode.journal.queues import ORDERS, TASKS
from tallynode.journal.values import day_of
from tallynode.node.admin.views import task_view
from tallynode.node.console.chart import charts
from tallynode.node.console.context import Page, PageData, PageRequest
from tallynode.node.market.context import page_bounds, paged
from tallynode.node.market.payouts import overdue
from tallynode.node.recovery import unresolved
from tallynode.node.support.errors import Refused

PERIODS = ("7", "30", "90", "365")  # In days.
MAX_QUEUE_SHOWN = 200


def layout_data(request: PageRequest) -> PageData:
    return {"node_name": request.backend.config().name}


async def _prepaid(request: PageRequest) -> PageData:
    after = request.query.get("after")
    if after is not None and not re.fullmatch("[0-9]{1,18}", after):
        raise Refused("bad_request", "`after` must be a number")
    bounds = page_bounds(None if after is None else int(after))
    rows = request.backend.provider.store.read(lambda db: admissions.newest(db, *bounds))
    found, cursor = paged(rows)
    sold = [
        replace(task_view(request.backend.config(), admission), result_ref=None)
        for admission in found
    ]
    return {"sold": sold, "next": cursor}


async def _earnings(request: PageRequest) -> PageData:
    if (period := request.query.get("days", "30")) not in PERIODS:
        raise Refused("bad_request", f"`days` is one of {', '.join(PERIODS)}")
    today = day_of(request.backend.now_ns())
    days = range(today + 1 - int(period), today + 1)
    rows = request.backend.provider.store.read(lambda db: earnings.between(db, days[0], today))
    return {"charts": charts(rows, days), "period": period, "periods": PERIODS}


async def _unresolved(request: PageRequest) -> PageData:
    now = request.backend.now_ns()
    read = request.backend.provider.store.read
    sold = read(lambda db: TASKS.page(db, now, 0, MAX_QUEUE_SHOWN))
    bought = read(lambda db: ORDERS.page(db, now, 0, MAX_QUEUE_SHOWN))
    task_count, order_count = read(lambda db: (TASKS.count(db, now), ORDERS.count(db, now)))
    assets = request.backend.config().assets
    # Each entry shows a time instead of an age, because an age would change the page every second.
    tasks = [
        (replace(unresolved.task_entry(admission, now, assets), age_secs=0), admission.updated_at)
        for _, admission in sold
    ]
    purchases = [
        (replace(unresolved.order_entry(order, now, assets), age_secs=0), order.updated_at)
        for _, order in bought
    ]
    queues: list[object] = [("Tasks sold", tasks, task_count), ("Orders", purchases, order_count)]
    if owed := request.backend.provider.store.read(lambda db: overdue(db, now)):
        payouts = [
            (replace(unresolved.payout_entry(payout, now, assets), age_secs=0), payout.asked_at)
            for payout in owed[:MAX_QUEUE_SHOWN]
        ]
        queues.append(("Payouts", payouts, len(owed)))
    return {"queues": queues}


PAGES = (
    Page("/prepaid", "prepaid.html", _prepaid, for_operator=True),
    Page("/overview", "earnings.html", _earnings, for_operator=True),
    Page("/unresolved", "unresolved.html", _unresolved, for_operator=True),
)
