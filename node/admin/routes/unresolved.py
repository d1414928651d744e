"""The route that lists the unresolved queues."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from tallynode.config.model import Config
from tallynode.journal.admissions import Admission
from tallynode.journal.database import Db
from tallynode.journal.orders import Order
from tallynode.journal.queues import ORDERS, TASKS
from tallynode.journal.values import Owner
from tallynode.journal.writer import Journal
from tallynode.node.admin.http.routing import Route, Routes
from tallynode.node.admin.params import filtered_page, owner_named
from tallynode.node.admin.views import without_text
from tallynode.node.recovery.balances import balance_entries
from tallynode.node.recovery.unresolved import order_entry, payout_entries, task_entry
from tallynode.wire.admin.unresolved import UNRESOLVED, UnresolvedFilter, UnresolvedQueues


def _read_page(
    db: Db, wanted: UnresolvedFilter, config: Config, now: int, *, with_text: bool
) -> UnresolvedQueues:
    party = None if wanted.peer is None else owner_named(config, wanted.peer)

    def is_wanted_task(task: Admission) -> bool:
        if wanted.service not in (None, task.service) or party not in (None, task.owner):
            return False
        return wanted.reason is None or wanted.reason == task_entry(task, now).reason

    def is_wanted_order(order: Order) -> bool:
        provider = Owner.peer(order.provider)
        if wanted.service not in (None, order.brief.service) or party not in (None, provider):
            return False
        return wanted.reason is None or wanted.reason == order_entry(order, now).reason

    queue, _, position = wanted.after.partition(":")
    page, after = UnresolvedQueues([], []), int(position)
    if queue == "tasks":
        sold, last = filtered_page(
            partial(TASKS.page, db, now), is_wanted_task, after, wanted.limit
        )
        page.tasks = [
            task_entry(task if with_text else replace(task, log=""), now, config.assets)
            for task in sold
        ]
        if last is not None:
            return replace(page, next=f"tasks:{last}")
        after = 0
    room = wanted.limit - len(page.tasks)
    bought, last = filtered_page(partial(ORDERS.page, db, now), is_wanted_order, after, room)
    entries = (order_entry(order, now, config.assets) for order in bought)
    page.orders = list(entries if with_text else map(without_text, entries))
    if last is not None:
        return replace(page, next=f"orders:{last}")
    if (wanted.service, wanted.peer, wanted.reason) == (None, None, None):
        page.payouts = payout_entries(db, now, config.assets)
    if wanted.service is None:
        page.balances = tuple(
            entry
            for entry in balance_entries(db, now, config.assets)
            if party in (None, Owner.peer(int(entry.peer)))
            and wanted.reason in (None, entry.reason)
        )
    return page


def routes(config: Callable[[], Config], journal: Journal, now_ns: Callable[[], int]) -> Routes:
    async def page(wanted: UnresolvedFilter, *, with_text: bool = True) -> UnresolvedQueues:
        return journal.read(
            lambda db: _read_page(db, wanted, config(), now_ns(), with_text=with_text)
        )

    return [Route(UNRESOLVED, page, read_only_handler=partial(page, with_text=False))]
