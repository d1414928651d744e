"""Daily totals of what this node has earned, kept so that a report need not read every sale."""

from sqlite3 import Connection
from typing import Literal

from attrs import frozen

from tallynode.journal.values import Money, day_of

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
    """The totals of one UTC day, for one service and asset.

    A payment counts on the day when it was received, and a refund on the day when it was sent.
    """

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


def add(
    db: Connection, kind: Literal["sale", "refund"], at: int, service: str, price: Money
) -> None:
    """Add one sale or one refund to the totals of the day on which it happened."""
    count, total = ("sales", "paid") if kind == "sale" else ("refunds", "refunded")
    key = day_of(at), service, price.network, price.asset
    where = "WHERE day = ? AND service = ? AND network = ? AND asset = ?"
    db.execute("INSERT OR IGNORE INTO earning VALUES (?, ?, ?, ?, 0, '0', 0, '0')", key)
    # Amounts can exceed SQLite's 64-bit integers, so they are stored as text and added here.
    [(so_far,)] = db.execute(f"SELECT {total} FROM earning {where}", key)
    db.execute(
        f"UPDATE earning SET {count} = {count} + 1, {total} = ? {where}",
        (str(int(so_far) + price.units), *key),
    )
