"""The journal's format, as the steps that lead from an empty file to the current format.

Each subject defines its own tables beside its queries. These conventions hold for all of them:

- A node id is an 8-byte blob and an amount is decimal text, because both can overflow SQLite's
  signed 64-bit integers.
- A time is in Unix nanoseconds.
- A `body` column holds the whole record as msgpack. The other columns repeat the fields that
  queries and triggers need.
- Partial indexes hold only unfinished rows, so that a long history does not slow them down.
"""

import sqlite3
from contextlib import closing
from functools import cache

from tallynode.journal import (
    admissions,
    artifacts,
    choices,
    conversations,
    earnings,
    high_water,
    meta,
    orders,
    payouts,
    peers,
    prepaid,
    provider_records,
    refunded_time,
    set_aside,
    task_budgets,
    task_claims,
)
from tallynode.journal.market import directory, files, ledger, listings, replies, tasks, upgrade

APPLICATION_ID = 0x74616C79  # "taly" in ASCII.

_FORMAT_3 = (
    meta.TABLES,
    admissions.TABLES,
    earnings.TABLES,
    payouts.TABLES,
    orders.TABLES,
    choices.TABLES,
    artifacts.TABLES,
    conversations.TABLES,
    peers.TABLES,
    ledger.TABLES,
    listings.TABLES,
    tasks.TABLES,
    replies.TABLES,
)

# Each subject that changes in format 4 has a `FORMAT_4` beside its `TABLES`.
_FORMAT_4: tuple[str, ...] = (
    # One subject on each line, in the order of `_FORMAT_3`.
    refunded_time.FORMAT_4,
    conversations.FORMAT_4,
    set_aside.FORMAT_4,
    orders.FORMAT_4,
    high_water.FORMAT_4,
    ledger.FORMAT_4,
    listings.FORMAT_4,
    tasks.FORMAT_4,
    directory.FORMAT_4,
    files.FORMAT_4,
    provider_records.FORMAT_4,
    task_budgets.FORMAT_4,
    task_claims.FORMAT_4,
    prepaid.FORMAT_4,
)

# For each format, the SQL that produces it from the format before. The first step starts from an
# empty file; formats 1 and 2 were never released. To change the format, add a step. Never edit a
# released step, not even its spacing: `missing_parts` compares its text with what a journal holds.
_STEPS = {3: "".join(_FORMAT_3), 4: "".join(_FORMAT_4)}
OLDEST_FORMAT = min(_STEPS)
FORMAT = max(_STEPS)


def format_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def migrate(db: sqlite3.Connection, target: int = FORMAT) -> None:
    """Bring an empty database or an older journal up to `target`, one transaction for each step."""
    current = format_of(db)
    upgrade.add_functions(db)
    for number, statements in _STEPS.items():
        if current < number <= target:
            db.executescript(
                f"BEGIN IMMEDIATE; {statements}"
                f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {number}; COMMIT;"
            )


def _definitions(db: sqlite3.Connection) -> set[tuple[str, str]]:
    return set(db.execute("SELECT name, sql FROM sqlite_master WHERE sql IS NOT NULL"))


@cache
def _defined_by(statements: str) -> frozenset[tuple[str, str]]:
    with closing(sqlite3.connect(":memory:")) as db:
        upgrade.add_functions(db)
        db.executescript(statements)
        return frozenset(_definitions(db))


def missing_parts(db: sqlite3.Connection) -> list[str]:
    """Name the tables, indexes and triggers of the journal's format that are missing or altered."""
    number = format_of(db)
    expected = _defined_by("".join(step for key, step in _STEPS.items() if key <= number))
    return sorted(name for name, _ in expected - _definitions(db))
