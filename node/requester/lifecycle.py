"""The rules for how an order changes, and for which step it needs next. They do no I/O.

Theory of operation
===================

An order is the requester's record of one task at one provider. Everything that happens to an order
is an event from `events.py`. `step` takes an order and an event, and does one of three things:

- It returns a new order, with one more line in its history.
- It returns the same object, if the event repeats what is known or was overtaken by a later one.
- It raises Refused, if the event is not allowed in the order's phase.

The caller commits the new order before it acts on the change. Any step can therefore be repeated
after a crash, starting from what the journal says.

The usual paths
---------------

    paid:  prepared --Paying--> paying --ReceiptReceived--> paid --Observed--> submitted
    free:  prepared --Observed--> submitted
    both:  submitted --Observed--> finished

An order that `buy` began is stored as `waiting` if its provider is busy, or before its inputs are
uploaded. Such an order is prepared when its turn comes, also after a restart.

A provider without a catalog has no journal either, so after a restart it would run a repeated
submit again. An order with such a provider is stored as `submitting` before the submit is sent.
From then on the requester only asks for the task's status.

An order that `fetch` began has an x402 server as its provider, and takes the same paths. One HTTP
request both pays and submits, and `web/steps.py` turns the reply into the same events.

The rule for money
------------------

The phases in `UNPAID` are those in which no payment has left this node. There the order may be
prepared again with a new quote, wait for the operator's approval, be denied, or be withdrawn.

Once `Paying` is committed, money may move. The same commit counts the price against the daily
limits, by setting `spent_on`. After that only the stored payload is ever sent, so a retry cannot
pay twice. A provider's refusal does not prove that no money moved, and leads to `funds_ambiguous`.
Only the chain (`Unpaid`) or the operator (`Resolve`) can make the order payable again.

An order that a prepaid balance pays has a voucher in place of a quote and a payload, and sending
the voucher also submits the task. The provider keeps that balance, so its refusal of a voucher is
final, and is an `Unpaid` too.

When something goes wrong
-------------------------

    prepared --AttemptRefused--> refused --Prepared--> prepared
    prepared --ApprovalNeeded--> awaiting_approval --Approve--> prepared, or --Deny--> denied
    paying --AttemptRefused--> funds_ambiguous --Transferred--> paid, or --Unpaid--> refused
    paid --AttemptRefused--> unexecutable
    submitted --Lost--> interrupted
    any order with a quote --Refunded--> refunded
    any order that is not settled --Resolve("closed")--> closed

`Stalled` leaves the phase as it is, and only records why the order is not moving. The phases in
`SETTLED` are final, except that a refund can still arrive.

Fields that matter beside the phase
-----------------------------------

- `driven` is set by `buy`. The daemon pays and submits on its own only for a driven order.
- `restored` marks an order from a backup, which may have been paid or run since the backup was
  made. Such an order takes only a refund or the operator's resolution.
- `live_until` is set when the operator resolves a payment as not paid while its authorization can
  still be used. No new payment is made until the first one is known to have expired unused.
- `lacks_receipt` says that the chain showed the payment before the provider did.
- `question` is the task's latest question. It is open until the task ends or `has_replied` is set.
- `download` is `due` from the end of a task until the daemon has fetched a `blob:` result.
- `refund_due` is what the provider has said that it will return, until that has arrived.
- `refund_claim` holds a refund note until the chain confirms the refund.
- `remainder` is the part of a metered price that has come back. It leaves the phase as it is.

After each change, `indexed` works out from when the order is listed in the unresolved queue, and
whether the daemon must look at the order after a restart. `next_step` tells the driver what to do.
"""

from typing import Literal, TypedDict, Unpack

from attrs import frozen
from msgspec.structs import replace

from tallynode.config.tokens import EVM
from tallynode.journal.orders import (
    IN_DOUBT,
    SETTLED,
    Approval,
    Download,
    Order,
    OrderPhase,
    Quoted,
    RefundClaim,
    Refusal,
    WebRequest,
)
from tallynode.journal.values import AT_ONCE, SECOND, day_of, noted
from tallynode.node.requester import events
from tallynode.node.requester.refusals import BUSY
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import OUTCOME_UNKNOWN, PAID_NOT_STARTED, Brief, Offer, State
from tallynode.wire.a2a.live import Question
from tallynode.wire.admin.common import PRICE_CHANGED
from tallynode.wire.artifacts import digest_of
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import exact
from tallynode.wire.payments.evm import Authorization

Step = Literal["prepare", "purchase", "reconcile", "submit", "status", "download"]

# These are how long an order whose money is out may go without news before the operator is told.
PAYING_GRACE_NS = 10 * SECOND
SILENCE_GRACE_NS = 300 * SECOND
REFUND_GRACE_NS = 3600 * SECOND

UNPAID = (OrderPhase.WAITING, OrderPhase.PREPARED, OrderPhase.REFUSED, OrderPhase.AWAITING)
_PREPARABLE = (OrderPhase.WAITING, OrderPhase.PREPARED, OrderPhase.REFUSED)
_UNSTARTED = (*IN_DOUBT, OrderPhase.PAID, OrderPhase.UNEXECUTABLE)


class OrderChanges(TypedDict, total=False):
    """The fields of an Order that an event may set. mypy checks each name and type against this."""

    phase: OrderPhase
    brief: Brief
    offer: Offer | None
    quoted: Quoted | None
    web: WebRequest | None
    driven: bool
    max_price: str | None
    wait_until: int | None
    approval: Approval | None
    spent_on: int | None
    lacks_receipt: bool
    live_until: int | None
    billing_event: str | None
    transaction: str | None
    accepted: bool
    state: State | None
    question: Question | None
    has_replied: bool
    download: Download | None
    refusal: Refusal | None
    refund_claim: RefundClaim | None
    refund_note: str | None
    refund_due: str | None
    remainder: str | None
    restored: bool


@frozen
class OrderTransition:
    """What an event does to an order. The order's refusal is cleared unless `changes` sets one."""

    note: str  # This is the line for the order's history.
    changes: OrderChanges


def _change(note: str, /, **changes: Unpack[OrderChanges]) -> OrderTransition:
    return OrderTransition(note, changes)


def begin(provider: int, prepared: events.Prepared, drive: events.Drive | None, now: int) -> Order:
    """Return a new order, from the outcome of its first prepare."""
    blank = Order(
        provider=provider,
        brief=prepared.brief,
        phase=OrderPhase.PREPARED,
        updated_at=now,
        driven=drive is not None,
        max_price=drive.max_price if drive else None,
        wait_until=drive.deadline(now) if drive else None,
    )
    return step(blank, prepared, now)


def begin_waiting(
    provider: int,
    brief: Brief,
    drive: events.Drive,
    busy: Refusal | None,
    now: int,
    *,
    driven: bool,
) -> Order:
    """Return a new order that has no slot yet. Without `busy`, it is about to upload its inputs."""
    return Order(
        provider=provider,
        brief=brief,
        phase=OrderPhase.WAITING,
        updated_at=now,
        driven=driven,
        max_price=drive.max_price,
        wait_until=drive.deadline(now),
        refusal=busy,
        history=((now, f"waiting: {busy.message}" if busy else "sending the inputs"),),
    )


def begin_top_up(provider: int, brief: Brief, now: int) -> Order:
    """Return a new order that tops up a prepaid balance. The driver prepares and pays it."""
    return Order(
        provider=provider,
        brief=brief,
        phase=OrderPhase.WAITING,
        updated_at=now,
        driven=True,
        history=((now, "topping up the prepaid balance"),),
    )


def begin_returned(provider: int, brief: Brief, quoted: Quoted, now: int) -> Order:
    """Return the order for a prepaid balance that the provider has sent back by itself."""
    return Order(
        provider=provider,
        brief=brief,
        phase=OrderPhase.FINISHED,
        updated_at=now,
        quoted=quoted,
        spent_on=day_of(now),
        accepted=True,
        state=State("completed", result_ref=f"withdrawn {quoted.price}"),
        refund_due=quoted.price.amount,
        history=((now, "the provider has returned the unused balance"),),
    )


def begin_fetch(
    provider: int, brief: Brief, request: WebRequest, drive: events.Drive, now: int
) -> Order:
    """Return a new order for an x402 server, before the server has been asked for its price."""
    return Order(
        provider=provider,
        brief=brief,
        web=request,
        phase=OrderPhase.PREPARED,
        updated_at=now,
        driven=True,
        max_price=drive.max_price,
    )


def step(order: Order, event: events.Event, now: int) -> Order:
    """Return the order after `event`, or the same object if nothing changes. Raises Refused."""
    if order.restored and not isinstance(
        event, events.Resolve | events.RefundClaimed | events.Refunded
    ):
        raise restored_error()
    if (transition := _transition(order, event, now)) is None:
        return order
    changes = transition.changes
    changes.setdefault("refusal", None)
    if order.live_until is not None and changes.get("phase", order.phase) is not OrderPhase.REFUSED:
        changes["live_until"] = None
    if (state := changes.get("state")) and state != order.state and digest_of(state.result_ref):
        changes["download"] = "due" if state.state == "completed" else None
    history = noted(order.history, now, transition.note)
    return indexed(replace(order, updated_at=now, history=history, **changes))


def restored_error() -> Refused:
    return Refused("restored", "this order comes from a backup; settle it with `order resolve`")


def payment_live_error(live_until: int, now: int) -> Refused:
    secs_left = (live_until - now) // SECOND
    what = f"can still be settled for {secs_left} s" if secs_left > 0 else "has only just ended"
    return Refused("payment_live", f"this order's last payment {what}; try later, or use `buy`")


def _wrong_state(order: Order) -> Refused:
    return Refused("wrong_state", f"this order is {order.phase}")


def _transition(order: Order, event: events.Event, now: int) -> OrderTransition | None:
    """Return what the event changes, or None if it changes nothing. Raises Refused."""
    if order.live_until is not None:
        match event:
            case events.Prepared() | events.Withdraw() | events.Deny():
                raise payment_live_error(order.live_until, now)
            case events.Unpaid():
                return _change("its last payment has ended unused", live_until=None)
            case events.Transferred(transaction) | events.ReceiptReceived(_, transaction):
                return _change(
                    "paid after all",
                    phase=OrderPhase.PAID,
                    transaction=transaction,
                    lacks_receipt=True,
                    spent_on=day_of(now),
                )
    match event:
        case events.Prepared() | events.Drive() | events.ApprovalNeeded() | events.Withdraw():
            return _on_preparation(order, event, now)
        case (
            events.Paying()
            | events.Signed()
            | events.ReceiptReceived()
            | events.Transferred()
            | events.Unpaid()
        ):
            return _on_payment(order, event, now)
        case events.Observed(state):
            return _on_task_state(order, state)
        case events.ResultUrlReceived(url):
            if order.web is None or order.web.result_url == url:
                return None
            return _change("the result will follow", web=replace(order.web, result_url=url))
        case events.Asked(question):
            # A question that has its reply is remembered, because a late report may still name it.
            if order.phase is not OrderPhase.SUBMITTED or question == order.question:
                return None
            if question is not None:
                return _change(f"question {question.number}", question=question, has_replied=False)
            return None if order.has_replied else _change("question withdrawn", question=None)
        case events.Replied(question):
            if order.question != question or order.has_replied:
                return None
            note = f"replied to question {question.number}"
            return _change(note, has_replied=True, refusal=order.refusal)
        case events.Downloaded() | events.DownloadFailed():
            return _on_download(order, event)
        case events.Sending():
            if order.phase is not OrderPhase.PREPARED or order.quoted is not None:
                raise _wrong_state(order)
            return _change("submitting", phase=OrderPhase.SUBMITTING)
        case events.Stalled() | events.AttemptRefused() | events.NotSent() | events.Lost():
            return _on_failure(order, event)
        case events.RefundDue(amount):
            return _on_refund_due(order, amount)
        case events.RefundClaimed() | events.Refunded():
            return _on_refund(order, event)
        case events.Approve() | events.Deny():
            return _on_approval(order, event, now)
        case events.Resolve():
            return _on_resolution(order, event, now)
        case events.Restored():
            if order.phase is OrderPhase.REFUNDED:
                return None  # The money is back, so nothing is at stake.
            if order.phase is OrderPhase.FINISHED and order.download and not order.refund_claim:
                return None  # Only the result is missing, and fetching that again is harmless.
            if not order.unfinished:
                raise _wrong_state(order)
            return _change("restored from a backup", restored=True, refusal=order.refusal)


def _on_preparation(order: Order, event: events.Event, now: int) -> OrderTransition | None:
    match order.phase, event:
        case phase, events.Prepared(brief, offer, quoted) if phase in _PREPARABLE:
            return _change(
                f"quoted {quoted.label}" if quoted else "prepared",
                phase=OrderPhase.PREPARED,
                brief=brief,
                offer=offer,
                quoted=quoted,
                refund_due=None,
                remainder=None,
                refund_claim=None,
            )
        case phase, events.Drive(max_price) as drive:
            wait_until = drive.deadline(now) if phase in UNPAID else order.wait_until
            is_same = (order.max_price, order.wait_until) == (max_price, wait_until)
            if (order.driven and is_same) or phase in SETTLED:
                return None
            is_stale = phase in _PREPARABLE and not waits_for_slot(order)
            return _change(
                "followed by buy",
                driven=True,
                max_price=max_price,
                wait_until=wait_until,
                refusal=None if is_stale else order.refusal,
            )
        case OrderPhase.PREPARED, events.ApprovalNeeded(refusal) if order.quoted:
            return _change("awaiting approval", phase=OrderPhase.AWAITING, refusal=refusal)
        case phase, events.Withdraw() if phase in UNPAID:
            return _change("withdrawn", phase=OrderPhase.FINISHED, state=State("cancelled"))
    raise _wrong_state(order)


def _on_payment(order: Order, event: events.Event, now: int) -> OrderTransition | None:
    quoted = order.quoted
    match order.phase, event:
        case OrderPhase.PREPARED, events.Paying() if quoted:
            return _change("paying", phase=OrderPhase.PAYING, spent_on=day_of(now))
        case OrderPhase.PAYING, events.Signed(payload, decided_by) if quoted and is_unsigned(order):
            return _change("signed", quoted=replace(quoted, payload=payload, decided_by=decided_by))
        case phase, events.ReceiptReceived(billing_event, transaction, defect) if (
            quoted and phase not in UNPAID
        ):
            return _change(
                f"paid, but {defect}" if defect else f"paid {quoted.label}",
                phase=OrderPhase.PAID if phase is OrderPhase.PAYING else phase,
                billing_event=billing_event,
                transaction=order.transaction or transaction,
                lacks_receipt=False,
            )
        case OrderPhase.PAYING | OrderPhase.AMBIGUOUS, events.Transferred(transaction) if quoted:
            return _change(
                f"paid {quoted.label}, as the chain shows",
                phase=OrderPhase.PAID,
                transaction=transaction,
                lacks_receipt=True,
            )
        case OrderPhase.PAYING | OrderPhase.AMBIGUOUS, events.Unpaid(refusal):
            return _change(
                f"refused: {refusal.message}",
                phase=OrderPhase.REFUSED,
                refusal=refusal,
                spent_on=None,
                driven=order.driven and refusal.retryable,
                refund_claim=None,
            )
        case _, events.Transferred() | events.Unpaid():
            return None  # The doubt was settled while the chain was being asked.
    raise _wrong_state(order)


def _on_task_state(order: Order, state: State) -> OrderTransition | None:
    """Follow the provider's report, unless the report is stale or cannot be about this order."""
    note = state.state if state.detail is None else f"{state.state}: {state.detail}"
    known = order.state
    has_ended = known is not None and known.ended and known.state != "interrupted"
    unpaid = cannot_start(order) or order.phase is OrderPhase.DENIED
    if has_ended or state.state == "requested" or unpaid or is_unsigned(order):
        return None
    never_ran = state.state == "interrupted" and state.detail != OUTCOME_UNKNOWN
    if order.phase in SETTLED or (order.phase in _UNSTARTED and never_ran):
        return None if state == known else _change(note, state=state, refusal=order.refusal)
    if state.state == "interrupted":
        phase = OrderPhase.INTERRUPTED
    else:
        phase = OrderPhase.FINISHED if state.ended else OrderPhase.SUBMITTED
    if (phase, state, None) == (order.phase, known, order.refusal):
        return None
    if order.phase is OrderPhase.INTERRUPTED and not state.ended and not may_submit(order):
        return None  # This reply was sent before the task was interrupted, and arrived late.
    transition = _change(note, phase=phase, state=state, accepted=True)
    is_owed = order.is_withdrawal or (order.is_top_up and state.state != "completed")
    if is_owed and order.quoted and phase is OrderPhase.FINISHED:
        # Whatever the provider says, this money stays in transit, which bars further top-ups.
        transition.changes["refund_due"] = order.quoted.price.amount
    return transition


def _on_download(
    order: Order, event: events.Downloaded | events.DownloadFailed
) -> OrderTransition | None:
    if isinstance(event, events.Downloaded):
        download: Download = "text" if event.is_text else "kept"
        return None if order.download == download else _change("result fetched", download=download)
    refusal = event.refusal
    if order.download != "due" or refusal == order.refusal:
        return None
    note = f"result not fetched: {refusal.message}"
    return _change(note, refusal=refusal, download="due" if refusal.retryable else "gone")


def _on_failure(order: Order, event: events.Event) -> OrderTransition | None:
    match order.phase, event:
        case phase, events.AttemptRefused(refusal) if phase in (
            *_PREPARABLE,
            OrderPhase.SUBMITTING,
        ):
            driven = order.driven and refusal.retryable
            waits = driven and (refusal.reason == BUSY or phase is OrderPhase.WAITING)
            phase = OrderPhase.WAITING if waits else OrderPhase.REFUSED
            if (order.phase, order.refusal, order.driven) == (phase, refusal, driven):
                return None
            return _change(
                f"{phase}: {refusal.message}", phase=phase, refusal=refusal, driven=driven
            )
        case OrderPhase.PAYING, events.AttemptRefused(refusal):
            note = f"payment refused: {refusal.message}"
            return _change(note, phase=OrderPhase.AMBIGUOUS, refusal=refusal)
        case OrderPhase.PAID | OrderPhase.UNEXECUTABLE, events.AttemptRefused(refusal):
            note = f"submit refused: {refusal.message}"
            return _change(note, phase=OrderPhase.UNEXECUTABLE, refusal=refusal)
        case phase, events.Stalled(refusal) if phase not in (*SETTLED, OrderPhase.UNEXECUTABLE):
            return None if refusal == order.refusal else _change(refusal.message, refusal=refusal)
        case OrderPhase.SUBMITTING, events.NotSent(refusal):
            return _change(refusal.message, phase=OrderPhase.PREPARED, refusal=refusal)
        case OrderPhase.SUBMITTING | OrderPhase.SUBMITTED, events.Lost(refusal):
            state = State("interrupted", detail=OUTCOME_UNKNOWN)
            return _change(
                refusal.message, phase=OrderPhase.INTERRUPTED, state=state, refusal=refusal
            )
        case _, events.Lost() if lacks_final_state(order):
            return _change("the provider did not say how the task ended", state=None)
    return None  # The order has moved on since the step that failed began.


def _on_refund_due(order: Order, amount: int) -> OrderTransition | None:
    is_known = order.refund_due is not None or order.remainder is not None
    if (
        order.quoted is None
        or order.spent_on is None
        or is_known
        or order.phase is OrderPhase.CLOSED
        or (order.is_top_up and order.is_completed)
    ):
        return None
    due = replace(order.quoted.price, amount=str(min(amount, order.quoted.price.units)))
    return _change(f"a refund of {due} is due", refund_due=due.amount, refusal=order.refusal)


def _on_refund(
    order: Order, event: events.RefundClaimed | events.Refunded
) -> OrderTransition | None:
    if order.quoted is None:
        raise _wrong_state(order)
    if order.phase is OrderPhase.REFUNDED:
        return None
    remainder = event.remainder if isinstance(event, events.Refunded) else event.claim.remainder
    if remainder is not None and (order.remainder is not None or order.spent_on is None):
        return None
    if remainder is not None and order.transfer:
        return None  # A top-up or a withdrawal is owed in full, until the operator closes it.
    if isinstance(event, events.Refunded) and remainder is not None:
        returned = replace(order.quoted.price, amount=remainder)
        return _change(
            f"refunded the unused {returned}"
            if returned.units
            else "the provider cannot send the refund, and keeps the money",
            remainder=remainder,
            refund_note=event.note,
            refund_due=None,
            refund_claim=None,
            refusal=order.refusal,
            restored=order.restored and order.phase is not OrderPhase.FINISHED,
        )
    if isinstance(event, events.Refunded):
        return _change(
            f"refunded {order.quoted.label}",
            phase=OrderPhase.REFUNDED,
            refund_note=event.note,
            download=None if _lacks_result(order) else order.download,
            refusal=order.refusal,
            spent_on=None,
            restored=False,
            refund_due=None,
            refund_claim=None,
        )
    claim, earlier = event.claim, order.refund_claim
    if earlier is not None:
        if earlier.note == claim.note:
            return None
        # A provider must not keep the order out of the unresolved queue by sending new notes.
        claim = replace(claim, decided_by=earlier.decided_by)
    note = f"the provider says that it refunded this, in {claim.transaction}"
    return _change(note, refund_claim=claim, refusal=order.refusal)


def _on_approval(
    order: Order, event: events.Approve | events.Deny, now: int
) -> OrderTransition | None:
    remark = f": {event.note}" if event.note else ""
    if (quoted := order.quoted) is None:
        raise Refused("wrong_state", "this order is free, so there is no price to decide on")
    match order.phase, event:
        case OrderPhase.DENIED, events.Deny():
            return None
        case phase, events.Deny() if phase in UNPAID:
            refusal = Refusal("denied", f"the operator denied this purchase{remark}", False)
            note = f"operator: denied {quoted.label}{remark}"
            return _change(note, phase=OrderPhase.DENIED, refusal=refusal, approval=None)
        case phase, events.Approve(price=stated):
            is_approved = order.approval is not None and order.approval.covers(quoted.price)
            has_risen = order.approval is not None and not is_approved
            if stated not in (quoted.price.amount, quoted.label) and (stated or has_risen):
                why = (
                    f"the price is now {quoted.label}; to agree, state that price when you approve"
                )
                raise Refused(PRICE_CHANGED, why)
            if is_approved and phase is not OrderPhase.AWAITING:
                return None
            if phase in (OrderPhase.AWAITING, OrderPhase.PREPARED):
                approval = Approval(quoted.price, now, event.note)
                note = f"operator: approved {quoted.label}{remark}"
                return _change(note, phase=OrderPhase.PREPARED, approval=approval)
    raise Refused("wrong_state", f"this order is {order.phase}, and waits for no approval")


def _on_resolution(order: Order, event: events.Resolve, now: int) -> OrderTransition:
    note = f"operator: {event.resolution.replace('_', ' ')}"
    note += f": {event.note}" if event.note else ""
    phase = order.phase
    match event.resolution:
        case "paid" if order.quoted and phase in (*IN_DOUBT, *UNPAID):
            if order.restored or phase in IN_DOUBT or order.live_until:
                spent_on = day_of(now) if order.spent_on is None else order.spent_on
                return _change(note, phase=OrderPhase.PAID, spent_on=spent_on, restored=False)
        case "paid" if order.quoted and order.restored:
            return _change(note, refusal=order.refusal, restored=False)
        case "not_paid" if phase in IN_DOUBT or (order.restored and phase in UNPAID):
            live_until = order.live_until
            if (signed := authorization(order)) and now < signed.valid_before * SECOND:
                live_until = signed.valid_before * SECOND
            return _change(
                note,
                phase=OrderPhase.REFUSED,
                spent_on=None,
                driven=False,
                live_until=live_until,
                restored=False,
            )
        case "closed" if phase not in SETTLED or awaits_refund(order) or _lacks_result(order):
            return _change(
                note,
                phase=phase if phase in SETTLED else OrderPhase.CLOSED,
                refusal=order.refusal,
                download=None if _lacks_result(order) else order.download,
                refund_due=None,
                refund_claim=None,
                restored=False,
            )
    raise Refused("wrong_state", f"an order that is {phase} cannot be resolved this way")


def is_on_chain(order: Order) -> bool:
    """Say whether the order's payment is a transfer on a chain."""
    quoted = order.quoted
    return quoted is not None and quoted.price.network.startswith(EVM) and not quoted.prepaid


def authorization(order: Order) -> Authorization | None:
    """Return the EIP-3009 authorization in the order's payload, if the payload has one."""
    try:
        return exact.authorization_in(order.quoted.payload) if order.quoted else None
    except Malformed:  # The payment was never signed, is a voucher, or was imported from Net.
        return None


def is_unsigned(order: Order) -> bool:
    """Say whether the price counts against the limits while there is no payload to send yet."""
    return (
        order.phase is OrderPhase.PAYING and order.quoted is not None and not order.quoted.payload
    )


def open_question(order: Order) -> Question | None:
    """Return the question on which the order's task waits, if there is one."""
    is_running = order.phase is OrderPhase.SUBMITTED
    return order.question if is_running and not order.has_replied else None


def cannot_start(order: Order) -> bool:
    """Say whether the task is certainly not running, because it is unpaid or was never prepared."""
    never_prepared = order.offer is None and order.phase in (OrderPhase.WAITING, OrderPhase.REFUSED)
    return never_prepared or (order.quoted is not None and order.phase in UNPAID)


def waits_for_slot(order: Order) -> bool:
    """Say whether the order is unpaid, and is in the queue of a provider that was busy."""
    if not order.driven or order.restored or order.refusal is None:
        return False
    # A free task asks for its slot with the submit, so its order waits after it is prepared.
    is_free = order.phase is OrderPhase.PREPARED and order.quoted is None
    return order.phase is OrderPhase.WAITING or (is_free and order.refusal.reason == BUSY)


def has_waited_too_long(order: Order, now: int) -> bool:
    return waits_for_slot(order) and order.wait_until is not None and now >= order.wait_until


def is_given_up(order: Order) -> bool:
    """Say whether the order will not use the slot that its provider may have reserved for it."""
    if order.offer is None or order.accepted or order.live_until is not None:
        return False
    if order.phase is OrderPhase.REFUSED:
        return not (order.driven or (order.refusal and order.refusal.retryable))
    return order.phase in (OrderPhase.DENIED, OrderPhase.CLOSED)


def is_replaceable(order: Order) -> bool:
    """Say whether the order's task id may be used for other work.

    A voucher is stored before the provider has seen its task, so even an invalid input leaves an
    order. Nothing was paid for such an order, and its voucher can never be taken.
    """
    is_refused = order.phase is OrderPhase.REFUSED and order.refusal is not None
    is_task = order.is_prepaid and not order.is_withdrawal
    return is_refused and is_task and not (order.driven or order.restored)


def is_dormant(order: Order, now: int) -> bool:
    """Say whether the order is unresolved, and so unlikely to move that it is seldom checked."""
    if order.queue_from is None or now < order.queue_from:
        return False
    return order.phase is OrderPhase.INTERRUPTED or now >= order.updated_at + SILENCE_GRACE_NS


def awaits_refund(order: Order) -> bool:
    """Say whether the provider has promised or claimed a refund that has not been seen."""
    return order.refund_claim is not None or order.refund_due is not None


def _lacks_result(order: Order) -> bool:
    return order.download in ("due", "gone")


def may_submit(order: Order) -> bool:
    if order.quoted is None:
        return order.phase in (OrderPhase.PREPARED, OrderPhase.SUBMITTING)
    if order.phase is OrderPhase.INTERRUPTED:
        return order.state is not None and order.state.detail == PAID_NOT_STARTED
    return order.phase in (OrderPhase.PAID, OrderPhase.UNEXECUTABLE)


def lacks_final_state(order: Order) -> bool:
    """Say whether the refund note arrived before the report of how the task ended."""
    return order.phase is OrderPhase.REFUNDED and order.state is not None and not order.state.ended


def next_step(order: Order) -> Step | None:
    """Return the step that the daemon takes for this order without being asked, if any."""
    if order.restored:
        return None
    if order.download == "due":
        return "download"
    if order.web and order.refund_due and not order.refund_claim:
        return "status"  # A paywall cannot send a refund note, so the paywall is asked.
    match order.phase:
        case OrderPhase.SUBMITTED:
            return "status"
        case OrderPhase.SUBMITTING:
            return "submit"
        case OrderPhase.INTERRUPTED if order.quoted:
            return "status"  # The provider's operator may still say how the task ended.
        case OrderPhase.REFUNDED if lacks_final_state(order):
            return "status"
        case OrderPhase.REFUSED if order.live_until:
            return "reconcile"
        case OrderPhase.WAITING | OrderPhase.REFUSED if order.driven:
            return "prepare"
        case OrderPhase.PREPARED | OrderPhase.PAYING if order.driven and order.quoted:
            return "purchase"
        case OrderPhase.PAYING | OrderPhase.AMBIGUOUS if is_on_chain(order):
            return "reconcile"
        case OrderPhase.PREPARED | OrderPhase.PAID if order.driven:
            return "submit"
    return None


def _unresolved_since(order: Order) -> int | None:
    """Return the time from which the order's phase puts it in the unresolved queue, if any."""
    if order.restored:
        return AT_ONCE
    if order.download == "due" and order.refusal:
        return order.updated_at + SILENCE_GRACE_NS
    if order.quoted is None:
        return None
    match order.phase:
        case OrderPhase.FINISHED if order.download == "gone":
            return AT_ONCE
        case OrderPhase.PAYING | OrderPhase.AMBIGUOUS if order.quoted.decided_by is not None:
            return order.quoted.decided_by
        case OrderPhase.PAYING if is_unsigned(order):
            return order.updated_at + SILENCE_GRACE_NS
        case OrderPhase.AMBIGUOUS | OrderPhase.UNEXECUTABLE | OrderPhase.INTERRUPTED:
            return AT_ONCE
        case OrderPhase.PAYING:
            return AT_ONCE if order.refusal else order.updated_at + PAYING_GRACE_NS
        case OrderPhase.PAID:
            if order.state is not None:
                return AT_ONCE
            return min(order.quoted.reserved_until, order.updated_at + SILENCE_GRACE_NS)
        case OrderPhase.SUBMITTED if order.refusal:
            return order.updated_at + SILENCE_GRACE_NS
    return None


def indexed(order: Order) -> Order:
    """Return the order with `queue_from` and `unfinished`, which the journal indexes, filled in."""
    queue_from = _unresolved_since(order)
    if (claim := order.refund_claim) is not None:
        queue_from = claim.decided_by if queue_from is None else min(queue_from, claim.decided_by)
    elif order.refund_due is not None and queue_from is None:
        queue_from = order.updated_at + REFUND_GRACE_NS
    payable = order.phase in (OrderPhase.WAITING, OrderPhase.PREPARED, OrderPhase.AWAITING)
    unfinished = queue_from is not None or payable or next_step(order) is not None
    return replace(order, queue_from=queue_from, unfinished=unfinished)
