"""A cache of the admissions, orders and prepaid accounts that a running node has used lately.

One purchase looks at its own admission or order about ten times, and each look would otherwise be
a query and a decoding. Only the two connections of a running `Journal` remember anything. Records
are immutable, so one object can be given to every reader.
"""

import sqlite3
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

MAX_RECORDS = 512
MAX_RECORD_BYTES = 8192  # A record whose encoding is longer than this is always read again.


class RecentRecords:
    """The cached records by key, including the changes of the open transaction.

    All tables share the cache, so the keys of two tables must never be equal.
    """

    def __init__(self) -> None:
        self.records: dict[Hashable, Any] = {}
        self.unsynced: set[Hashable] = set()  # The keys that the open transaction has written.

    def put(self, key: Hashable, record: object, size: int) -> None:
        self.records.pop(key, None)
        if size <= MAX_RECORD_BYTES:
            self.records[key] = record
            if len(self.records) > MAX_RECORDS:
                del self.records[next(iter(self.records))]


class Connection(sqlite3.Connection):
    """A connection that may share `RecentRecords` with another."""

    recent: RecentRecords | None = None
    sees_unsynced = True  # This is False for the connection that reads during a commit.


def read(db: sqlite3.Connection, key: Hashable, query: Callable[[], tuple[T, int]]) -> T:
    """Return a remembered record, or else run `query`, which also gives the record's size."""
    if not isinstance(db, Connection) or (recent := db.recent) is None:
        return query()[0]
    if not db.sees_unsynced and key in recent.unsynced:
        return query()[0]
    record: T
    if key in recent.records:
        record = recent.records[key]
    else:
        record, size = query()
        recent.put(key, record, size)
    return record


def written(db: sqlite3.Connection, key: Hashable, record: object, size: int = 0) -> None:
    """Call this with every change of a record that `read` may have. None stands for no record."""
    if isinstance(db, Connection) and db.recent is not None:
        db.recent.unsynced.add(key)
        db.recent.put(key, record, size)
