"""Changes that are on disk, handed to whoever listens. A slow listener delays nobody."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio
from attrs import frozen

from tallynode.journal.admissions import Admission
from tallynode.journal.orders import Order

MAX_UNREAD = 4096


@frozen
class Change:
    at: int
    event: str
    subject: Admission | Order


class Listener:
    def __init__(self, task_id: str | None) -> None:
        self.task_id = task_id
        self._unread: list[Change] = []
        self._missed = 0
        self._news = trio.Event()

    def offer(self, change: Change) -> None:
        if len(self._unread) < MAX_UNREAD:
            self._unread.append(change)
        else:
            self._missed += 1
        self._news.set()

    async def take(self) -> tuple[list[Change], int]:
        """Wait for changes. Also gives how many more came after them, and were lost."""
        await self._news.wait()
        taken = self._unread, self._missed
        self._unread, self._missed, self._news = [], 0, trio.Event()
        return taken


class Feed:
    def __init__(self) -> None:
        self.listeners: list[Listener] = []

    @contextmanager
    def listen(self, task_id: str | None) -> Iterator[Listener]:
        self.listeners.append(listener := Listener(task_id))
        try:
            yield listener
        finally:
            self.listeners.remove(listener)

    def publish(self, subject: Admission | Order, moment: tuple[int, str]) -> None:
        for listener in self.listeners:
            if listener.task_id in (None, subject.key[1]):
                listener.offer(Change(*moment, subject))
