"""The sizes and ages of the unresolved queues, kept in memory so that looking decodes no row."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from attrs import frozen

from tallynode.journal.purchases import Order
from tallynode.journal.sales import Admission
from tallynode.journal.values import SECOND

T = TypeVar("T", Admission, Order)


@frozen
class Size:
    count: int
    oldest_secs: int | None


class Queue(Generic[T]):
    def __init__(self) -> None:
        # What is in the queue, or will be once its time has come.
        self._waiting: dict[object, T] = {}
        self._seen: set[object] = set()
        self._told: set[object] = set()

    def load(self, rows: Iterable[T]) -> None:
        self._waiting = {it.key: it for it in rows if it.queue_from is not None}

    def update(self, it: T) -> None:
        if it.queue_from is None:
            self._waiting.pop(it.key, None)
        else:
            self._waiting[it.key] = it

    def _entries(self, now: int) -> list[T]:
        return [it for it in self._waiting.values() if (it.queue_from or 0) <= now]

    def size(self, now: int) -> Size:
        ages = [max(0, now - it.updated_at) // SECOND for it in self._entries(now)]
        return Size(len(ages), max(ages, default=None))

    def arrivals(self, now: int) -> list[T]:
        """Entries that are here for a second look. A refund that is confirmed at once is none."""
        entries = self._entries(now)
        new = [it for it in entries if it.key in self._seen and it.key not in self._told]
        queued: set[object] = {it.key for it in entries}
        self._told, self._seen = queued & self._seen, queued
        return new
