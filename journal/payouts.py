"""Records of real money: transactions already credited, the refund budget and market payouts."""

from collections.abc import Iterator
from sqlite3 import Connection
from typing import Literal

from msgspec import Struct

from tallynode.journal.values import Money, Tracking
from tallynode.wire.msgpack_codec import dump, load

TABLES = """
CREATE TABLE credited (
    network TEXT NOT NULL,
    transaction_id TEXT NOT NULL,
    PRIMARY KEY (network, transaction_id)
) WITHOUT ROWID;

CREATE TABLE refund_budget (
    day INTEGER NOT NULL,
    network TEXT NOT NULL,
    asset TEXT NOT NULL,
    drawn TEXT NOT NULL,
    PRIMARY KEY (day, network, asset)
) WITHOUT ROWID;

CREATE TABLE payout (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    owed INTEGER NOT NULL,
    body BLOB NOT NULL
);
CREATE INDEX payout_owed ON payout (number) WHERE owed;
CREATE TRIGGER payout_is_kept BEFORE DELETE ON payout
BEGIN SELECT RAISE(ABORT, 'a payout is never deleted'); END;
"""


class Payout(Struct, frozen=True, kw_only=True):
    """A withdrawal from a market in a real token."""

    id: str  # The reference of the withdrawal in the market's ledger.
    profile: str
    to: str
    money: Money
    asked_at: int
    wallet: str | None = None  # The sending wallet, which is recorded before anything is signed.
    transaction: str | None = None
    doubt: str | None = None  # Why the last attempt left the payout undecided.
    tracking: Tracking | None = None
    stuck: bool = False  # Waiting is unlikely to help, so the payout is in the unresolved queue.
    refusal: str | None = None  # The code with which the facilitator refused the payout for good.
    cancel_asked: bool = False
    stopped_at: int | None = None  # No authorization for the payout is signed after this time.
    # How the payout ended with no transaction. A payout to the market's own wallet is only booked.
    ended: Literal["booked", "cancelled"] | None = None

    @property
    def is_owed(self) -> bool:
        return self.transaction is None and self.ended is None


def credit(db: Connection, network: str, transaction: str) -> bool:
    """Record that a transaction has paid for a quote. Return False if it already had."""
    insert = "INSERT OR IGNORE INTO credited VALUES (?, ?)"
    return db.execute(insert, (network, transaction.lower())).rowcount == 1


def draw_refund(db: Connection, day: int, money: Money, budget: int) -> bool:
    """Count a refund against the day's budget. Return False, counting nothing, if it is over."""
    key = day, money.network, money.asset
    query = "SELECT drawn FROM refund_budget WHERE day = ? AND network = ? AND asset = ?"
    drawn = money.units + sum(int(text) for (text,) in db.execute(query, key))
    if drawn <= budget:
        db.execute("INSERT OR REPLACE INTO refund_budget VALUES (?, ?, ?, ?)", (*key, str(drawn)))
    return drawn <= budget


def save_payout(db: Connection, record: Payout) -> None:
    db.execute(
        "INSERT INTO payout VALUES (NULL, ?, ?, ?)"
        " ON CONFLICT (id) DO UPDATE SET owed = excluded.owed, body = excluded.body",
        (record.id, record.is_owed, dump(record)),
    )


def _payouts(db: Connection, condition: str, *values: object) -> Iterator[Payout]:
    rows = db.execute(f"SELECT body FROM payout WHERE {condition}", values).fetchall()
    return (load(body, Payout) for (body,) in rows)


def payout(db: Connection, payout_id: str) -> Payout | None:
    return next(_payouts(db, "id = ?", payout_id), None)


def owed_payouts(db: Connection) -> list[Payout]:
    return list(_payouts(db, "owed ORDER BY number"))


def all_payouts(db: Connection) -> Iterator[Payout]:
    return _payouts(db, "TRUE")
