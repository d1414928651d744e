"""The tasks that this node sold, and what the operator can decide about them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tallynode.wire.admin.artifacts import ByteRange
from tallynode.wire.admin.common import HistoryEntry, WorkView
from tallynode.wire.admin.endpoint import OCTET_STREAM, AdminRequest, Endpoint, PageRequest, Text
from tallynode.wire.admin.orders import OrderView

MAX_REFUNDS_AT_ONCE = 100

TaskState = Literal[
    "reserved", "paid", "running", "completed", "failed", "cancelled", "interrupted", "retired"
]
PaymentState = Literal["settling", "settled", "refund_owed", "refunded"]


class TaskKey(AdminRequest):
    """Names one sold task. `owner` is a peer's name, a node id, `entity:HEX` or `local`."""

    owner: Text
    task_id: Text


class TaskFilter(PageRequest):
    """Asks for one page of the tasks that match. A short page need not be the last."""

    service: Text | None = None
    owner: Text | None = None
    state: TaskState | None = None
    payment: PaymentState | None = None


class ManyTasks(AdminRequest):
    """Names several sold tasks."""

    tasks: Annotated[list[TaskKey], Meta(min_length=1, max_length=MAX_REFUNDS_AT_ONCE)]


class UnresolvedTasks(PageRequest):
    """Names one page of the tasks in the unresolved queue, of one service or of all."""

    service: Text | None = None


class OutputRange(ByteRange, kw_only=True):
    """A part of one task's output."""

    owner: Text
    task_id: Text


class TaskResolution(TaskKey):
    """How a task ended. Give either its result as `completed`, or its error as `failed`."""

    completed: Text | None = None
    failed: Text | None = None


class PaymentFinding(TaskKey):
    """What the operator found on the chain about a task's payment or refund.

    `kept` ends a refund that cannot be sent, and this node keeps the money.
    """

    finding: Literal["paid", "not_paid", "refunded", "kept"]
    transaction: Text | None = None


class TaskView(WorkView, kw_only=True):
    """A task that this node sold. `doubt` says why its payment or refund is still undecided.

    `outcome` is how the task ended, and stays when its `state` becomes `retired`. `sold_at` is the
    time of the payment, or of the reservation if nothing was paid.
    """

    outcome: str | None
    sold_at: int
    owner: str
    revision: str
    payment: str | None
    transaction: str | None
    doubt: str | None


class TaskDetail(TaskView, kw_only=True):
    """A sold task with its input, its log, its signed records, its history and its purchases.

    `prompt` is null once the input is deleted. `prompt_is_cut` says that it is only the beginning.
    """

    log: str
    billing_event: str | None
    refund_note: str | None
    history: list[HistoryEntry]
    purchases: list[OrderView]
    prompt: str | None = None
    prompt_is_cut: bool = False
    attachments: list[str] = []  # noqa: RUF012 - msgspec copies an empty default.


class TaskPage(Struct):
    """One page of sold tasks. `next` is null on the last page."""

    items: list[TaskView]
    next: str | None


class RefundRefusal(Struct):
    """A task that could not be refunded, with the error that `task refund` would give for it."""

    owner: str
    task_id: str
    code: str
    detail: str


class RefundReport(TaskPage):
    """The tasks whose refunds are sent or owed, and those that were left as they were."""

    refused: list[RefundRefusal]


LIST = Endpoint("GET", "/v1/tasks", TaskFilter, TaskPage, "Tasks sold, oldest first.")
SHOW = Endpoint(
    "GET",
    "/v1/tasks/show",
    TaskKey,
    TaskDetail,
    "One task, named by its id or a unique beginning of it.",
)
OUTPUT = Endpoint(
    "GET", "/v1/tasks/output", OutputRange, bytes, "A task's whole output.", OCTET_STREAM
)
RESOLVE = Endpoint(
    "POST",
    "/v1/tasks/resolve",
    TaskResolution,
    TaskView,
    "Record how a task ended. This never launches or refunds the task.",
)
REFUND = Endpoint("POST", "/v1/tasks/refund", TaskKey, TaskView, "Return a payment, once.")
REFUND_MANY = Endpoint(
    "POST", "/v1/tasks/refund-many", ManyTasks, RefundReport, "Return several payments, once each."
)
REFUND_UNRESOLVED = Endpoint(
    "POST",
    "/v1/tasks/refund-unresolved",
    UnresolvedTasks,
    RefundReport,
    "Refund each task in one page of the unresolved queue that can be refunded.",
)
PAYMENT = Endpoint(
    "POST",
    "/v1/tasks/payment",
    PaymentFinding,
    TaskView,
    "Record what became of a real payment or refund that is still undecided.",
)
CANCEL = Endpoint(
    "POST", "/v1/tasks/cancel", TaskKey, TaskView, "Stop a running task, and refund it."
)
FORGET = Endpoint("POST", "/v1/tasks/forget", TaskKey, TaskView, "Retire a result now.")
