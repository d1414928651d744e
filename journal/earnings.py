"""SQL for what was earned: running totals, so that a report does not read every sale."""

from sqlite3 import Connection

from attrs import frozen

from tallynode.journal.sales import Admission
from tallynode.journal.values import day_of

TABLES = """
CREATE TABLE earning (
    day INTEGER NOT NULL,
    service TEXT NOT NULL,
    network TEXT NOT NULL,
    asset TEXT NOT NULL,
    sales INTEGER NOT NULL,
    paid TEXT NOT NULL,
    refunds INTEGER NOT NULL,
    refunded TEXT NOT NULL,
    PRIMARY KEY (day, service, network, asset)
) WITHOUT ROWID;
"""


@frozen
class Earning:
    """A payment counts on the UTC day that it came, and a refund on the day that it went."""

    day: int
    service: str
    network: str
    asset: str
    sales: int
    paid: int
    refunds: int
    refunded: int


def between(db: Connection, first_day: int, last_day: int) -> list[Earning]:
    rows = db.execute("SELECT * FROM earning WHERE day BETWEEN ? AND ?", (first_day, last_day))
    return [
        Earning(day, service, network, asset, sales, int(paid), refunds, int(refunded))
        for day, service, network, asset, sales, paid, refunds, refunded in rows
    ]


def count(db: Connection, old: Admission | None, new: Admission) -> None:
    """Add what this change of an admission has earned or returned."""
    if (payment := new.payment) is None or new.is_funding:
        return
    before = old.payment.state if old and old.payment else None
    price = payment.price
    for happened, at, times, total in (
        (payment.has_settled and before in (None, "settling"), payment.paid_at, "sales", "paid"),
        (payment.state == "refunded" != before, new.updated_at, "refunds", "refunded"),
    ):
        if happened:
            key = day_of(at), new.service, price.network, price.asset
            where = "WHERE day = ? AND service = ? AND network = ? AND asset = ?"
            db.execute("INSERT OR IGNORE INTO earning VALUES (?, ?, ?, ?, 0, '0', 0, '0')", key)
            [(so_far,)] = db.execute(f"SELECT {total} FROM earning {where}", key)
            db.execute(
                f"UPDATE earning SET {times} = {times} + 1, {total} = ? {where}",
                (str(int(so_far) + price.units), *key),
            )
