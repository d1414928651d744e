"""The stream of changes to tasks and orders. The member `type` tells the kinds of line apart."""

from typing import Any

from msgspec import Struct

from tallynode.wire.admin.endpoint import JSON_LINES, AdminRequest, Endpoint, Text
from tallynode.wire.admin.follow import OutputEvent, ProgressEvent
from tallynode.wire.admin.orders import OrderView
from tallynode.wire.admin.tasks import TaskView


class EventFilter(AdminRequest):
    """Limits the stream to the changes of one task id.

    With `live`, a caller with full access also gets the progress and output of running tasks.
    """

    task_id: Text | None = None
    live: bool = False


class HelloEvent(Struct, tag="hello"):
    """The first line. Every change that happens after it is reported."""


class TaskEvent(Struct, tag="task"):
    """A sold task has changed."""

    at: int
    event: str
    task: TaskView


class OrderEvent(Struct, tag="order"):
    """An order has changed."""

    at: int
    event: str
    order: OrderView


class LaggedEvent(Struct, tag="lagged"):
    """The client read too slowly, so `missed` changes were dropped."""

    missed: int


EventLine = HelloEvent | TaskEvent | OrderEvent | ProgressEvent | OutputEvent | LaggedEvent
_EVENT_LINE: Any = EventLine  # mypy does not accept a union where it expects a class.

EVENTS: Endpoint[EventFilter, EventLine] = Endpoint(
    "GET",
    "/v1/events",
    EventFilter,
    _EVENT_LINE,
    "Each change of a task or an order, once it is on disk. The schema describes one line.",
    JSON_LINES,
)
