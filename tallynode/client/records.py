"""What the client returns and raises.

These are Structs, and not attrs classes, because importing attrs would slow the start of commands.
"""

from typing import Literal

from msgspec import Struct

from tallynode.client.failure import Failure
from tallynode.wire.admin.orders import OrderView


class Order(Struct, frozen=True, kw_only=True):
    """A purchase as it stood when the daemon last answered.

    `result` is None unless the task completed, and is bytes if the result is not UTF-8. `charged`
    is what was paid, less refunds, in atomic units. `code` and `error` say what went wrong. The
    `state` is `refused` if nothing was paid, and `unknown` if the daemon did not answer. `view` has
    every field of `order list --json`, and is None if the daemon has no order.
    """

    task_id: str
    peer: str
    service: str
    state: str
    result: str | bytes | None = None
    charged: int = 0
    code: str | None = None
    error: str | None = None
    view: OrderView | None = None


class Event(Struct, frozen=True):
    """Something that a running task has reported.

    `text` is the note of a `progress`, the next part of the `output`, or a `question`. `data` is
    the same output as bytes, and `text` is empty if those are not UTF-8. The last event is `ended`,
    and has the `order`.
    """

    type: Literal["progress", "output", "question", "ended"]
    text: str = ""
    fraction: float | None = None
    data: bytes = b""
    order: Order | None = None


class TaskFailed(Failure):
    """A purchase did not give a result. `order` says how far it got, and what was charged."""

    def __init__(self, order: Order) -> None:
        summary = f"task {order.task_id} at {order.peer}: {order.state}"
        detail = f"{summary}: {order.error}" if order.error else summary
        super().__init__(order.code or "order_failed", detail)
        self.order = order

    def __reduce__(self) -> tuple[type["TaskFailed"], tuple[Order]]:
        return type(self), (self.order,)  # A process pool sends an exception by pickling it.
