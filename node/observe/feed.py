"""Passes each committed change to the open event streams. A slow listener delays nobody."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio
from attrs import frozen

from tallynode.journal.admissions import Admission
from tallynode.journal.orders import Order

MAX_UNREAD = 4096


@frozen
class RecordChange:
    """An admission or an order after a change, with the event that was added to its history."""

    at: int
    event: str
    record: Admission | Order


class FeedListener:
    """The changes that one event stream has not read yet. Past MAX_UNREAD they are dropped."""

    def __init__(self, task_id: str | None) -> None:
        self.task_id = task_id
        self._unread: list[RecordChange] = []
        self._missed = 0
        self._has_changes = trio.Event()

    def add(self, change: RecordChange) -> None:
        if len(self._unread) < MAX_UNREAD:
            self._unread.append(change)
        else:
            self._missed += 1
        self.wake()

    def wake(self) -> None:
        """Make `take` return, even with no changes."""
        self._has_changes.set()

    async def take(self) -> tuple[list[RecordChange], int]:
        """Wait for changes. Return them, and the number of later changes that were dropped."""
        await self._has_changes.wait()
        taken = self._unread, self._missed
        self._unread, self._missed, self._has_changes = [], 0, trio.Event()
        return taken


class ChangeFeed:
    """Gives each change to every listener that follows its task id, or that follows all tasks."""

    def __init__(self) -> None:
        self.listeners: list[FeedListener] = []

    @contextmanager
    def listen(self, task_id: str | None) -> Iterator[FeedListener]:
        self.listeners.append(listener := FeedListener(task_id))
        try:
            yield listener
        finally:
            self.listeners.remove(listener)

    def publish(self, record: Admission | Order, at: int, event: str) -> None:
        _, task_id = record.key
        for listener in self.listeners:
            if listener.task_id in (None, task_id):
                listener.add(RecordChange(at, event, record))
