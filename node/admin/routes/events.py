"""The stream of changes."""

from collections import Counter
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from msgspec import Struct

from tallynode.config.model import Config
from tallynode.journal.admissions import Admission
from tallynode.journal.values import SECOND
from tallynode.node.admin.http.access import Access
from tallynode.node.admin.http.routing import Endless, Problem, Route
from tallynode.node.admin.params import Params, Text
from tallynode.node.admin.views import OrderView, TaskView, order_fields, task_fields, without_text
from tallynode.node.daemon import Node
from tallynode.node.observe.feed import Change
from tallynode.wire import json_codec

MAX_LISTENERS = 32  # For each level of access, so that monitoring cannot shut the operator out.
LINES_PER_CHUNK = 64  # Others get a turn between chunks.


class EventParams(Params):
    task_id: Text | None = None


class Hello(Struct, tag="hello"):
    """Every change from here on is told."""


class TaskEvent(Struct, tag="task"):
    at: int
    event: str
    task: TaskView


class OrderEvent(Struct, tag="order"):
    at: int
    event: str
    order: OrderView


class Lagged(Struct, tag="lagged"):
    missed: int


Line = Hello | TaskEvent | OrderEvent | Lagged


def _event(config: Config, change: Change, access: Access) -> TaskEvent | OrderEvent:
    it, at, full = change.subject, change.at // SECOND, access is Access.FULL
    # A history line may quote a result or a refusal.
    event = change.event if full or change.event == "released" else it.phase.value
    if isinstance(it, Admission):
        task = TaskView(**task_fields(config, it))
        return TaskEvent(at, event, task if full else without_text(task))
    order = OrderView(**order_fields(config, it))
    return OrderEvent(at, event, order if full else without_text(order))


def _chunk(*lines: Line) -> bytes:
    return b"".join(json_codec.encode(line) + b"\n" for line in lines)


def routes(node: Node) -> list[Route[Any, Any]]:
    listening: Counter[Access] = Counter()

    async def chunks(access: Access, task_id: str | None) -> AsyncGenerator[bytes, None]:
        listening[access] += 1
        try:
            with node.observer.feed.listen(task_id) as listener:
                yield _chunk(Hello())
                while True:
                    changes, missed = await listener.take()
                    for start in range(0, len(changes), LINES_PER_CHUNK):
                        some = changes[start : start + LINES_PER_CHUNK]
                        yield _chunk(*(_event(node.config, it, access) for it in some))
                    if missed:
                        yield _chunk(Lagged(missed))
        finally:
            listening[access] -= 1

    async def events(access: Access, params: EventParams) -> Endless:
        if listening[access] >= MAX_LISTENERS:
            raise Problem(503, "too_many_listeners", f"{MAX_LISTENERS} streams are open already")
        return Endless(chunks(access, params.task_id))

    return [
        Route(
            "GET",
            "/v1/events",
            "Each change of a task or an order, once it is on disk. The schema is of one line.",
            EventParams,
            Endless,
            partial(events, Access.FULL),
            for_readers=partial(events, Access.READ),
            line=Line,
        )
    ]
