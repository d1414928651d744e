"""Buying tasks, and the orders that record what this node bought."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tallynode.wire.a2a.queue import MAX_WAIT_SECS
from tallynode.wire.a2a.schematic import Recovery
from tallynode.wire.admin.artifacts import ByteRange
from tallynode.wire.admin.common import HistoryEntry, PriceView, QuestionView, WorkView
from tallynode.wire.admin.endpoint import OCTET_STREAM, AdminRequest, Endpoint, PageRequest, Text
from tallynode.wire.artifacts import MAX_INPUTS, MAX_NAME_BYTES, Ref
from tallynode.wire.payments import units

ANY_PEER = "any"  # In place of a peer's name, this lets the daemon choose the provider.

# The most that one task may cost: in atomic units, or in a token's own, such as "0.25 USDC".
_IN_TOKENS = rf"[0-9]{{1,39}}(\.[0-9]{{1,38}})? {units.SYMBOL.pattern}"
MaxPrice = Annotated[str, Meta(pattern=rf"\A(0|[1-9][0-9]{{0,38}}|{_IN_TOKENS})\Z")]


# These are the values of an order's `phase`, and then the other values of its `state`.
STATES = (
    *("waiting", "prepared", "refused", "awaiting_approval", "denied", "paying", "funds_ambiguous"),
    *("paid", "unexecutable", "submitting", "submitted", "interrupted", "finished", "refunded"),
    *("closed", "accepted", "running", "input_required", "completed", "failed", "cancelled"),
)
Resolution = Literal["paid", "not_paid", "closed"]


class Attachment(AdminRequest):
    """An uploaded artifact, with the file name that the task will see."""

    ref: Ref
    name: Annotated[str, Meta(max_length=MAX_NAME_BYTES)] = ""


class PrepareRequest(AdminRequest):
    """The work to order. `prompt_ref` names an uploaded prompt that is too long for a request."""

    peer: Text
    service: Text
    prompt: str
    task_id: Text | None = None
    attachments: Annotated[tuple[Attachment, ...], Meta(max_length=MAX_INPUTS)] = ()
    prompt_ref: Ref | None = None


class BuyRequest(PrepareRequest):
    """The work to buy.

    Without `wait`, the reply comes once the provider has accepted the task, or the order is waiting
    for a slot. `max_wait_secs` limits that wait, in place of the config's key of the same name.
    With `until_question`, the reply also comes when the task asks a question.
    """

    wait: bool = True
    max_price: MaxPrice | None = None
    max_wait_secs: Annotated[int, Meta(ge=0, le=MAX_WAIT_SECS)] | None = None
    until_question: bool = False


class TaskClaim(AdminRequest):
    """Asks whether a task id is open to an MCP client. With `take`, an open id becomes its own."""

    task_id: Text
    client: Text
    take: bool = False


class TaskClaimReply(Struct):
    """A task id is open to a client unless another client has taken that id."""

    is_open: bool


class OrderFilter(PageRequest):
    """Asks for one page of the orders that match every given field.

    `state` matches an order's state or its phase. A page may be short, or empty, before the last.
    """

    peer: Text | None = None
    service: Text | None = None
    state: Text | None = None
    unresolved: bool = False


class BulkResolution(AdminRequest):
    """A resolution for every unresolved order that matches the given fields."""

    resolution: Resolution
    note: Text = ""
    peer: Text | None = None
    service: Text | None = None
    state: Text | None = None


class OrderKey(AdminRequest):
    """Names one order. `peer` is a name, a node id or `any`."""

    peer: Text
    task_id: Text


class OrderResolution(OrderKey):
    """What the operator has established about an unresolved order."""

    resolution: Resolution
    note: Text = ""


class ApprovalDecision(OrderKey):
    """Names an order that waits for approval, with a note for its history."""

    note: Text = ""


class OrderApproval(ApprovalDecision):
    """Approves an order. `price` is required once the price has risen above an earlier approval."""

    price: Text | None = None


class OrderReply(OrderKey):
    """The reply to a task's question. With `question`, only the question of that number gets it."""

    text: str
    question: Annotated[int, Meta(ge=1, le=2**31)] | None = None


class ResultRange(ByteRange, kw_only=True):
    """A part of one order's result."""

    peer: Text
    task_id: Text


class RefusalView(Struct):
    """Why a step was refused. The fields from `stage` on are null unless the provider sent them."""

    reason: str
    message: str
    retryable: bool
    stage: str | None = None
    recovery: Recovery | None = None
    handler_executed: bool | None = None
    funds_moved: str | None = None
    prior_payment: str | None = None
    quote_id: str | None = None
    tool_id: str | None = None


class ApprovalView(PriceView, kw_only=True):
    """The price that the operator approved, and when."""

    at: int


class OrderView(WorkView, kw_only=True):
    """A task that this node bought or is buying.

    `place` is the estimated place of a waiting order in its provider's queue, and 1 is served next.
    `download` says what became of a `blob:` result: the daemon is still `due` to fetch it, has
    `kept` it, has found that the reference is only `text`, or was told that the result is `gone`.
    `awaits_report` says that the refund has arrived, while the daemon still waits for the provider
    to report how the task ended.
    """

    peer: str
    peer_name: str | None
    phase: str
    approval: ApprovalView | None
    transaction: str | None
    refusal: RefusalView | None
    place: int | None = None
    download: Literal["due", "kept", "text", "gone"] | None = None
    question: QuestionView | None = None
    awaits_report: bool = False


class OrderDetail(OrderView, kw_only=True):
    """An order with its prompt, its signed records and its history.

    `attempts` counts the failures in a row of the order's current step. `next_retry_at` is when the
    daemon tries that step again, and is null if the daemon does not. `advice` says what to do.
    """

    prompt: str
    billing_event: str | None
    refund_note: str | None
    history: list[HistoryEntry]
    attempts: int = 0
    next_retry_at: int | None = None
    advice: str | None = None


class BuyReply(OrderView, kw_only=True):
    """An order with its result. `result_error` says why a `blob:` result could not be fetched.

    `keeps_trying` says that the last step was refused, but that the daemon will try it again.
    """

    accepted: bool
    keeps_trying: bool = False
    result: str | None = None
    result_bytes: int | None = None
    result_file: str | None = None
    result_error: str | None = None


class StepReply(OrderView, kw_only=True):
    """An order after a single step. `ok` says whether the step achieved its purpose."""

    ok: bool


class OrderPage(Struct):
    """One page of orders. `next` is null on the last page."""

    items: list[OrderView]
    next: str | None


class BulkResolved(Struct):
    """How many orders were resolved, and how many matched but cannot be resolved in that way."""

    resolved: int
    skipped: int


class FetchedResult(Struct):
    """An order's result.

    `result` is null if the result is too long or is not UTF-8. `result_file` is a path in the
    daemon's store, and is null unless the result came as an artifact.
    """

    task_id: str
    result_ref: str | None
    result: str | None
    result_bytes: int
    result_file: str | None


BUY = Endpoint("POST", "/v1/buy", BuyRequest, BuyReply, "Buy a task and follow it to its end.")
PREPARE = Endpoint(
    "POST", "/v1/orders/prepare", PrepareRequest, StepReply, "Reserve a slot and get a quote."
)
PURCHASE = Endpoint(
    "POST",
    "/v1/orders/purchase",
    OrderKey,
    StepReply,
    "Pay an order's stored quote, or send the same payment again.",
)
SUBMIT = Endpoint(
    "POST", "/v1/orders/submit", OrderKey, StepReply, "Submit an order that is free or paid for."
)
STATUS = Endpoint(
    "POST",
    "/v1/orders/status",
    OrderKey,
    StepReply,
    "Ask the provider for the state of an order's task.",
)
CANCEL = Endpoint(
    "POST",
    "/v1/orders/cancel",
    OrderKey,
    StepReply,
    "Stop an order's task, or withdraw an unpaid order.",
)
REPLY = Endpoint(
    "POST", "/v1/orders/reply", OrderReply, OrderView, "Answer the question of an order's task."
)
RESOLVE = Endpoint(
    "POST",
    "/v1/orders/resolve",
    OrderResolution,
    OrderView,
    "Record what the operator established about an order.",
)
RESOLVE_MANY = Endpoint(
    "POST",
    "/v1/orders/resolve-many",
    BulkResolution,
    BulkResolved,
    "Resolve every unresolved order that matches.",
)
APPROVE = Endpoint(
    "POST",
    "/v1/orders/approve",
    OrderApproval,
    OrderView,
    "Allow an order's purchase, at its price.",
)
DENY = Endpoint(
    "POST",
    "/v1/orders/deny",
    ApprovalDecision,
    OrderView,
    "Refuse an order's purchase permanently.",
)
CLAIM = Endpoint(
    "POST", "/v1/orders/claim", TaskClaim, TaskClaimReply, "Keep a task id for one MCP client."
)
LIST = Endpoint("GET", "/v1/orders", OrderFilter, OrderPage, "Tasks bought, oldest first.")
SHOW = Endpoint("GET", "/v1/orders/show", OrderKey, OrderDetail, "One order, with its history.")
FETCH = Endpoint("POST", "/v1/orders/fetch", OrderKey, FetchedResult, "Get an order's result.")
RESULT = Endpoint(
    "GET", "/v1/orders/result", ResultRange, bytes, "The bytes of an order's result.", OCTET_STREAM
)
