"""What status and metrics both ask of the journal. None of it grows with history."""

from attrs import frozen

from tallynode.config.model import SpendLimit
from tallynode.journal import admissions, artifacts, orders
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import Money, Owner, day_of
from tallynode.node.daemon import Node
from tallynode.node.market import payouts
from tallynode.node.recovery.queues import Size

_ANYONE = Owner("local", b"")


@frozen(kw_only=True)
class Readings:
    now: int
    journal_error: str | None
    sold: Size
    bought: Size
    # These are empty while the journal cannot be read.
    in_flight: dict[str, int]
    spent_today: dict[SpendLimit, int]
    awaiting_approval: int
    artifact_bytes: int
    payouts_overdue: int


def take_readings(node: Node) -> Readings:
    now, config, error = node.world.now_ns(), node.config, node.journal.failure

    def read(db: Db) -> tuple[dict[str, int], dict[SpendLimit, int]]:
        services = dict.fromkeys(it.id for it in config.services)
        return (
            {name: admissions.slot_usage(db, name, _ANYONE, now).held for name in services},
            {
                it: orders.spent(db, day_of(now), Money(it.network, it.asset, "0"))
                for it in config.spend
            },
        )

    stored = 0
    try:
        stored = node.journal.read(artifacts.usage).bytes
        in_flight, spent_today = node.journal.read(read)
        awaiting = node.journal.read(orders.awaiting_approval)
        overdue = len(node.journal.read(lambda db: payouts.overdue(db, now)))
    except JournalUnavailable as cause:
        overdue = 0
        in_flight, spent_today, awaiting, error = {}, {}, 0, error or str(cause)
    return Readings(
        now=now,
        journal_error=error,
        sold=node.queues.tasks.size(now),
        bought=node.queues.orders.size(now),
        in_flight=in_flight,
        spent_today=spent_today,
        awaiting_approval=awaiting,
        artifact_bytes=stored,
        payouts_overdue=overdue,
    )
