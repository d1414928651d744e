"""Every change that an admission can go through. Pure: time comes in, effects go out."""

from typing import Any

from msgspec.structs import replace

from tallynode.journal.admissions import Admission, Origin, Payment, Phase, Terms
from tallynode.journal.values import AT_ONCE, NEVER, SECOND, Owner, noted
from tallynode.node.provider import events as on
from tallynode.node.provider.events import Effect, Event
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import hashes
from tallynode.wire.a2a.documents import (
    ADMISSION_REVOKED,
    OUTCOME_UNKNOWN,
    PAID_NOT_STARTED,
    Brief,
    State,
)

SETTLING_GRACE_NS = 30 * SECOND  # A settlement that takes longer is the operator's business.

WAITING = (Phase.PAID, Phase.STRANDED)
OPEN = (Phase.RESERVED, Phase.SETTLING, *WAITING)
_CUT_SHORT = (Phase.INTERRUPTED, Phase.REVOKED)
_UNKNOWN = State("interrupted", detail=OUTCOME_UNKNOWN)
_REVOKED: dict[str, Any] = {
    "phase": Phase.REVOKED,
    "outcome": State("interrupted", detail=ADMISSION_REVOKED),
}
_DECIDED: dict[str, Any] = {"overdue_at": 0, "doubt": None}
_RETIRED: dict[str, Any] = {
    "phase": Phase.RETIRED,
    "brief": None,
    "terms": None,
    "external_run": None,
    "outcome": None,
    "log": "",
}


def reserve(
    owner: Owner,
    entity: bytes | None,
    brief: Brief,
    terms: Terms,
    admission_id: str,
    now: int,
    origin: Origin | None = None,
) -> Admission:
    offer = terms.offer
    return indexed(
        Admission(
            owner=owner,
            entity=entity,
            origin=origin,
            task_id=brief.task_id,
            service=offer.service_id,
            revision=offer.revision,
            admission_id=admission_id,
            commitment=hashes.commitment(offer, brief),
            phase=Phase.RESERVED,
            price=terms.price,
            brief=brief,
            terms=terms,
            retention_secs=offer.retention_secs,
            updated_at=now,
            history=((now, "reserved"),),
            **_term(terms, now),
        )
    )


def step(old: Admission, event: Event, now: int) -> tuple[Admission | None, Effect | None]:
    """The admission after `event`, or None if it is dropped. Raises Refused if it cannot be."""
    change = _change(old, event, now)
    if change is None:
        return None, None
    note, fields, effect = change
    new = replace(old, updated_at=now, history=noted(old.history, now, note), **fields)
    return indexed(new), effect


def _change(
    it: Admission, event: Event, now: int
) -> tuple[str, dict[str, Any], Effect | None] | None:
    payment, terms = it.payment, it.terms
    money = payment and payment.state
    if it.restored and not isinstance(event, on.Resolve | on.NoteDelivered):
        raise Refused("restored", "this task comes from a backup; settle it with `task resolve`")

    match it.phase, event:
        case Phase.RESERVED, on.Renew(still_offered) if terms:
            fields = _term(terms, now)
            if not still_offered:
                fields = {"expires_at": min(fields["expires_at"], it.kept_until)}
            return "reserved again", fields, None
        case Phase.RESERVED, on.Release() | on.Due():
            return None

        case Phase.RESERVED, on.Pay(offered) if offered.price in (terms.prices if terms else ()):
            fields = {"phase": Phase.SETTLING, "payment": offered, "price": offered.price}
            return "payment received", fields, Effect.SETTLE
        case _, on.Progressed(note, further) if pending_effect(it) and further.state == money:
            return note, {"payment": further}, None
        case _, on.Settled(transaction, billing) if payment and money == "settling":
            receipt: dict[str, Any] = {"transaction": transaction, "billing_event": billing}
            paid = replace(payment, state="settled", **receipt, **_DECIDED)
            if it.phase is not Phase.SETTLING or terms is None:  # Resolved before the money came.
                if it.outcome is None or it.outcome.state != "completed":
                    return _owe(paid, f"paid {paid.price} too late; refund owed", {})
                return f"paid {paid.price}", {"payment": paid}, None
            kept_until = max(it.expires_at, _term(terms, now)["kept_until"])
            fields = {"phase": Phase.PAID, "payment": paid, "kept_until": kept_until}
            return f"paid {paid.price}", fields, None
        case _, on.Declined(reason) if money == "settling":
            phase = Phase.RESERVED if it.phase is Phase.SETTLING else it.phase
            return f"payment declined: {reason}", {"phase": phase, "payment": None}, None

        case _, on.Claim(quote_id, outside) if _may_launch(it, quote_id):
            if it.is_funding:
                return "credited", _credited(it), None
            running = {"phase": Phase.RUNNING, "launched": True, "outcome": None}
            return "launched", running | {"external_run": outside}, Effect.LAUNCH
        case Phase.RUNNING, on.HandedOver(outside):
            return f"goes on as {outside.handle}", {"external_run": outside}, None
        case Phase.RUNNING, on.CancelAsked() if it.external_run:
            return "cancel asked", {"external_run": replace(it.external_run, cancelled=True)}, None
        case Phase.RUNNING, on.Reclaim():
            return "claim confirmed after a journal fault", {}, None
        case Phase.RUNNING, on.Ended(outcome, log) if outcome.state == "interrupted":
            return "interrupted", {"phase": Phase.INTERRUPTED, "outcome": outcome, "log": log}, None
        case Phase.RUNNING, on.Ended(outcome, log, refund) if outcome.ended:
            fields = {"phase": Phase.FINISHED, "outcome": outcome, "log": log, "terms": None}
            fields["external_run"] = None
            if refund and payment:
                return _owe(payment, f"{outcome.state}; refund owed", fields)
            return outcome.state, fields, None

        case Phase.RUNNING, on.Restarted() if it.external_run:
            resuming = {"external_run": replace(it.external_run, resumed=True)}
            return "re-attaching: the daemon stopped", resuming, None
        case Phase.RUNNING, on.Restarted():
            interrupted = {"phase": Phase.INTERRUPTED, "outcome": _UNKNOWN}
            return "interrupted: the daemon stopped", interrupted, None
        case Phase.PAID, on.Restarted():
            outcome = State("interrupted", detail=PAID_NOT_STARTED)
            stranded = {"phase": Phase.STRANDED, "outcome": outcome}
            return "not started when the daemon stopped", stranded, None
        case _, on.Restored() if is_unfinished(it):
            fields = {"restored": True}
            if payment and money == "settling":  # It may have been sent since the backup.
                fields["payment"] = replace(payment, sent=True)
            if it.phase in OPEN or it.phase is Phase.RUNNING:
                # It may have run since the backup, so it must never become launchable again.
                fields |= {"phase": Phase.INTERRUPTED, "outcome": _UNKNOWN}
            return "restored from a backup", fields, None

        case Phase.PAID | Phase.STRANDED, on.Revoke(reason) if payment:
            return _owe(payment, f"revoked: {reason}; refund owed", _REVOKED | {"log": reason})
        case Phase.PAID | Phase.STRANDED, on.Due() if payment:
            return _owe(payment, "never submitted; refund owed", _REVOKED)
        case _, on.Refund() if it.is_credited:
            why = "this payment is in a market balance; its owner takes it out by `market withdraw`"
            raise Refused("wrong_state", why)
        case phase, on.Refund() if payment and money == "settled" and phase is not Phase.RUNNING:
            asked = replace(payment, refund_asked=True)
            return _owe(asked, "operator: refund", _REVOKED if phase in WAITING else {})
        case _, on.Refund() if payment and awaits_approval(payment):
            return _owe(replace(payment, refund_asked=True, doubt=None), "operator: refund", {})
        case _, on.Refunded(note) if payment and money == "refund_owed":
            refunded = replace(payment, state="refunded", refund_note=note, **_DECIDED)
            return f"refunded {payment.price}", {"payment": refunded}, None
        case _, on.NoteDelivered() if payment and money == "refunded":
            return "buyer has the note", {"payment": replace(payment, note_delivered=True)}, None

        case phase, on.Resolve(outcome) if it.restored or phase in WAITING + _CUT_SHORT:
            fields = {"restored": False}
            if phase not in (Phase.FINISHED, Phase.RETIRED):
                fields |= {"phase": Phase.FINISHED, "outcome": outcome, "terms": None}
                if it.is_funding and outcome.state == "completed":
                    fields |= _credited(it)
            said = outcome.result_ref if outcome.error is None else outcome.error
            resumed = pending_effect(replace(it, restored=False)) if it.restored else None
            return f"operator: resolved as {outcome.state}: {said}", fields, resumed
        case _, on.Due() if _is_closed(it):
            return "result retired", _RETIRED, None
        case _, on.Forget() if _is_closed(it):
            return "operator: result forgotten", _RETIRED, None

    raise Refused("wrong_state", _why_not(it, event))


def _why_not(it: Admission, event: Event) -> str:
    money = it.payment.state if it.payment else None
    if isinstance(event, on.Refund) and money != "settled":
        return {
            None: "nothing was paid for this task",
            "settling": "its payment is still being settled",
            "refund_owed": "its refund is already owed, and is sent until it is confirmed",
            "refunded": "it was already refunded",
        }[money]
    if isinstance(event, on.Forget) and it.queue_from is not None:
        return "this task is unresolved; settle it first"
    return f"cannot {type(event).__name__.lower()} a task that is {it.phase}"


def _term(terms: Terms, now: int) -> dict[str, Any]:
    ttl, kept = terms.offer.reservation_ttl_secs, terms.offer.reservation_retention_secs
    return {"expires_at": now + min(ttl, kept) * SECOND, "kept_until": now + kept * SECOND}


def _owe(payment: Payment, note: str, fields: dict[str, Any]) -> tuple[str, dict[str, Any], Effect]:
    return note, fields | {"payment": replace(payment, state="refund_owed")}, Effect.REFUND


def _credited(it: Admission) -> dict[str, Any]:
    """Funding runs nothing: the journal books the credit with the claim."""
    if it.payment is None or it.payment.state != "settled":
        raise Refused("wrong_state", "it has no settled payment to credit; resolve it as failed")
    outcome = State("completed", result_ref=f"credited {it.payment.price}")
    return {"phase": Phase.FINISHED, "launched": True, "outcome": outcome, "terms": None}


def _may_launch(it: Admission, quote_id: str | None) -> bool:
    if it.launched:
        return False
    if it.price is None:
        return it.phase is Phase.RESERVED
    paid = it.payment
    return (
        it.phase in WAITING
        and paid is not None
        and (paid.state, paid.price, paid.quote_id) == ("settled", it.price, quote_id)
    )


def awaits_approval(payment: Payment) -> bool:
    """A refund that the wallet would not send unasked."""
    is_held = payment.doubt is not None and not (payment.refund_asked or payment.refund_from)
    return payment.state == "refund_owed" and is_held


def pending_effect(it: Admission) -> Effect | None:
    """The transfer that this admission has asked for and has no answer to."""
    if it.restored or it.payment is None:
        return None
    return {"settling": Effect.SETTLE, "refund_owed": Effect.REFUND}.get(it.payment.state)


def is_unfinished(it: Admission) -> bool:
    return not _is_closed(it) and (it.phase is not Phase.RETIRED or _queue_from(it) is not None)


def _is_closed(it: Admission) -> bool:
    return it.phase in (Phase.FINISHED, *_CUT_SHORT) and _queue_from(it) is None


def _queue_from(it: Admission) -> int | None:
    money = it.payment.state if it.payment else None
    if it.payment and it.payment.overdue_at and not it.restored:
        return it.payment.overdue_at
    if it.restored or money == "refund_owed":
        return AT_ONCE
    if money == "settling":
        return it.updated_at + SETTLING_GRACE_NS
    if it.phase is Phase.PAID:
        return it.expires_at
    if it.phase in (Phase.STRANDED, *_CUT_SHORT) and money != "refunded":
        return AT_ONCE
    return None


def indexed(it: Admission) -> Admission:
    """With the slot that it holds, its next deadline and its place in the unresolved queue."""
    holds_until = due_at = None
    if it.phase is Phase.RUNNING:
        holds_until = NEVER
    elif it.phase in (Phase.RESERVED, Phase.SETTLING, Phase.PAID):
        holds_until = it.expires_at
    if it.phase in (Phase.RESERVED, *WAITING):
        due_at = it.kept_until
    elif _is_closed(it):
        due_at = min(it.updated_at + it.retention_secs * SECOND, NEVER)
    return replace(it, holds_until=holds_until, due_at=due_at, queue_from=_queue_from(it))
