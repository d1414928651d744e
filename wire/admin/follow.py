"""Following one task while it runs: its progress, its partial output, its questions and its log.

The member `type` tells the kinds of line apart. A stream ends after its line of the type `ended`.
"""

from base64 import b64decode
from typing import Annotated, Any

from msgspec import Meta, Struct

from tallynode.wire.admin.common import QuestionView
from tallynode.wire.admin.endpoint import JSON_LINES, Endpoint
from tallynode.wire.admin.orders import BuyReply, OrderKey
from tallynode.wire.admin.tasks import TaskKey, TaskView


class FollowOrder(OrderKey):
    """Names the order to follow.

    Without `output`, the provider sends no partial output, so the buyer does not count as having
    read any. A client that resumes a stream gives the bytes of output that it has as `offset`.
    """

    output: bool = True
    offset: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0


class _Named(Struct, kw_only=True, omit_defaults=True):
    """Only a stream of many tasks has these members: `peer` for an order, or else `owner`."""

    task_id: str | None = None
    peer: str | None = None
    owner: str | None = None


class ProgressEvent(_Named, tag="progress"):
    """The task has said how far it has come. `fraction` is from 0 to 1, or null if unknown."""

    fraction: float | None
    text: str


class OutputEvent(_Named, tag="output"):
    """The next part of the output, which begins `offset` bytes into the whole.

    A part that is not UTF-8 is in `base64`, and its `text` is empty.
    """

    offset: int
    text: str
    base64: str | None = None

    @property
    def data(self) -> bytes:
        return self.text.encode() if self.base64 is None else b64decode(self.base64)


class QuestionEvent(QuestionView, tag="question"):
    """The task has asked its buyer a question."""


class LogEvent(Struct, tag="log"):
    """The next part of what a sold task's program wrote to standard error."""

    text: str


class OrderEndedEvent(Struct, tag="ended"):
    """The last line about an order. `order` is what a `buy` that waits would have returned."""

    order: BuyReply


class TaskEndedEvent(Struct, tag="ended"):
    """The last line about a sold task."""

    task: TaskView


Update = ProgressEvent | OutputEvent | QuestionEvent
OrderLine = Update | OrderEndedEvent
TaskLine = Update | LogEvent | TaskEndedEvent
_ORDER_LINE: Any = OrderLine  # mypy does not accept a union where it expects a class.
_TASK_LINE: Any = TaskLine

ORDER: Endpoint[FollowOrder, OrderLine] = Endpoint(
    "GET",
    "/v1/orders/follow",
    FollowOrder,
    _ORDER_LINE,
    "An order's progress, output and questions, until its end. The schema describes one line.",
    JSON_LINES,
)
TASK: Endpoint[TaskKey, TaskLine] = Endpoint(
    "GET",
    "/v1/tasks/follow",
    TaskKey,
    _TASK_LINE,
    "A sold task's progress, output and log, until its end. The schema describes one line.",
    JSON_LINES,
)
