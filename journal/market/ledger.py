"""SQL for profiles, their balances, and the transfers that those follow from."""

from collections.abc import Iterator
from sqlite3 import Connection
from typing import Any

from attrs import frozen

from tallynode.journal.admissions import Admission
from tallynode.journal.market.records import OUTSIDE, Account, Profile, Transfer
from tallynode.journal.values import Owner

TABLES = """
CREATE TABLE profile (
    name TEXT PRIMARY KEY,
    owner_kind TEXT NOT NULL,
    owner_id BLOB NOT NULL,
    available TEXT NOT NULL CHECK (available NOT LIKE '-%'),
    held TEXT NOT NULL CHECK (held NOT LIKE '-%')
) WITHOUT ROWID;
CREATE INDEX profile_owner ON profile (owner_kind, owner_id, name);

CREATE TABLE transfer (
    id INTEGER PRIMARY KEY,
    at INTEGER NOT NULL,
    kind TEXT NOT NULL,
    reference TEXT NOT NULL,
    source TEXT REFERENCES profile,
    source_pot TEXT NOT NULL,
    target TEXT REFERENCES profile,
    target_pot TEXT NOT NULL,
    amount TEXT NOT NULL CHECK (amount GLOB '[1-9]*'),
    UNIQUE (reference, kind)
);
CREATE INDEX transfer_source ON transfer (source, id);
CREATE INDEX transfer_target ON transfer (target, id);
CREATE INDEX transfer_payout ON transfer (id) WHERE kind = 'withdrawal';
CREATE TRIGGER transfer_is_kept BEFORE DELETE ON transfer
BEGIN SELECT RAISE(ABORT, 'the ledger only grows'); END;
CREATE TRIGGER transfer_is_fixed BEFORE UPDATE ON transfer
BEGIN SELECT RAISE(ABORT, 'the ledger only grows'); END;
"""


class Overdrawn(Exception):
    def __init__(self, account: Account, balance: int, amount: int) -> None:
        super().__init__(f"{account.profile} has {balance} {account.pot}, and needs {amount}")
        self.account = account


@frozen
class Booking:
    number: int
    at: int
    transfer: Transfer


def _profiles(db: Connection, condition: str, *values: object) -> list[Profile]:
    rows = db.execute(f"SELECT * FROM profile WHERE {condition}", values).fetchall()
    return [Profile(name, Owner(kind, id_), int(a), int(h)) for name, kind, id_, a, h in rows]


def profile(db: Connection, name: str) -> Profile | None:
    return next(iter(_profiles(db, "name = ?", name)), None)


def profiles(db: Connection, owner: Owner | None, after: str, limit: int) -> list[Profile]:
    """By name. Those of one owner, or everybody's."""
    page = "name > ? ORDER BY name LIMIT ?"
    if owner is None:
        return _profiles(db, page, after, limit)
    return _profiles(
        db, f"owner_kind = ? AND owner_id = ? AND {page}", owner.kind, owner.id, after, limit
    )


def add_profile(db: Connection, name: str, owner: Owner) -> None:
    db.execute("INSERT INTO profile VALUES (?, ?, ?, '0', '0')", (name, owner.kind, owner.id))


def book(db: Connection, transfer: Transfer, now: int) -> None:
    """Raises Overdrawn. A transfer of nothing, as for unpaid work, leaves no trace."""
    if transfer.amount == 0:
        return
    source, target = transfer.source, transfer.target
    for account, change in ((source, -transfer.amount), (target, transfer.amount)):
        if account.profile is None:
            continue
        where = "WHERE name = ?"
        [(text,)] = db.execute(f"SELECT {account.pot} FROM profile {where}", (account.profile,))
        if (balance := int(text) + change) < 0:
            raise Overdrawn(account, int(text), transfer.amount)
        db.execute(f"UPDATE profile SET {account.pot} = ? {where}", (str(balance), account.profile))
    db.execute(
        "INSERT INTO transfer VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)",
        (
            *(now, transfer.kind, transfer.reference),
            *(source.profile, source.pot, target.profile, target.pot, str(transfer.amount)),
        ),
    )


def _booking(row: tuple[Any, ...]) -> Booking:
    number, at, kind, reference, source, source_pot, target, target_pot, amount = row
    accounts = Account(source, source_pot), Account(target, target_pot)
    return Booking(number, at, Transfer(kind, reference, *accounts, int(amount)))


def statement(db: Connection, name: str, before: int, limit: int) -> list[Booking]:
    """Newest first."""
    side = (
        "SELECT * FROM (SELECT * FROM transfer WHERE {} = ?1 AND id < ?2 ORDER BY id DESC LIMIT ?3)"
    )
    query = f"{side.format('source')} UNION {side.format('target')} ORDER BY id DESC LIMIT ?3"
    return [_booking(row) for row in db.execute(query, (name, before, limit)).fetchall()]


def payouts(db: Connection, before: int, limit: int) -> list[Booking]:
    """Newest first."""
    query = "SELECT * FROM transfer WHERE kind = 'withdrawal' AND id < ? ORDER BY id DESC LIMIT ?"
    return [_booking(row) for row in db.execute(query, (before, limit)).fetchall()]


def funding_of(it: Admission) -> Transfer:
    """The credit that a funding task's payment buys."""
    if it.payment is None or it.brief is None:
        raise LookupError(f"task {it.task_id!r} has no payment to credit")
    to = Account(it.brief.prompt, "available")
    return Transfer("funding", it.payment.quote_id, OUTSIDE, to, it.payment.price.units)


def has_bookings(db: Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM transfer LIMIT 1").fetchall())


def bookings(db: Connection) -> Iterator[Booking]:
    return map(_booking, db.execute("SELECT * FROM transfer ORDER BY id"))
