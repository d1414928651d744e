"""The tables, as the steps that lead from an empty file to today's format."""

import sqlite3
from contextlib import closing

from tallynode.journal import artifacts, choices, conversations, orders, payouts, peer_tables
from tallynode.journal.market import tables as market

APPLICATION_ID = 0x74616C79  # "taly"

# Node ids are 8-byte blobs and amounts decimal text: both overflow SQLite's integers. Times are
# Unix nanoseconds. Partial indexes hold only unfinished rows, so history does not slow them.
_FORMAT_1 = """
CREATE TABLE meta (name TEXT PRIMARY KEY, value NOT NULL) WITHOUT ROWID;

CREATE TABLE admission (
    id INTEGER PRIMARY KEY,
    owner_kind TEXT NOT NULL,
    owner_id BLOB NOT NULL,
    task_id TEXT NOT NULL,
    service TEXT NOT NULL,
    price TEXT,
    entity BLOB,
    entity_proof TEXT,
    phase TEXT NOT NULL,
    purchase_hash TEXT,
    holds_until INTEGER,
    due_at INTEGER,
    queue_from INTEGER,
    body BLOB NOT NULL,
    UNIQUE (owner_kind, owner_id, task_id)
);
CREATE UNIQUE INDEX admission_purchase ON admission (purchase_hash)
    WHERE purchase_hash IS NOT NULL;
CREATE INDEX admission_slot ON admission (service, holds_until, phase, owner_kind, owner_id)
    WHERE holds_until IS NOT NULL;
CREATE INDEX admission_due ON admission (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX admission_queue ON admission (queue_from) WHERE queue_from IS NOT NULL;

CREATE TABLE payment (
    admission INTEGER PRIMARY KEY REFERENCES admission,
    quote_id TEXT NOT NULL UNIQUE,
    replay_key TEXT UNIQUE,
    network TEXT NOT NULL,
    asset TEXT NOT NULL,
    amount TEXT NOT NULL,
    paid_at INTEGER NOT NULL,
    state TEXT NOT NULL,
    note_for BLOB,
    body BLOB NOT NULL
);
CREATE INDEX payment_note ON payment (note_for) WHERE note_for IS NOT NULL;
CREATE TRIGGER payment_is_kept BEFORE DELETE ON payment WHEN old.state != 'settling'
BEGIN SELECT RAISE(ABORT, 'a settled payment is never deleted'); END;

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

CREATE TABLE launch (
    admission INTEGER PRIMARY KEY REFERENCES admission,
    launched_at INTEGER NOT NULL
);
CREATE TRIGGER launch_is_paid BEFORE INSERT ON launch
WHEN (SELECT price FROM admission WHERE id = new.admission) IS NOT NULL AND NOT EXISTS (
    SELECT 1 FROM payment JOIN admission ON id = admission
    WHERE id = new.admission AND state = 'settled' AND amount = price
)
BEGIN SELECT RAISE(ABORT, 'a priced task is launched only once its price is settled'); END;
CREATE TRIGGER launch_is_kept BEFORE DELETE ON launch
BEGIN SELECT RAISE(ABORT, 'the launch ledger only grows'); END;
CREATE TRIGGER launch_is_fixed BEFORE UPDATE ON launch
BEGIN SELECT RAISE(ABORT, 'the launch ledger only grows'); END;

CREATE TABLE output (admission INTEGER PRIMARY KEY REFERENCES admission, data BLOB NOT NULL);

CREATE TABLE purchase (
    id INTEGER PRIMARY KEY,
    provider BLOB NOT NULL,
    task_id TEXT NOT NULL,
    phase TEXT NOT NULL,
    unfinished INTEGER NOT NULL,
    queue_from INTEGER,
    body BLOB NOT NULL,
    UNIQUE (provider, task_id)
);
CREATE INDEX purchase_unfinished ON purchase (id) WHERE unfinished;
CREATE INDEX purchase_queue ON purchase (queue_from) WHERE queue_from IS NOT NULL;

CREATE TABLE spend (
    day INTEGER NOT NULL,
    network TEXT NOT NULL,
    asset TEXT NOT NULL,
    total TEXT NOT NULL CHECK (total NOT LIKE '-%'),
    carried TEXT NOT NULL DEFAULT '0',
    PRIMARY KEY (day, network, asset)
) WITHOUT ROWID;
"""

_FORMAT_3: tuple[str, ...] = (
    peer_tables.TABLES,
    choices.TABLES,
    orders.TABLES,
    payouts.TABLES,
    conversations.TABLES,
    artifacts.TABLES,
)

# A released step is never edited. A change of format is one more step.
_STEPS = (_FORMAT_1, market.TABLES, "".join(_FORMAT_3))
FORMAT = len(_STEPS)


def format_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def migrate(db: sqlite3.Connection, target: int = FORMAT) -> None:
    """Bring a database up to `target`, each step whole or not at all."""
    for done in range(format_of(db), target):
        db.executescript(
            f"BEGIN IMMEDIATE; {_STEPS[done]}"
            f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {done + 1}; COMMIT;"
        )


def _definitions(db: sqlite3.Connection) -> set[tuple[str, str]]:
    return set(db.execute("SELECT name, sql FROM sqlite_master WHERE sql IS NOT NULL"))


def missing_parts(db: sqlite3.Connection) -> list[str]:
    """The tables, indexes and triggers of its format that this database lacks or has altered."""
    with closing(sqlite3.connect(":memory:")) as model:
        migrate(model, format_of(db))
        return sorted(name for name, _ in _definitions(model) - _definitions(db))
