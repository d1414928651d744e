"""Every change that an order can go through, and the step that it needs next. Pure."""

from typing import Any, Literal

from msgspec.structs import replace

from tallynode.config.tokens import EVM
from tallynode.journal.orders import Approval, Order, OrderPhase, Refusal
from tallynode.journal.values import AT_ONCE, SECOND, day_of, noted
from tallynode.node.requester import events as on
from tallynode.node.requester import spend_policy
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import OUTCOME_UNKNOWN, PAID_NOT_STARTED, State
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import exact
from tallynode.wire.payments.evm import Authorization

Step = Literal["prepare", "purchase", "decide", "submit", "status"]
Change = tuple[str, dict[str, Any]]

# How long money may be out with no word of it before the operator is told.
PAYING_GRACE_NS = 10 * SECOND
SILENCE_GRACE_NS = 300 * SECOND

UNPAID = (OrderPhase.PREPARED, OrderPhase.REFUSED, OrderPhase.AWAITING)
SETTLED = (OrderPhase.FINISHED, OrderPhase.REFUNDED, OrderPhase.CLOSED, OrderPhase.DENIED)
IN_DOUBT = (OrderPhase.PAYING, OrderPhase.AMBIGUOUS)
_UNSTARTED = (*IN_DOUBT, OrderPhase.PAID, OrderPhase.UNEXECUTABLE)


def begin(provider: int, prepared: on.Prepared, drive: on.Drive | None, now: int) -> Order:
    blank = Order(
        provider=provider,
        brief=prepared.brief,
        phase=OrderPhase.PREPARED,
        updated_at=now,
        driven=drive is not None,
        max_price=drive.max_price if drive else None,
    )
    return step(blank, prepared, now)


def step(old: Order, event: on.Event, now: int) -> Order:
    """The order after `event`: the same object if that is old news. Raises Refused."""
    if old.restored and not isinstance(event, on.Resolve | on.RefundClaimed | on.Refunded):
        raise from_backup()
    if isinstance(event, on.Resolve):
        change: Change | None = _resolve(old, event, now)
    else:
        change = _change(old, event, now)
    if change is None:
        return old
    note, fields = change
    fields.setdefault("refusal", None)
    if old.live_until is not None and fields.get("phase", old.phase) is not OrderPhase.REFUSED:
        fields["live_until"] = None
    return indexed(replace(old, updated_at=now, history=noted(old.history, now, note), **fields))


def from_backup() -> Refused:
    return Refused("restored", "this order comes from a backup; settle it with `order resolve`")


def still_live(until: int, now: int) -> Refused:
    left = (until - now) // SECOND
    what = f"can still be settled for {left} s" if left > 0 else "has only just ended"
    return Refused("payment_live", f"this order's last payment {what}; try later, or use `buy`")


def _change(it: Order, event: on.Event, now: int) -> Change | None:
    if it.live_until is not None:
        match event:
            case on.Prepared() | on.Withdraw() | on.Deny():
                raise still_live(it.live_until, now)
            case on.Unpaid():
                return "its last payment has ended unused", {"live_until": None}
            case on.Transferred(transaction) | on.ReceiptReceived(_, transaction):
                paid = {"phase": OrderPhase.PAID, "transaction": transaction, "lacks_receipt": True}
                return "paid after all", paid | {"spent_on": day_of(now)}
    match it.phase, event:
        case OrderPhase.PREPARED | OrderPhase.REFUSED, on.Prepared(brief, offer, quoted):
            fields: dict[str, Any]
            fields = {
                "phase": OrderPhase.PREPARED,
                "brief": brief,
                "offer": offer,
                "quoted": quoted,
            }
            fields["refund_claim"] = None
            return f"quoted {quoted.label}" if quoted else "prepared", fields
        case phase, on.Drive(max_price):
            if (it.driven and it.max_price == max_price) or phase in SETTLED:
                return None
            refusal = None if phase in (OrderPhase.PREPARED, OrderPhase.REFUSED) else it.refusal
            return "followed by buy", {"driven": True, "max_price": max_price, "refusal": refusal}

        case OrderPhase.PREPARED, on.Held(refusal) if it.quoted:
            return "awaiting approval", {"phase": OrderPhase.AWAITING, "refusal": refusal}
        case _, on.Approve() | on.Deny():
            return _decided(it, event, now)

        case OrderPhase.PREPARED, on.Paying() if it.quoted:
            return "paying", {"phase": OrderPhase.PAYING, "spent_on": day_of(now)}
        case OrderPhase.PAYING, on.Signed(payload, decided_by) if it.quoted and is_unsigned(it):
            return "signed", {"quoted": replace(it.quoted, payload=payload, decided_by=decided_by)}
        case OrderPhase.PAYING | OrderPhase.AMBIGUOUS, on.Transferred(transaction) if it.quoted:
            fields = {"phase": OrderPhase.PAID, "transaction": transaction, "lacks_receipt": True}
            return f"paid {it.quoted.label}, as the chain shows", fields
        case OrderPhase.PAYING | OrderPhase.AMBIGUOUS, on.Unpaid(refusal):
            fields = {"phase": OrderPhase.REFUSED, "refusal": refusal, "spent_on": None}
            fields |= {"driven": it.driven and refusal.retryable, "refund_claim": None}
            return f"refused: {refusal.message}", fields
        case phase, on.ReceiptReceived(billing, transaction, doubt) if (
            it.quoted and phase not in UNPAID
        ):
            receipt: dict[str, Any] = {"billing_event": billing, "lacks_receipt": False}
            receipt["transaction"] = it.transaction or transaction
            if phase is OrderPhase.PAYING:
                receipt["phase"] = OrderPhase.PAID
            return f"paid, but {doubt}" if doubt else f"paid {it.quoted.label}", receipt

        case OrderPhase.PREPARED, on.Sending() if it.quoted is None:
            return "submitting", {"phase": OrderPhase.SUBMITTING}
        case OrderPhase.SUBMITTING, on.NotSent(refusal):
            return refusal.message, {"phase": OrderPhase.PREPARED, "refusal": refusal}
        case _, on.Observed(state):
            return _observed(it, state)
        case OrderPhase.SUBMITTING | OrderPhase.SUBMITTED, on.Lost(refusal):
            state = State("interrupted", detail=OUTCOME_UNKNOWN)
            return refusal.message, {
                "phase": OrderPhase.INTERRUPTED,
                "state": state,
                "refusal": refusal,
            }
        case _, on.Lost() if lacks_ending(it):
            return "the provider did not say how the task ended", {"state": None}

        case OrderPhase.PREPARED | OrderPhase.REFUSED | OrderPhase.SUBMITTING, on.TurnedDown(
            refusal
        ):
            driven = it.driven and refusal.retryable
            if (it.phase, it.refusal, it.driven) == (OrderPhase.REFUSED, refusal, driven):
                return None
            fields = {"phase": OrderPhase.REFUSED, "refusal": refusal, "driven": driven}
            return f"refused: {refusal.message}", fields
        case OrderPhase.PAYING, on.TurnedDown(refusal):
            fields = {"phase": OrderPhase.AMBIGUOUS, "refusal": refusal}
            return f"payment refused: {refusal.message}", fields
        case OrderPhase.PAID | OrderPhase.UNEXECUTABLE, on.TurnedDown(refusal):
            fields = {"phase": OrderPhase.UNEXECUTABLE, "refusal": refusal}
            return f"submit refused: {refusal.message}", fields
        case phase, on.Stalled(refusal) if phase not in (*SETTLED, OrderPhase.UNEXECUTABLE):
            return None if refusal == it.refusal else (refusal.message, {"refusal": refusal})
        case _, on.Stalled() | on.TurnedDown() | on.Lost() | on.NotSent():
            return None  # Better news came first.
        case _, on.Transferred() | on.Unpaid():
            return None

        case phase, on.Withdraw() if phase in UNPAID:
            return "withdrawn", {"phase": OrderPhase.FINISHED, "state": State("cancelled")}
        case phase, on.RefundClaimed(claim) if it.quoted:
            earlier = it.refund_claim
            if phase is OrderPhase.REFUNDED or (earlier and earlier.note == claim.note):
                return None
            claim = replace(claim, decided_by=earlier.decided_by) if earlier else claim
            fields = {"refund_claim": claim, "refusal": it.refusal}
            return f"the provider says that it refunded this, in {claim.transaction}", fields
        case phase, on.Refunded(note) if it.quoted:
            if phase is OrderPhase.REFUNDED:
                return None
            fields = {"phase": OrderPhase.REFUNDED, "refund_note": note, "refusal": it.refusal}
            fields |= {"spent_on": None, "restored": False, "refund_claim": None}
            return f"refunded {it.quoted.label}", fields
        case OrderPhase.REFUNDED, on.Restored():
            return None  # Nothing is at stake any more.
        case _, on.Restored() if it.unfinished:
            return "restored from a backup", {"restored": True, "refusal": it.refusal}

    raise Refused("wrong_state", f"this order is {it.phase}")


def _decided(it: Order, event: on.Approve | on.Deny, now: int) -> Change | None:
    remark = f": {event.note}" if event.note else ""
    if it.quoted is None:
        raise Refused("wrong_state", "this order is free, so there is no price to decide on")
    match it.phase, event:
        case OrderPhase.DENIED, on.Deny():
            return None
        case phase, on.Deny() if phase in UNPAID:
            refusal = Refusal("denied", f"the operator denied this purchase{remark}", False)
            fields = {"phase": OrderPhase.DENIED, "refusal": refusal, "approval": None}
            return f"operator: denied {it.quoted.label}{remark}", fields
        case phase, on.Approve():
            if phase is not OrderPhase.AWAITING and spend_policy.covers(
                it.approval, it.quoted.price
            ):
                return None
            if phase in (OrderPhase.AWAITING, OrderPhase.PREPARED):
                approval = Approval(it.quoted.price, now, event.note)
                note = f"operator: approved {it.quoted.label}{remark}"
                return note, {"phase": OrderPhase.PREPARED, "approval": approval}
    raise Refused("wrong_state", f"this order is {it.phase}, and waits for no approval")


def _observed(it: Order, state: State) -> Change | None:
    note = state.state if state.detail is None else f"{state.state}: {state.detail}"
    over = it.state is not None and it.state.ended and it.state.state != "interrupted"
    unpaid = it.quoted is not None and it.phase in (*UNPAID, OrderPhase.DENIED)
    if over or state.state == "requested" or unpaid or is_unsigned(it):
        return None
    never_ran = state.state == "interrupted" and state.detail != OUTCOME_UNKNOWN
    if it.phase in SETTLED or (it.phase in _UNSTARTED and never_ran):
        return None if state == it.state else (note, {"state": state, "refusal": it.refusal})
    if state.state == "interrupted":
        phase = OrderPhase.INTERRUPTED
    else:
        phase = OrderPhase.FINISHED if state.ended else OrderPhase.SUBMITTED
    if (phase, state, None) == (it.phase, it.state, it.refusal):
        return None
    if it.phase is OrderPhase.INTERRUPTED and not state.ended and not may_submit(it):
        return None  # A reply that was overtaken.
    return note, {"phase": phase, "state": state, "accepted": True}


def _resolve(it: Order, event: on.Resolve, now: int) -> Change:
    note = f"operator: {event.resolution.replace('_', ' ')}"
    note += f": {event.note}" if event.note else ""
    fields: dict[str, Any] = {"restored": False}
    match event.resolution:
        case "paid" if it.quoted and it.phase in (*IN_DOUBT, *UNPAID):
            if it.restored or it.phase in IN_DOUBT or it.live_until:
                if it.spent_on is None:
                    fields |= {"spent_on": day_of(now)}
                return note, fields | {"phase": OrderPhase.PAID}
        case "paid" if it.quoted and it.restored:
            return note, fields | {"refusal": it.refusal}
        case "not_paid" if it.phase in IN_DOUBT or (it.restored and it.phase in UNPAID):
            if (signed := authorization(it)) and now < signed.valid_before * SECOND:
                fields["live_until"] = signed.valid_before * SECOND
            return note, fields | {"phase": OrderPhase.REFUSED, "spent_on": None, "driven": False}
        case "closed" if it.phase not in SETTLED or it.refund_claim:
            phase = it.phase if it.phase in SETTLED else OrderPhase.CLOSED
            return note, fields | {"phase": phase, "refusal": it.refusal, "refund_claim": None}
    raise Refused("wrong_state", f"an order that is {it.phase} cannot be resolved this way")


def is_on_chain(it: Order) -> bool:
    return it.quoted is not None and it.quoted.price.network.startswith(EVM)


def authorization(it: Order) -> Authorization | None:
    try:
        return exact.authorization_in(it.quoted.payload) if it.quoted else None
    except Malformed:  # Never signed, or imported.
        return None


def is_unsigned(it: Order) -> bool:
    """Its price is held against the limits, and there is as yet nothing that could leave."""
    return it.phase is OrderPhase.PAYING and it.quoted is not None and not it.quoted.payload


def may_submit(it: Order) -> bool:
    if it.quoted is None:
        return it.phase in (OrderPhase.PREPARED, OrderPhase.SUBMITTING)
    stranded = it.state is not None and it.state.detail == PAID_NOT_STARTED
    return it.phase in (OrderPhase.PAID, OrderPhase.UNEXECUTABLE) or (
        it.phase is OrderPhase.INTERRUPTED and stranded
    )


def lacks_ending(it: Order) -> bool:
    """A refund note can overtake the news of how its task ended."""
    return it.phase is OrderPhase.REFUNDED and it.state is not None and not it.state.ended


def next_step(it: Order) -> Step | None:
    """What the daemon does for this order without being asked."""
    if it.restored:
        return None
    match it.phase:
        case OrderPhase.SUBMITTED | OrderPhase.SUBMITTING:
            return "status" if it.phase is OrderPhase.SUBMITTED else "submit"
        case OrderPhase.INTERRUPTED if (
            it.quoted
        ):  # Its provider's operator may yet say how it ended.
            return "status"
        case OrderPhase.REFUNDED if lacks_ending(it):
            return "status"
        case OrderPhase.REFUSED if it.live_until:
            return "decide"
        case OrderPhase.REFUSED if it.driven:
            return "prepare"
        case OrderPhase.PREPARED | OrderPhase.PAYING if it.driven and it.quoted:
            return "purchase"
        case OrderPhase.PAYING | OrderPhase.AMBIGUOUS if is_on_chain(it):
            return "decide"
        case OrderPhase.PREPARED | OrderPhase.PAID if it.driven:
            return "submit"
    return None


def _queue_from(it: Order) -> int | None:
    if it.restored:
        return AT_ONCE
    if it.quoted is None:
        return None
    match it.phase:
        case OrderPhase.PAYING | OrderPhase.AMBIGUOUS if it.quoted.decided_by is not None:
            return it.quoted.decided_by
        case OrderPhase.PAYING if is_unsigned(it):
            return it.updated_at + SILENCE_GRACE_NS
        case OrderPhase.AMBIGUOUS | OrderPhase.UNEXECUTABLE | OrderPhase.INTERRUPTED:
            return AT_ONCE
        case OrderPhase.PAYING:
            return AT_ONCE if it.refusal else it.updated_at + PAYING_GRACE_NS
        case OrderPhase.PAID:
            if it.state is not None:
                return AT_ONCE
            return min(it.quoted.reserved_until, it.updated_at + SILENCE_GRACE_NS)
        case OrderPhase.SUBMITTED if it.refusal:
            return it.updated_at + SILENCE_GRACE_NS
    return None


def indexed(it: Order) -> Order:
    """With its place in the unresolved queue, and whether a restart must look at it."""
    queue_from = _queue_from(it)
    if (claim := it.refund_claim) is not None:
        queue_from = claim.decided_by if queue_from is None else min(queue_from, claim.decided_by)
    payable = it.phase in (OrderPhase.PREPARED, OrderPhase.AWAITING)
    unfinished = queue_from is not None or payable or next_step(it) is not None
    return replace(it, queue_from=queue_from, unfinished=unfinished)
