"""Every change that an order can go through, and the step that it needs next. Pure."""

from typing import Any, Literal

from msgspec.structs import replace

from tallynode.config.tokens import EVM
from tallynode.journal.purchases import Approval, Order, Phase, Refusal
from tallynode.journal.values import AT_ONCE, SECOND, day_of, noted
from tallynode.node.requester import events as on
from tallynode.node.requester import spend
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

UNEXPOSED = (Phase.PREPARED, Phase.REFUSED, Phase.AWAITING)
SETTLED = (Phase.FINISHED, Phase.REFUNDED, Phase.CLOSED, Phase.DENIED)
IN_DOUBT = (Phase.PAYING, Phase.AMBIGUOUS)
_UNSTARTED = (*IN_DOUBT, Phase.PAID, Phase.UNEXECUTABLE)


def begin(provider: int, prepared: on.Prepared, drive: on.Drive | None, now: int) -> Order:
    blank = Order(
        provider=provider,
        brief=prepared.brief,
        phase=Phase.PREPARED,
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
    if old.live_until is not None and fields.get("phase", old.phase) is not Phase.REFUSED:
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
            case on.Transferred(transaction) | on.Served(_, transaction):
                paid = {"phase": Phase.PAID, "transaction": transaction, "lacks_receipt": True}
                return "paid after all", paid | {"spent_on": day_of(now), "itemized": True}
    match it.phase, event:
        case Phase.PREPARED | Phase.REFUSED, on.Prepared(brief, offer, quoted):
            fields: dict[str, Any]
            fields = {"phase": Phase.PREPARED, "brief": brief, "offer": offer, "quoted": quoted}
            fields["refund_claim"] = None
            return f"quoted {quoted.label}" if quoted else "prepared", fields
        case phase, on.Drive(max_price):
            if (it.driven and it.max_price == max_price) or phase in SETTLED:
                return None
            refusal = None if phase in (Phase.PREPARED, Phase.REFUSED) else it.refusal
            return "followed by buy", {"driven": True, "max_price": max_price, "refusal": refusal}

        case Phase.PREPARED, on.Held(refusal) if it.quoted:
            return "awaiting approval", {"phase": Phase.AWAITING, "refusal": refusal}
        case _, on.Approve() | on.Deny():
            return _decided(it, event, now)

        case Phase.PREPARED, on.Paying() if it.quoted:
            return "paying", {"phase": Phase.PAYING, "spent_on": day_of(now), "itemized": True}
        case Phase.PAYING, on.Signed(payload, decided_by) if it.quoted and is_unsigned(it):
            return "signed", {"quoted": replace(it.quoted, payload=payload, decided_by=decided_by)}
        case Phase.PAYING | Phase.AMBIGUOUS, on.Transferred(transaction) if it.quoted:
            fields = {"phase": Phase.PAID, "transaction": transaction, "lacks_receipt": True}
            return f"paid {it.quoted.label}, as the chain shows", fields
        case Phase.PAYING | Phase.AMBIGUOUS, on.Unpaid(refusal):
            fields = {"phase": Phase.REFUSED, "refusal": refusal, "spent_on": None}
            fields |= {"driven": it.driven and refusal.retryable, "refund_claim": None}
            return f"refused: {refusal.message}", fields
        case phase, on.Served(billing, transaction, doubt) if it.quoted and phase not in UNEXPOSED:
            receipt: dict[str, Any] = {"billing_event": billing, "lacks_receipt": False}
            receipt["transaction"] = it.transaction or transaction
            if phase is Phase.PAYING:
                receipt["phase"] = Phase.PAID
            return f"paid, but {doubt}" if doubt else f"paid {it.quoted.label}", receipt

        case Phase.PREPARED, on.Sending() if it.quoted is None:
            return "submitting", {"phase": Phase.SUBMITTING}
        case Phase.SUBMITTING, on.NotSent(refusal):
            return refusal.message, {"phase": Phase.PREPARED, "refusal": refusal}
        case _, on.Observed(state):
            return _observed(it, state)
        case Phase.SUBMITTING | Phase.SUBMITTED, on.Lost(refusal):
            state = State("interrupted", detail=OUTCOME_UNKNOWN)
            return refusal.message, {"phase": Phase.INTERRUPTED, "state": state, "refusal": refusal}
        case _, on.Lost() if lacks_ending(it):
            return "the provider did not say how the task ended", {"state": None}

        case Phase.PREPARED | Phase.REFUSED | Phase.SUBMITTING, on.TurnedDown(refusal):
            driven = it.driven and refusal.retryable
            if (it.phase, it.refusal, it.driven) == (Phase.REFUSED, refusal, driven):
                return None
            fields = {"phase": Phase.REFUSED, "refusal": refusal, "driven": driven}
            return f"refused: {refusal.message}", fields
        case Phase.PAYING, on.TurnedDown(refusal):
            fields = {"phase": Phase.AMBIGUOUS, "refusal": refusal}
            return f"payment refused: {refusal.message}", fields
        case Phase.PAID | Phase.UNEXECUTABLE, on.TurnedDown(refusal):
            fields = {"phase": Phase.UNEXECUTABLE, "refusal": refusal}
            return f"submit refused: {refusal.message}", fields
        case phase, on.Stalled(refusal) if phase not in (*SETTLED, Phase.UNEXECUTABLE):
            return None if refusal == it.refusal else (refusal.message, {"refusal": refusal})
        case _, on.Stalled() | on.TurnedDown() | on.Lost() | on.NotSent():
            return None  # Better news came first.
        case _, on.Transferred() | on.Unpaid():
            return None

        case phase, on.Withdraw() if phase in UNEXPOSED:
            return "withdrawn", {"phase": Phase.FINISHED, "state": State("cancelled")}
        case phase, on.RefundClaimed(claim) if it.quoted:
            earlier = it.refund_claim
            if phase is Phase.REFUNDED or (earlier and earlier.note == claim.note):
                return None
            claim = replace(claim, decided_by=earlier.decided_by) if earlier else claim
            fields = {"refund_claim": claim, "refusal": it.refusal}
            return f"the provider says that it refunded this, in {claim.transaction}", fields
        case phase, on.Refunded(note) if it.quoted:
            if phase is Phase.REFUNDED:
                return None
            fields = {"phase": Phase.REFUNDED, "refund_note": note, "refusal": it.refusal}
            fields |= {"spent_on": None, "restored": False, "refund_claim": None}
            return f"refunded {it.quoted.label}", fields
        case Phase.REFUNDED, on.Restored():
            return None  # Nothing is at stake any more.
        case _, on.Restored() if it.unfinished:
            return "restored from a backup", {"restored": True, "refusal": it.refusal}

    raise Refused("wrong_state", f"this order is {it.phase}")


def _decided(it: Order, event: on.Approve | on.Deny, now: int) -> Change | None:
    remark = f": {event.note}" if event.note else ""
    if it.quoted is None:
        raise Refused("wrong_state", "this order is free, so there is no price to decide on")
    match it.phase, event:
        case Phase.DENIED, on.Deny():
            return None
        case phase, on.Deny() if phase in UNEXPOSED:
            refusal = Refusal("denied", f"the operator denied this purchase{remark}", False)
            fields = {"phase": Phase.DENIED, "refusal": refusal, "approval": None}
            return f"operator: denied {it.quoted.label}{remark}", fields
        case phase, on.Approve():
            if phase is not Phase.AWAITING and spend.covers(it.approval, it.quoted.price):
                return None
            if phase in (Phase.AWAITING, Phase.PREPARED):
                approval = Approval(it.quoted.price, now, event.note)
                note = f"operator: approved {it.quoted.label}{remark}"
                return note, {"phase": Phase.PREPARED, "approval": approval}
    raise Refused("wrong_state", f"this order is {it.phase}, and waits for no approval")


def _observed(it: Order, state: State) -> Change | None:
    note = state.state if state.detail is None else f"{state.state}: {state.detail}"
    over = it.state is not None and it.state.ended and it.state.state != "interrupted"
    unpaid = it.quoted is not None and it.phase in (*UNEXPOSED, Phase.DENIED)
    if over or state.state == "requested" or unpaid or is_unsigned(it):
        return None
    never_ran = state.state == "interrupted" and state.detail != OUTCOME_UNKNOWN
    if it.phase in SETTLED or (it.phase in _UNSTARTED and never_ran):
        return None if state == it.state else (note, {"state": state, "refusal": it.refusal})
    if state.state == "interrupted":
        phase = Phase.INTERRUPTED
    else:
        phase = Phase.FINISHED if state.ended else Phase.SUBMITTED
    if (phase, state, None) == (it.phase, it.state, it.refusal):
        return None
    if it.phase is Phase.INTERRUPTED and not state.ended and not may_submit(it):
        return None  # A reply that was overtaken.
    return note, {"phase": phase, "state": state, "accepted": True}


def _resolve(it: Order, event: on.Resolve, now: int) -> Change:
    note = f"operator: {event.resolution.replace('_', ' ')}"
    note += f": {event.note}" if event.note else ""
    fields: dict[str, Any] = {"restored": False}
    match event.resolution:
        case "paid" if it.quoted and it.phase in (*IN_DOUBT, *UNEXPOSED):
            if it.restored or it.phase in IN_DOUBT or it.live_until:
                if it.spent_on is None:
                    fields |= {"spent_on": day_of(now), "itemized": True}
                return note, fields | {"phase": Phase.PAID}
        case "paid" if it.quoted and it.restored:
            return note, fields | {"refusal": it.refusal}
        case "not_paid" if it.phase in IN_DOUBT or (it.restored and it.phase in UNEXPOSED):
            if (signed := authorization(it)) and now < signed.valid_before * SECOND:
                fields["live_until"] = signed.valid_before * SECOND
            return note, fields | {"phase": Phase.REFUSED, "spent_on": None, "driven": False}
        case "closed" if it.phase not in SETTLED or it.refund_claim:
            phase = it.phase if it.phase in SETTLED else Phase.CLOSED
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
    return it.phase is Phase.PAYING and it.quoted is not None and not it.quoted.payload


def may_submit(it: Order) -> bool:
    if it.quoted is None:
        return it.phase in (Phase.PREPARED, Phase.SUBMITTING)
    stranded = it.state is not None and it.state.detail == PAID_NOT_STARTED
    return it.phase in (Phase.PAID, Phase.UNEXECUTABLE) or (
        it.phase is Phase.INTERRUPTED and stranded
    )


def lacks_ending(it: Order) -> bool:
    """A refund note can overtake the news of how its task ended."""
    return it.phase is Phase.REFUNDED and it.state is not None and not it.state.ended


def next_step(it: Order) -> Step | None:
    """What the daemon does for this order without being asked."""
    if it.restored:
        return None
    match it.phase:
        case Phase.SUBMITTED | Phase.SUBMITTING:
            return "status" if it.phase is Phase.SUBMITTED else "submit"
        case Phase.INTERRUPTED if it.quoted:  # Its provider's operator may yet say how it ended.
            return "status"
        case Phase.REFUNDED if lacks_ending(it):
            return "status"
        case Phase.REFUSED if it.live_until:
            return "decide"
        case Phase.REFUSED if it.driven:
            return "prepare"
        case Phase.PREPARED | Phase.PAYING if it.driven and it.quoted:
            return "purchase"
        case Phase.PAYING | Phase.AMBIGUOUS if is_on_chain(it):
            return "decide"
        case Phase.PREPARED | Phase.PAID if it.driven:
            return "submit"
    return None


def _queue_from(it: Order) -> int | None:
    if it.restored:
        return AT_ONCE
    if it.quoted is None:
        return None
    match it.phase:
        case Phase.PAYING | Phase.AMBIGUOUS if it.quoted.decided_by is not None:
            return it.quoted.decided_by
        case Phase.PAYING if is_unsigned(it):
            return it.updated_at + SILENCE_GRACE_NS
        case Phase.AMBIGUOUS | Phase.UNEXECUTABLE | Phase.INTERRUPTED:
            return AT_ONCE
        case Phase.PAYING:
            return AT_ONCE if it.refusal else it.updated_at + PAYING_GRACE_NS
        case Phase.PAID:
            if it.state is not None:
                return AT_ONCE
            return min(it.quoted.reserved_until, it.updated_at + SILENCE_GRACE_NS)
        case Phase.SUBMITTED if it.refusal:
            return it.updated_at + SILENCE_GRACE_NS
    return None


def indexed(it: Order) -> Order:
    """With its place in the unresolved queue, and whether a restart must look at it."""
    queue_from = _queue_from(it)
    if (claim := it.refund_claim) is not None:
        queue_from = claim.decided_by if queue_from is None else min(queue_from, claim.decided_by)
    payable = it.phase in (Phase.PREPARED, Phase.AWAITING)
    unfinished = queue_from is not None or payable or next_step(it) is not None
    return replace(it, queue_from=queue_from, unfinished=unfinished)
