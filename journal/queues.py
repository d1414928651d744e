"""Reads the two unresolved queues a page at a time, so that no caller holds a whole queue.

A record is unresolved from the time in its `queue_from`. Its *position* is its row id, so a queue
lists its records in the order in which they were created.
"""

from collections.abc import Callable
from sqlite3 import Connection
from typing import Any, Generic, TypeVar

from attrs import frozen

from tallynode.journal import admissions, orders
from tallynode.journal.admissions import Admission
from tallynode.journal.orders import Order
from tallynode.journal.values import Owner

RecordT = TypeVar("RecordT", Admission, Order)


@frozen
class QueueTable(Generic[RecordT]):
    """The unresolved records of one table."""

    _table: str
    _key_columns: str
    _key_of: Callable[..., Any]  # Makes a record's key from the values of those columns.
    get: Callable[[Connection, Any], RecordT | None]

    def count(self, db: Connection, now: int) -> int:
        query = f"SELECT count(*) FROM {self._table} WHERE queue_from <= ?"
        return int(db.execute(query, (now,)).fetchone()[0])

    def page(self, db: Connection, now: int, after: int, limit: int) -> list[tuple[int, RecordT]]:
        """Return the unresolved records that follow the position `after`, with their positions."""
        return self._read(db, "queue_from <= ? AND id > ? ORDER BY id LIMIT ?", now, after, limit)

    def upcoming(self, db: Connection, now: int) -> list[RecordT]:
        """Return the work in flight that will become unresolved if nothing else happens to it."""
        return [record for _, record in self._read(db, "queue_from > ?", now)]

    def _read(self, db: Connection, condition: str, *values: int) -> list[tuple[int, RecordT]]:
        table = self._table
        query = (
            f"SELECT id, {self._key_columns} FROM {table} WHERE id IN"
            f" (SELECT id FROM {table} INDEXED BY {table}_queue WHERE {condition}) ORDER BY id"
        )
        return [
            (position, record)
            for position, *key in db.execute(query, values).fetchall()
            if (record := self.get(db, self._key_of(*key))) is not None
        ]


TASKS = QueueTable(
    "admission",
    "owner_kind, owner_id, task_id",
    lambda kind, owner_id, task_id: (Owner(kind, owner_id), task_id),
    admissions.get,
)
ORDERS = QueueTable(
    "purchase",
    "provider, task_id",
    lambda provider, task_id: (int.from_bytes(provider, "big"), task_id),
    orders.get,
)
