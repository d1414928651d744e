"""Profiles, their balances, and the ledger of transfers from which the balances follow."""

from collections.abc import Iterator
from sqlite3 import Connection
from typing import Any, Literal

from msgspec import Struct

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

# A profile's balances after each transfer, so that any page of a statement can show them.
FORMAT_4 = """
CREATE TABLE running_balance (
    profile TEXT NOT NULL,
    transfer INTEGER NOT NULL,
    available TEXT NOT NULL,
    held TEXT NOT NULL,
    PRIMARY KEY (profile, transfer)
) WITHOUT ROWID;
INSERT INTO running_balance SELECT DISTINCT profile, id,
    amount_sum(CASE pot WHEN 'available' THEN change ELSE '0' END) OVER earlier,
    amount_sum(CASE pot WHEN 'held' THEN change ELSE '0' END) OVER earlier
    FROM (
        SELECT source AS profile, id, source_pot AS pot, '-' || amount AS change FROM transfer
        UNION ALL SELECT target, id, target_pot, amount FROM transfer
    ) WHERE profile IS NOT NULL WINDOW earlier AS (PARTITION BY profile ORDER BY id);
"""


class Profile(Struct, frozen=True):
    """A name under which an owner trades at the market, with its two balances."""

    name: str
    owner: Owner
    available: int = 0
    held: int = 0  # Reserved for tasks in progress, and no longer the profile's to spend.


class Account(Struct, frozen=True):
    """One of the two balances of a profile, or the account `OUTSIDE`."""

    profile: str | None
    kind: Literal["available", "held", "outside"]  # The `transfer` table calls this the pot.


# Deposits come from this account and withdrawals go to it, so only its balance can be negative.
OUTSIDE = Account(None, "outside")


class Transfer(Struct, frozen=True):
    """A debit and the equal credit, stored in one row so that the ledger always sums to zero."""

    kind: Literal["deposit", "funding", "withdrawal", "reversal", "hold", "payment", "release"]
    reference: str  # A kind and a reference are unique together, so nothing is recorded twice.
    source: Account
    target: Account
    amount: int


class LedgerEntry(Struct, frozen=True):
    """A recorded transfer, with its position in the ledger and its time."""

    number: int
    at: int
    transfer: Transfer


class Overdrawn(Exception):
    """A transfer would make a profile's balance negative."""

    def __init__(self, account: Account, balance: int, amount: int) -> None:
        super().__init__(f"{account.profile} has {balance} {account.kind}, and needs {amount}")
        self.account = account


def _profiles(db: Connection, condition: str, *values: object) -> list[Profile]:
    rows = db.execute(f"SELECT * FROM profile WHERE {condition}", values).fetchall()
    return [
        Profile(name, Owner(owner_kind, owner_id), int(available), int(held))
        for name, owner_kind, owner_id, available, held in rows
    ]


def profile(db: Connection, name: str) -> Profile | None:
    return next(iter(_profiles(db, "name = ?", name)), None)


def profiles(db: Connection, owner: Owner | None, after: str, limit: int) -> list[Profile]:
    """Return the profiles of one owner, or of all owners if `owner` is None, in order of name."""
    page = "name > ? ORDER BY name LIMIT ?"
    if owner is None:
        return _profiles(db, page, after, limit)
    return _profiles(
        db, f"owner_kind = ? AND owner_id = ? AND {page}", owner.kind, owner.id, after, limit
    )


def add_profile(db: Connection, name: str, owner: Owner) -> None:
    db.execute("INSERT INTO profile VALUES (?, ?, ?, '0', '0')", (name, owner.kind, owner.id))


def record(db: Connection, transfer: Transfer, now: int) -> None:
    """Add a transfer to the ledger and update both balances, or raise Overdrawn.

    A transfer of zero, such as the hold for unpaid work, is not recorded.
    """
    if transfer.amount == 0:
        return
    source, target = transfer.source, transfer.target
    for account, change in ((source, -transfer.amount), (target, transfer.amount)):
        if account.profile is None:
            continue
        column, name = account.kind, account.profile
        [(text,)] = db.execute(f"SELECT {column} FROM profile WHERE name = ?", (name,))
        if (balance := int(text) + change) < 0:
            raise Overdrawn(account, int(text), transfer.amount)
        db.execute(f"UPDATE profile SET {column} = ? WHERE name = ?", (str(balance), name))
    added = db.execute(
        "INSERT INTO transfer VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)",
        (
            *(now, transfer.kind, transfer.reference),
            *(source.profile, source.kind, target.profile, target.kind, str(transfer.amount)),
        ),
    )
    db.execute(
        "INSERT INTO running_balance"
        " SELECT name, ?, available, held FROM profile WHERE name IN (?, ?)",
        (added.lastrowid, source.profile, target.profile),
    )


def balances_after(db: Connection, name: str, entry: int) -> tuple[int, int] | None:
    """Return a profile's available and held balances after one of its ledger entries."""
    query = "SELECT available, held FROM running_balance WHERE profile = ? AND transfer = ?"
    rows = db.execute(query, (name, entry)).fetchall()
    return (int(rows[0][0]), int(rows[0][1])) if rows else None


def _entry(row: tuple[Any, ...]) -> LedgerEntry:
    number, at, kind, reference, source, source_kind, target, target_kind, amount = row
    accounts = Account(source, source_kind), Account(target, target_kind)
    return LedgerEntry(number, at, Transfer(kind, reference, *accounts, int(amount)))


def statement(db: Connection, name: str, before: int, limit: int) -> list[LedgerEntry]:
    """Return the entries that involve one profile, newest first."""
    side = (
        "SELECT * FROM (SELECT * FROM transfer WHERE {} = ?1 AND id < ?2 ORDER BY id DESC LIMIT ?3)"
    )
    query = f"{side.format('source')} UNION {side.format('target')} ORDER BY id DESC LIMIT ?3"
    return [_entry(row) for row in db.execute(query, (name, before, limit)).fetchall()]


def withdrawals(db: Connection, before: int, limit: int) -> list[LedgerEntry]:
    """Return the withdrawals of all profiles, newest first."""
    query = "SELECT * FROM transfer WHERE kind = 'withdrawal' AND id < ? ORDER BY id DESC LIMIT ?"
    return [_entry(row) for row in db.execute(query, (before, limit)).fetchall()]


def total_balance(db: Connection) -> int:
    """Return the sum of every profile's available and held balance."""
    rows = db.execute("SELECT available, held FROM profile WHERE available != '0' OR held != '0'")
    return sum(int(available) + int(held) for available, held in rows)


def has_entries(db: Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM transfer LIMIT 1").fetchall())


def entries(db: Connection) -> Iterator[LedgerEntry]:
    return map(_entry, db.execute("SELECT * FROM transfer ORDER BY id"))
