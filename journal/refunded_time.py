"""How much running time each service has refunded lately, in all and to each owner.

`node/provider/refund_limit.py` decides what these balances mean. A balance of zero has no row.
"""

from sqlite3 import Connection

from attrs import frozen

from tallynode.journal.values import Owner

FORMAT_4 = """
CREATE TABLE refunded_time (
    service TEXT NOT NULL,
    owner_kind TEXT NOT NULL,
    owner_id BLOB NOT NULL,
    secs REAL NOT NULL,
    updated_at INTEGER NOT NULL,
    PRIMARY KEY (service, owner_kind, owner_id)
) WITHOUT ROWID;
"""

_KEY = "service = ? AND owner_kind = ? AND owner_id = ?"


@frozen
class Balance:
    """The seconds of refunded running time that still counted at `updated_at`."""

    secs: float
    updated_at: int


def _key(service: str, owner: Owner | None) -> tuple[str, str, bytes]:
    return (service, owner.kind, owner.id) if owner else (service, "", b"")


def get(db: Connection, service: str, owner: Owner | None) -> Balance | None:
    """Return one owner's balance, or the balance of the whole service if `owner` is None."""
    query = f"SELECT secs, updated_at FROM refunded_time WHERE {_KEY}"
    rows = db.execute(query, _key(service, owner)).fetchall()
    return Balance(*rows[0]) if rows else None


def save(db: Connection, service: str, owner: Owner | None, balance: Balance) -> None:
    key = _key(service, owner)
    if balance.secs > 0:
        query = "INSERT OR REPLACE INTO refunded_time VALUES (?, ?, ?, ?, ?)"
        db.execute(query, (*key, balance.secs, balance.updated_at))
    else:
        db.execute(f"DELETE FROM refunded_time WHERE {_KEY}", key)
