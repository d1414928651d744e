"""Turns the journal's admissions and orders into the views that the admin API returns."""

import re
from collections.abc import Iterable
from typing import TypeVar

from msgspec.structs import replace

from tallynode.config.model import Config
from tallynode.journal.admissions import Admission, Phase
from tallynode.journal.orders import Order, OrderPhase
from tallynode.journal.values import SECOND, History, Money
from tallynode.node.provider.services import wire_state
from tallynode.node.recovery.unresolved import refusal_view, stake
from tallynode.node.requester.lifecycle import open_question, waits_for_slot
from tallynode.node.requester.requester import Requester
from tallynode.node.requester.waiting import Place
from tallynode.wire.admin.common import HistoryEntry, QuestionView, TokenView, WorkView
from tallynode.wire.admin.orders import ApprovalView, OrderView
from tallynode.wire.admin.tasks import TaskView
from tallynode.wire.admin.unresolved import OrderEntry
from tallynode.wire.payments import mock, prepaid

ViewT = TypeVar("ViewT", TaskView, OrderView, OrderEntry)

_ENDING_NOTE = re.compile(
    "(?:operator: resolved as )?(completed|failed|cancelled|interrupted)"
    "|(credited)|revoked|never submitted"
)


def task_state(admission: Admission) -> str:
    """Return the `state` that `task list` shows."""
    if (state := wire_state(admission)) is not None:
        return state.state
    return (Phase.RESERVED if admission.phase is Phase.SETTLING else admission.phase).value


def _shown(config: Config, price: Money, amount: int) -> str:
    return config.assets.show(price.network, price.asset, amount)


def sale_outcome(admission: Admission) -> str | None:
    """Return the state in which a task ended, even if its result has been retired since."""
    if admission.outcome is not None:
        return admission.outcome.state
    if admission.ended_as is not None or admission.phase is not Phase.RETIRED:
        return admission.ended_as
    # A task that was retired in format 3 has only its history to tell.
    for _, note in reversed(admission.history):
        if ended := _ENDING_NOTE.match(note):
            return ended[1] or ("completed" if ended[2] else "interrupted")
    return None


def sold_at(admission: Admission) -> int:
    if admission.payment is not None:
        return admission.payment.paid_at
    return admission.history[0][0] if admission.history else admission.updated_at


def task_view(config: Config, admission: Admission) -> TaskView:
    payment, state = admission.payment, wire_state(admission)
    transfer = prepaid.TRANSFERS.get(admission.service)
    charged = payment.charged if payment and not transfer else 0
    return TaskView(
        owner=str(admission.owner),
        task_id=admission.task_id,
        service=admission.service,
        revision=admission.revision,
        state=task_state(admission),
        result_ref=state.result_ref if state else None,
        error=state.error if state else None,
        detail=state.detail if state else None,
        outcome=sale_outcome(admission),
        sold_at=sold_at(admission) // SECOND,
        quote_id=payment.quote_id if payment else None,
        payment=payment.state if payment else None,
        transaction=payment.known_transaction if payment else None,
        doubt=payment.doubt if payment else None,
        updated_at=admission.updated_at // SECOND,
        charged=str(charged),
        charged_text=_shown(config, payment.price, charged) if payment else None,
        prepaid=payment is not None and payment.prepaid == "task",
        transfer=transfer,
        **stake(payment.price if payment else admission.price, config.assets),
    )


def order_state(order: Order, *, prefer_task_state: bool = False) -> str:
    """Return the `state` that `order_view` shows."""
    state = order.state
    if waits_for_slot(order):
        return OrderPhase.WAITING.value
    if open_question(order):
        return "input_required"
    is_written_off = order.phase in (OrderPhase.REFUNDED, OrderPhase.CLOSED)
    if state is None or (is_written_off and not (prefer_task_state and state.ended)):
        return order.phase.value
    return state.state


def order_view(
    config: Config,
    order: Order,
    *,
    prefer_task_state: bool = False,
    place: Place | None = None,
    awaits_report: bool = False,
) -> OrderView:
    """Return the view of an order.

    The `state` of an order that is refunded or closed is normally that phase. With
    `prefer_task_state`, the `state` says how the task ended instead, if that is known.
    """
    state, quoted, approval = order.state, order.quoted, order.approval
    asked = open_question(order)
    error = state.error if state else None
    if error is None and order.refusal is not None:
        error = order.refusal.message
    return OrderView(
        peer=str(order.provider),
        peer_name=order.web.origin if order.web else peer_name(config, order.provider),
        task_id=order.brief.task_id,
        service=order.brief.service,
        phase=order.phase.value,
        state=order_state(order, prefer_task_state=prefer_task_state),
        download=order.download,
        place=place.number if place else None,
        result_ref=state.result_ref if state else None,
        error=error,
        detail=state.detail if state else place.reason if place else None,
        quote_id=quoted.quote_id if quoted else None,
        approval=ApprovalView(at=approval.at // SECOND, **stake(approval.price, config.assets))
        if approval
        else None,
        transaction=order.transaction,
        question=QuestionView(asked.number, asked.text, asked.expires_at) if asked else None,
        refusal=refusal_view(order.refusal) if order.refusal else None,
        updated_at=order.updated_at // SECOND,
        charged=str(order.charged),
        charged_text=_shown(config, quoted.price, order.charged) if quoted else None,
        prepaid=order.is_prepaid and not order.is_withdrawal,
        transfer=order.transfer,
        awaits_report=awaits_report,
        **stake(quoted.price if quoted else None, config.assets),
    )


def current_order_view(
    config: Config, requester: Requester, order: Order, *, prefer_task_state: bool = False
) -> OrderView:
    """Return the view of an order with `place` and `awaits_report`, which the journal lacks."""
    return order_view(
        config,
        order,
        prefer_task_state=prefer_task_state,
        place=requester.place(order.key),
        awaits_report=requester.awaits_report(order),
    )


def without_text(view: ViewT) -> ViewT:
    """Remove what a read-only caller must not see: the result, and messages that may quote text."""
    hidden: dict[str, object] = {}
    if isinstance(view, WorkView):
        hidden |= {"result_ref": None, "error": None}
    if refusal := getattr(view, "refusal", None):
        hidden["refusal"] = replace(refusal, message="")
    if question := getattr(view, "question", None):
        hidden["question"] = replace(question, text="")
    return replace(view, **hidden)


def peer_name(config: Config, node_id: int) -> str | None:
    return next((peer.name for peer in config.peers if peer.node_id == node_id), None)


def history_view(history: History) -> list[HistoryEntry]:
    return [HistoryEntry(at // SECOND, event) for at, event in history]


def token_views(config: Config, assets: Iterable[tuple[str, str]]) -> list[TokenView]:
    """Describe each (network, asset) pair that is a real token and that this node knows."""
    return [
        TokenView(network, asset, token.symbol, token.decimals)
        for network, asset in sorted(set(assets))
        if network != mock.NETWORK and (token := config.assets.find(network, asset))
    ]
