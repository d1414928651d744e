"""Following every running task and order, for one stream of events that asks for that."""

from collections.abc import Callable
from contextlib import suppress

import trio
from msgspec.structs import replace

from tallynode.journal.admissions import Admission, Phase
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Order, OrderPhase
from tallynode.node.admin.following import Follower
from tallynode.node.provider.provider import Provider
from tallynode.node.requester.requester import Requester
from tallynode.wire.admin.follow import OutputEvent, ProgressEvent

MAX_FOLLOWED = 256
_REMEMBERED_KEYS = 8192


class Watcher:
    """Collects the progress and output of tasks, until it is closed.

    A follower waits until its last events are taken, so a slow reader makes nothing pile up.
    `on_events` is called when there are events to take.
    """

    def __init__(
        self,
        nursery: trio.Nursery,
        provider: Provider,
        requester: Requester,
        on_events: Callable[[], None],
    ) -> None:
        self._nursery = nursery
        self._provider = provider
        self._requester = requester
        self._on_events = on_events
        self._scopes: set[trio.CancelScope] = set()
        self._seen: dict[object, None] = {}  # This is a set that keeps its order.
        self._events: list[ProgressEvent | OutputEvent] = []
        self._taken = trio.Event()

    def follow_running(self, task_id: str | None) -> None:
        """Follow what is running already, or only what has this task id."""
        sold = map(self._provider.store.get, self._provider.tasks.live.running)
        with suppress(JournalUnavailable):
            for record in (*self._requester.running, *sold):
                if record is not None and task_id in (None, record.key[1]):
                    self.follow(record)

    def follow(self, record: Admission | Order) -> None:
        """Follow a task or an order if it is running, and was not followed before."""
        is_running = record.phase in (Phase.RUNNING, OrderPhase.SUBMITTED)
        if not is_running or record.key in self._seen or len(self._scopes) >= MAX_FOLLOWED:
            return
        self._seen[record.key] = None
        if len(self._seen) > _REMEMBERED_KEYS:
            del self._seen[next(iter(self._seen))]
        self._scopes.add(scope := trio.CancelScope())
        self._nursery.start_soon(self._collect, record, scope)

    def take(self) -> list[ProgressEvent | OutputEvent]:
        events, self._events = self._events, []
        self._taken.set()
        self._taken = trio.Event()
        return events

    def close(self) -> None:
        for scope in self._scopes:
            scope.cancel()

    async def _collect(self, record: Admission | Order, scope: trio.CancelScope) -> None:
        party, task_id = record.key
        follower: Follower
        with scope, suppress(JournalUnavailable):
            if isinstance(record, Order):
                follower, name = self._requester.follow(record.key), {"peer": str(party)}
            else:
                follower, name = self._provider.follow(record.key), {"owner": str(party)}
            while events := await follower.next():
                self._events += (
                    replace(event, task_id=task_id, **name)
                    for event in events
                    if isinstance(event, ProgressEvent | OutputEvent)
                )
                self._on_events()
                await self._taken.wait()
        self._scopes.remove(scope)
