"""Tasks and orders as the API shows them. Node ids and amounts are decimal text."""

from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from tallynode.config.model import Config
from tallynode.journal import admissions, orders
from tallynode.journal.admissions import Admission
from tallynode.journal.orders import Order
from tallynode.journal.values import SECOND, History
from tallynode.node.provider.services import wire_state
from tallynode.node.recovery.unresolved import refusal_view, stake
from tallynode.wire.a2a.documents import State
from tallynode.wire.admin.common import PriceView
from tallynode.wire.admin.orders import RefusalView
from tallynode.wire.admin.unresolved import OrderEntry


class Moment(Struct):
    at: int
    event: str


class _Work(PriceView, kw_only=True):
    task_id: str
    service: str | None
    state: str
    result_ref: str | None
    error: str | None
    detail: str | None
    quote_id: str | None
    updated_at: int


class TaskView(_Work, kw_only=True):
    owner: str
    revision: str
    payment: str | None
    transaction: str | None
    doubt: str | None  # What keeps its payment or refund from a verdict.


class TaskDetail(TaskView, kw_only=True):
    log: str
    billing_event: str | None
    refund_note: str | None
    history: list[Moment]


class ApprovalView(PriceView, kw_only=True):
    at: int


class OrderView(_Work, kw_only=True):
    peer: str
    peer_name: str | None
    phase: str
    approval: ApprovalView | None
    transaction: str | None
    refusal: RefusalView | None


class OrderDetail(OrderView, kw_only=True):
    prompt: str
    billing_event: str | None
    refund_note: str | None
    history: list[Moment]


V = TypeVar("V", TaskView, OrderView, OrderEntry)


def without_text(view: V) -> V:
    """For read-only callers. An error or a refusal may quote a prompt, so those go too."""
    hidden: dict[str, object] = {}
    if isinstance(view, _Work):
        hidden |= {"result_ref": None, "error": None}
    if refusal := getattr(view, "refusal", None):
        hidden["refusal"] = replace(refusal, message="")
    return replace(view, **hidden)


def moments(history: History) -> list[Moment]:
    return [Moment(at // SECOND, event) for at, event in history]


def _state(state: State | None, otherwise: str) -> dict[str, Any]:
    if state is None:
        return {"state": otherwise, "result_ref": None, "error": None, "detail": None}
    return {name: getattr(state, name) for name in State.__struct_fields__}


def task_fields(config: Config, it: Admission) -> dict[str, Any]:
    phase = admissions.Phase.RESERVED if it.phase is admissions.Phase.SETTLING else it.phase
    return {
        "owner": str(it.owner),
        "task_id": it.task_id,
        "service": it.service,
        "revision": it.revision,
        "quote_id": it.payment and it.payment.quote_id,
        "payment": it.payment and it.payment.state,
        "transaction": it.payment and it.payment.transaction,
        "doubt": it.payment and it.payment.doubt,
        "updated_at": it.updated_at // SECOND,
        **_state(wire_state(it), phase.value),
        **stake(it.payment.price if it.payment else it.price, config.assets),
    }


def order_fields(config: Config, it: Order, *, of_task: bool = False) -> dict[str, Any]:
    """`of_task` asks how the work ended, if known, even of an order that is refunded or closed."""
    state = _state(it.state, it.phase.value)
    ended = it.state is not None and it.state.ended
    if not (of_task and ended) and it.phase in (
        orders.OrderPhase.REFUNDED,
        orders.OrderPhase.CLOSED,
    ):
        state["state"] = it.phase.value
    if state["error"] is None and it.refusal is not None:
        state["error"] = it.refusal.message
    return {
        "peer": str(it.provider),
        "peer_name": next((p.name for p in config.peers if p.node_id == it.provider), None),
        "task_id": it.brief.task_id,
        "service": it.brief.service,
        "phase": it.phase.value,
        "quote_id": it.quoted and it.quoted.quote_id,
        "approval": it.approval
        and ApprovalView(at=it.approval.at // SECOND, **stake(it.approval.price, config.assets)),
        "transaction": it.transaction,
        "refusal": refusal_view(it.refusal),
        "updated_at": it.updated_at // SECOND,
        **state,
        **stake(it.quoted.price if it.quoted else None, config.assets),
    }
