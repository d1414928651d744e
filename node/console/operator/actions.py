"""What the operator can do to a sale, a purchase or a payout, and the words for each action.

The lifecycles decide whether an action is allowed. In the words, `{sum}` is the money at stake, and
`{what}` is the entries, such as "this sale" or "3 sales".
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Generic, TypeVar

from attrs import frozen

from tallynode.journal.admissions import Admission, Phase
from tallynode.journal.orders import Order, OrderPhase
from tallynode.journal.payouts import Payout
from tallynode.node.console.context import Backend
from tallynode.node.console.operator.entries import Entry, Kind, Sum
from tallynode.node.market import operations
from tallynode.node.provider import events as sale_events
from tallynode.node.provider import lifecycle as sale_rules
from tallynode.node.provider.operator import Finding
from tallynode.node.requester import events as order_events
from tallynode.node.requester import lifecycle as order_rules
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import State
from tallynode.wire.admin.market_requests import CancelPayout, RecordPayout
from tallynode.wire.admin.orders import Resolution
from tallynode.wire.payments import mock

R = TypeVar("R")

REFUND_WAIT_SECS = 2.0  # The page shows a slower refund as owed, until that refund is confirmed.
DEFAULT_FAILURE = "the seller's operator recorded that the task failed"


@frozen
class Words:
    """The label of a button, and what the question before the action says about the money."""

    button: str
    consequence: str | None = None  # An action that loses nothing asks no question.


@frozen
class TextField:
    """The text that an action takes. An action that requires a text takes one entry at a time."""

    label: str
    required: bool = True
    rows: int = 1


@frozen(kw_only=True)
class Action(Generic[R]):
    """One thing that a button does to an entry."""

    name: str
    question: str = ""
    words: Words
    free_words: Words | None = None  # These replace `words` when no money is at stake.
    done: str
    applies: Callable[[Entry[R]], bool]
    perform: Callable[[Backend, R, str], Awaitable[object]]  # The last argument is the text.
    stake: Callable[[Entry[R]], Sum | None] = lambda entry: entry.price
    field: TextField | None = None
    is_primary: bool = False

    @property
    def needs_text(self) -> bool:
        return self.field is not None and self.field.required

    def words_for(self, money: str) -> Words:
        return self.words if money or self.free_words is None else self.free_words


_TRANSACTION = TextField("Transaction hash")
_RESULT = TextField("Result", rows=3)
_FAILURE = TextField("Reason for the buyer", required=False)
_NOTE = TextField("Note for the timeline", required=False)


# Sales.


def _sale_allows(entry: Entry[Admission], event: sale_events.Event) -> bool:
    try:
        sale_rules.step(entry.record, event, entry.record.updated_at)
    except Refused:
        return False
    return True


def _can_resolve(entry: Entry[Admission]) -> bool:
    failure = sale_events.Resolve(State("failed", error=DEFAULT_FAILURE))
    return entry.is_unresolved and _sale_allows(entry, failure)


def _is_plain(entry: Entry[Admission]) -> bool:
    return entry.hire is None and entry.record.is_sale


def _held(entry: Entry[Admission]) -> Sum | None:
    payment = entry.record.payment
    return entry.price if payment is not None and payment.state == "settled" else None


def _refundable(entry: Entry[Admission]) -> Sum | None:
    payment = entry.record.payment
    return Sum(payment.refund.units, entry.price.unit) if payment and entry.price else None


def _is_undecided(state: str, entry: Entry[Admission]) -> bool:
    payment = entry.record.payment
    if payment is None or payment.price.network == mock.NETWORK or entry.record.restored:
        return False
    return entry.is_unresolved and payment.state == state


def _complete(backend: Backend, sale: Admission, result: str) -> Awaitable[object]:
    return backend.provider.operator.resolve(sale.key, State("completed", result_ref=result))


def _fail(backend: Backend, sale: Admission, reason: str) -> Awaitable[object]:
    outcome = State("failed", error=reason or DEFAULT_FAILURE)
    return backend.provider.operator.resolve(sale.key, outcome)


def _record(finding: Finding, backend: Backend, sale: Admission, text: str) -> Awaitable[object]:
    return backend.provider.operator.decide_payment(sale.key, finding, text or None)


_NEVER_AGAIN = "The task never runs again."
_NO_MONEY = f"No money moves. {_NEVER_AGAIN}"

SALE_ACTIONS: tuple[Action[Admission], ...] = (
    Action(
        name="refund",
        question="Refund {what}?",
        words=Words("Refund {sum}", "{sum} goes back to whoever paid. This cannot be undone."),
        done="Issued a refund of {sum} for {what}.",
        applies=lambda entry: _sale_allows(entry, sale_events.Refund()),
        perform=lambda backend, sale, _: backend.provider.operator.refund(
            sale.key, REFUND_WAIT_SECS
        ),
        stake=_refundable,
        is_primary=True,
    ),
    Action(
        name="cancel",
        question="Cancel {what}?",
        words=Words(
            "Cancel and refund {sum}",
            f"The work stops, and {{sum}} goes back to whoever paid. {_NEVER_AGAIN}",
        ),
        free_words=Words("Cancel; nothing was paid", f"The work stops. {_NO_MONEY}"),
        done="Cancelled {what}.",
        applies=lambda entry: _sale_allows(entry, sale_events.Abort()),
        perform=lambda backend, sale, _: backend.provider.operator.cancel(sale.key),
    ),
    Action(
        name="fail",
        question="Record {what} as failed?",
        words=Words(
            "Mark as failed and keep {sum}",
            f"This node keeps {{sum}}, and the buyer gets no result and no refund. {_NEVER_AGAIN}",
        ),
        free_words=Words("Mark as failed; no money moves", _NO_MONEY),
        done="Recorded {what} as failed.",
        applies=lambda entry: (
            _can_resolve(entry) and not entry.hire and entry.record.phase is not Phase.FINISHED
        ),
        perform=_fail,
        stake=_held,
        field=_FAILURE,
    ),
    Action(
        name="complete",
        question="Record {what} as completed?",
        words=Words(
            "Mark as completed and keep {sum}",
            f"This node keeps {{sum}}, and the buyer gets your text as the result. {_NEVER_AGAIN}",
        ),
        free_words=Words("Mark as completed; no money moves", _NO_MONEY),
        done="Recorded {what} as completed.",
        applies=lambda entry: (
            _can_resolve(entry) and _is_plain(entry) and entry.record.phase is not Phase.FINISHED
        ),
        perform=_complete,
        stake=_held,
        field=_RESULT,
    ),
    Action(
        name="close",
        question="Close {what}?",
        words=Words("Close and keep {sum}", "This node keeps {sum}, and the outcome stands."),
        free_words=Words("Close; no money moves", "The outcome stands, and no money moves."),
        done="Closed {what}.",
        applies=lambda entry: _can_resolve(entry) and entry.record.phase is Phase.FINISHED,
        perform=lambda backend, sale, _: _complete(backend, sale, "the outcome stands"),
        stake=_held,
    ),
    Action(
        name="credit",
        question="Credit {what} to its balance?",
        words=Words("Credit {sum} to the balance", "Whoever paid can then spend {sum}."),
        done="Credited {sum}.",
        applies=lambda entry: (
            (_can_resolve(entry) and entry.record.is_funding and _held(entry) is not None)
            and not entry.record.is_credited
        ),
        perform=lambda backend, sale, _: _complete(backend, sale, "credited"),
    ),
    Action(
        name="decline",
        question="Record {what} as failed?",
        words=Words(
            "Mark as failed and return {sum}",
            "The hire is cancelled, and the hold of {sum} goes back to the client.",
        ),
        done="Recorded {what} as failed.",
        applies=lambda entry: _can_resolve(entry) and entry.hire is not None,
        perform=_fail,
        field=_FAILURE,
        is_primary=True,
    ),
    Action(
        name="deliver",
        question="Deliver this result?",
        words=Words(
            "Deliver a result; {sum} stays on hold",
            "The client gets your text as the result, and pays {sum} on accepting it.",
        ),
        done="Delivered the result.",
        applies=lambda entry: _can_resolve(entry) and entry.hire is not None,
        perform=_complete,
        field=_RESULT,
    ),
    Action(
        name="arrived",
        question="Record that the payment arrived?",
        words=Words(
            "Record that {sum} arrived",
            "The sale counts as paid with {sum}. Do this only if the chain shows the transfer.",
        ),
        done="Recorded that {sum} arrived.",
        applies=partial(_is_undecided, "settling"),
        perform=partial(_record, "paid"),
        field=_TRANSACTION,
    ),
    Action(
        name="never_arrived",
        question="Record {what} as not paid?",
        words=Words(
            "Record that {sum} never arrived",
            "The daemon stops waiting for {sum}, and no work is done for it. "
            "Do this only if the chain shows no transfer.",
        ),
        done="Recorded that {sum} never arrived.",
        applies=partial(_is_undecided, "settling"),
        perform=partial(_record, "not_paid"),
    ),
    Action(
        name="refund_sent",
        question="Record that the refund was sent?",
        words=Words(
            "Record that {sum} was returned",
            "No money moves. The buyer is told that this transaction returned {sum}, "
            "and the daemon stops sending the refund.",
        ),
        done="Recorded that {sum} was returned.",
        applies=partial(_is_undecided, "refund_owed"),
        perform=partial(_record, "refunded"),
        stake=_refundable,
        field=_TRANSACTION,
    ),
    Action(
        name="refund_kept",
        question="End this refund without sending it?",
        words=Words(
            "End the refund and keep {sum}",
            "This node keeps {sum}, and the buyer is told that no refund will come. "
            "Do this only if the refund cannot be sent. This cannot be undone.",
        ),
        done="Ended the refund, and kept {sum}.",
        applies=partial(_is_undecided, "refund_owed"),
        perform=partial(_record, "kept"),
        stake=_refundable,
    ),
)


# Purchases.


def _is_awaiting(entry: Entry[Order]) -> bool:
    return entry.record.phase is OrderPhase.AWAITING and not entry.record.restored


def _can_decide(resolution: Resolution, entry: Entry[Order]) -> bool:
    try:
        order_rules.step(entry.record, order_events.Resolve(resolution), entry.record.updated_at)
    except Refused:
        return False
    return entry.is_unresolved


def _decide(resolution: Resolution, backend: Backend, order: Order, note: str) -> Awaitable[object]:
    return backend.requester.resolve(order.key, resolution, note)


def _approve(backend: Backend, order: Order, note: str) -> Awaitable[object]:
    shown = order.quoted.price.amount if order.quoted else None
    return backend.requester.approve(order.key, note, shown)


def _can_withdraw(entry: Entry[Order]) -> bool:
    order = entry.record
    is_open = order.phase is not OrderPhase.REFUSED or order.driven
    is_unpaid = order.phase in order_rules.UNPAID and order.live_until is None
    return is_unpaid and is_open and not order.restored and not _is_awaiting(entry)


async def _cancel(backend: Backend, order: Order, note: str) -> None:
    order, is_stopped = await backend.requester.cancel(order.key)
    if not is_stopped:
        why = order.refusal.message if order.refusal else "the task had ended already"
        raise Refused("wrong_state", f"the task was not cancelled: {why}")


async def _try_again(backend: Backend, order: Order, note: str) -> None:
    requester = backend.requester
    if order.phase is OrderPhase.PAYING:
        order = await requester.purchase(order.key)
    elif order_rules.may_submit(order):
        order = await requester.submit(order.key)
    elif order.download in ("due", "gone"):
        await requester.fetch_result(order)
        return
    else:
        order = await requester.status(order.key)
    if order.refusal is not None:
        raise Refused(order.refusal.reason, order.refusal.message)


PURCHASE_ACTIONS: tuple[Action[Order], ...] = (
    Action(
        name="approve",
        question="Approve {what}?",
        words=Words(
            "Approve and pay {sum}",
            "This node pays {sum} for the work. Only the seller can return a payment.",
        ),
        done="Approved {sum} for {what}.",
        applies=_is_awaiting,
        perform=_approve,
        is_primary=True,
    ),
    Action(
        name="deny",
        question="Deny {what}?",
        words=Words("Deny and pay nothing", "Nothing is paid, and the work is not done."),
        done="Denied {what}. Nothing was paid.",
        applies=_is_awaiting,
        perform=lambda backend, order, note: backend.requester.deny(order.key, note),
    ),
    Action(
        name="withdraw",
        question="Cancel {what}?",
        words=Words("Cancel and pay nothing", "Nothing is paid, and the work is not done."),
        done="Cancelled {what}.",
        applies=_can_withdraw,
        perform=_cancel,
    ),
    Action(
        name="cancel",
        question="Cancel {what}?",
        words=Words(
            "Cancel and give up {sum}",
            "The work stops, and the seller keeps {sum}, unless the work had not begun.",
        ),
        free_words=Words("Cancel; nothing was paid", "The work stops. No money moves."),
        done="Cancelled {what}.",
        applies=lambda entry: (
            entry.record.phase is OrderPhase.SUBMITTED and not entry.record.restored
        ),
        perform=_cancel,
    ),
    Action(
        name="retry",
        words=Words("Ask the seller again; no new charge"),
        done="Asked the seller about {what}.",
        applies=lambda entry: (
            entry.is_unresolved
            and not entry.record.restored
            and entry.record.phase is not OrderPhase.AMBIGUOUS
        ),
        perform=_try_again,
        is_primary=True,
    ),
    Action(
        name="paid",
        question="Record {what} as paid?",
        words=Words(
            "Record that {sum} was paid",
            "No money moves. {sum} counts as spent, and the task can go on.",
        ),
        done="Recorded {what} as paid.",
        applies=partial(_can_decide, "paid"),
        perform=partial(_decide, "paid"),
        field=_NOTE,
    ),
    Action(
        name="not_paid",
        question="Record {what} as not paid?",
        words=Words(
            "Record that {sum} was not paid",
            "{sum} stops counting as spent, and the task can be bought again. "
            "If the payment did leave this node, buying again pays twice.",
        ),
        free_words=Words("Record that nothing was paid", "The task can be bought again."),
        done="Recorded {what} as not paid.",
        applies=partial(_can_decide, "not_paid"),
        perform=partial(_decide, "not_paid"),
        field=_NOTE,
    ),
    Action(
        name="close",
        question="Close {what}?",
        words=Words(
            "Close and write off {sum}",
            "{sum} stays counted as spent, and the daemon stops asking the seller for the result. "
            "A refund that arrives later is still recorded.",
        ),
        free_words=Words("Close; nothing was paid", "The daemon stops asking for the result."),
        done="Closed {what}.",
        applies=partial(_can_decide, "closed"),
        perform=partial(_decide, "closed"),
        stake=lambda entry: entry.price if entry.record.charged else None,
        field=_NOTE,
    ),
)


# Payouts.


async def _end_payout(backend: Backend, payout: Payout, transaction: str) -> None:
    """Record the transaction that sent a payout, or cancel the payout if there is none."""
    if (market := backend.market) is None:
        raise Refused("no_market", "this node hosts no market any more")
    if transaction:
        sent = RecordPayout(payout=payout.id, transaction=transaction)
        await market.perform(operations.RECORD_PAYOUT, sent, None, None)
    else:
        await market.perform(operations.CANCEL_PAYOUT, CancelPayout(payout=payout.id), None, None)


PAYOUT_ACTIONS: tuple[Action[Payout], ...] = (
    Action(
        name="cancel",
        question="Cancel {what}?",
        words=Words(
            "Cancel and return {sum} to the balance",
            "{sum} goes back to the profile's balance, once the chain shows that the payout can "
            "no longer be sent.",
        ),
        done="{sum} returns to the balance once the payout can no longer be sent.",
        applies=lambda entry: entry.record.is_owed and not entry.record.cancel_asked,
        perform=_end_payout,
        is_primary=True,
    ),
    Action(
        name="sent",
        question="Record that the payout was sent?",
        words=Words(
            "Record that {sum} was sent",
            "No money moves. {sum} counts as paid out by this transaction, and the daemon stops "
            "sending the payout.",
        ),
        done="Recorded that {sum} was sent.",
        applies=lambda entry: entry.record.is_owed,
        perform=_end_payout,
        field=_TRANSACTION,
    ),
)

ACTIONS: dict[Kind, tuple[Action[Any], ...]] = {
    "sale": SALE_ACTIONS,
    "purchase": PURCHASE_ACTIONS,
    "payout": PAYOUT_ACTIONS,
}
