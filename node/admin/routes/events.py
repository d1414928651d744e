"""The route that streams each change of a task or an order."""

from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import closing
from functools import partial

from tallynode.config.model import Config
from tallynode.journal.admissions import Admission
from tallynode.journal.values import SECOND
from tallynode.node.admin.following import encode_lines
from tallynode.node.admin.http.access import AccessLevel
from tallynode.node.admin.http.routing import LineStream, Problem, Route, Routes
from tallynode.node.admin.views import order_view, task_view, without_text
from tallynode.node.admin.watching import Watcher
from tallynode.node.observe.feed import ChangeFeed, RecordChange
from tallynode.wire.admin import events as api

# Each level of access has this limit separately, so that monitoring cannot shut the operator out.
MAX_LISTENERS = 32
# Other tasks can run between two chunks, so a long backlog does not block the event loop.
LINES_PER_CHUNK = 64


def _event(config: Config, change: RecordChange, access: AccessLevel) -> api.EventLine:
    record, at, sees_text = change.record, change.at // SECOND, access is AccessLevel.FULL
    # A line of history may quote a result or a refusal, so a read-only caller gets only the phase.
    event = change.event if sees_text or change.event == "released" else record.phase.value
    if isinstance(record, Admission):
        task = task_view(config, record)
        return api.TaskEvent(at, event, task if sees_text else without_text(task))
    order = order_view(config, record)
    return api.OrderEvent(at, event, order if sees_text else without_text(order))


def routes(
    config: Callable[[], Config],
    feed: ChangeFeed,
    new_watcher: Callable[[Callable[[], None]], Watcher],
) -> Routes:
    open_streams: Counter[AccessLevel] = Counter()

    async def chunks(access: AccessLevel, request: api.EventFilter) -> AsyncGenerator[bytes, None]:
        is_live = request.live and access is AccessLevel.FULL
        open_streams[access] += 1
        try:
            with (
                feed.listen(request.task_id) as listener,
                closing(new_watcher(listener.wake)) as watcher,
            ):
                if is_live:
                    watcher.follow_running(request.task_id)
                yield encode_lines([api.HelloEvent()])
                while True:
                    changes, missed = await listener.take()
                    for change in changes if is_live else ():
                        watcher.follow(change.record)
                    if reports := watcher.take():
                        yield encode_lines(reports)
                    for start in range(0, len(changes), LINES_PER_CHUNK):
                        batch = changes[start : start + LINES_PER_CHUNK]
                        yield encode_lines(_event(config(), change, access) for change in batch)
                    if missed:
                        yield encode_lines([api.LaggedEvent(missed)])
        finally:
            open_streams[access] -= 1

    async def stream(access: AccessLevel, request: api.EventFilter) -> LineStream:
        if open_streams[access] >= MAX_LISTENERS:
            raise Problem(503, "too_many_listeners", f"{MAX_LISTENERS} streams are open already")
        return LineStream(chunks(access, request))

    full, read_only = partial(stream, AccessLevel.FULL), partial(stream, AccessLevel.READ)
    return [Route(api.EVENTS, full, read_only_handler=read_only)]
