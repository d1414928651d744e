"""The current values that both `status` and the metrics report.

Reading them takes the same time however much history the journal holds.
"""

from attrs import Factory, define

from tallynode.config.model import Config, SpendLimit
from tallynode.journal import admissions, artifacts, orders, prepaid
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import LOCAL, SECOND, Money, day_of
from tallynode.journal.writer import Journal
from tallynode.node.market import payouts
from tallynode.node.recovery.queues import QueueWatcher, Size

_EMPTY = Size(0, None)


@define(kw_only=True)
class Gauges:
    """The values at one moment. Those with a default keep it if the journal cannot be read."""

    now: int
    journal_error: str | None
    unresolved_tasks: Size
    unresolved_orders: Size
    in_flight: dict[str, int] = Factory(dict)
    spent_today: dict[SpendLimit, int] = Factory(dict)
    awaiting_approval: int = 0
    artifact_bytes: int = 0
    unresolved_payouts: Size = _EMPTY
    unresolved_balances: Size = _EMPTY
    # The sums of the prepaid balances, by this node's side, network and asset.
    prepaid: dict[tuple[str, str, str], int] = Factory(dict)


def _size(since: list[int], now: int) -> Size:
    return Size(len(since), max(0, now - min(since)) // SECOND if since else None)


def read_gauges(config: Config, journal: Journal, queues: QueueWatcher, now: int) -> Gauges:
    gauges = Gauges(
        now=now,
        journal_error=journal.failure,
        unresolved_tasks=queues.tasks.size(now),
        unresolved_orders=queues.orders.size(now),
    )

    def read(db: Db) -> None:
        gauges.artifact_bytes = artifacts.usage(db).bytes
        # `slot_usage` also counts the slots of one owner. Only its total is used, so any owner
        # will do.
        gauges.in_flight = {
            service: admissions.slot_usage(db, service, LOCAL, now).held
            for service in dict.fromkeys(service.id for service in config.services)
        }
        gauges.spent_today = {
            limit: orders.spent(db, day_of(now), Money(limit.network, limit.asset, "0"))
            for limit in config.spend
        }
        gauges.awaiting_approval = orders.awaiting_approval(db)
        gauges.unresolved_payouts = _size([each.asked_at for each in payouts.overdue(db, now)], now)
        since = [account.unresolved_since or now for account in prepaid.unresolved(db)]
        gauges.unresolved_balances = _size(since, now)
        bought = {(limit.network, limit.asset) for limit in config.spend}
        sold = {(price.network, price.asset) for each in config.services for price in each.prices}
        for asset in sorted(bought):
            gauges.prepaid["buyer", *asset] = prepaid.total(db, "requester", *asset) or 0
        for asset in sorted(sold):
            gauges.prepaid["seller", *asset] = prepaid.total(db, "provider", *asset) or 0

    try:
        journal.read(read)
    except JournalUnavailable as error:
        gauges.journal_error = gauges.journal_error or str(error)
    return gauges
