"""Every change that an admission can go through.

Theory of operation
===================

An admission is the provider's record of one task. `step` takes an admission, an event and the
time, and returns the changed admission and at most one effect. It does no I/O and reads no clock.
The caller (`store.py`) commits the changed admission first and starts the effect second, so a
crash between the two leaves a record from which the next start can tell what to do.

An admission consists of two state machines: the `phase` of its work, and the `state` of its
payment.

The phase
---------

A paid task normally goes from left to right. A free task is claimed straight from RESERVED.

             Pay            Settled        Claim           Ended           Due, Forget
    RESERVED ---> SETTLING --------> PAID ------> RUNNING ------> FINISHED -----------> RETIRED

One commit may apply several events, so the journal does not hold every phase of every task. With
mock money, `Pay`, `Settled` and `Claim` are usually one commit, as `pay.py` explains.

The other phases are for tasks that leave this path:

    RESERVED        -- Release, Due ------------------>  (the record is deleted)
    RESERVED        -- Debit, from a prepaid balance ->  PAID
    SETTLING        -- PaymentDeclined --------------->  RESERVED
    RESERVED        -- Withdraw, a prepaid balance --->  FINISHED, with a refund owed
    PAID            -- Restarted --------------------->  STRANDED
    STRANDED        -- Claim ------------------------->  RUNNING
    PAID, STRANDED  -- Revoke, Due, Refund ----------->  REVOKED, with a refund owed
    RUNNING         -- Restarted, or an unseen end --->  INTERRUPTED
    RUNNING and every phase before it -- Restored ---->  INTERRUPTED
    PAID, STRANDED, INTERRUPTED, REVOKED -- Resolve -->  FINISHED
    INTERRUPTED, if the task is free -- Due ---------->  FINISHED
    INTERRUPTED, REVOKED, once refunded -- Due, Forget -->  RETIRED

There are two special cases. A task with an `external_run` stays RUNNING across a restart, because
its work goes on elsewhere and the daemon re-attaches to that work. A task that pays into a balance
runs nothing, so its claim takes it straight to FINISHED.

The payment
-----------

           Pay             Settled          (see below)              Refunded
    (none) ---> settling ---------> settled -----------> refund_owed --------> refunded

A payment only moves forwards, except that `PaymentDeclined` removes one that is still settling. A
refund becomes owed when a paid task is revoked, when a task ends in a way that is refunded
(`_is_refunded_at_once`) or leaves a remainder of its metered price, when `refund_at` passes, when
the operator asks or resolves a top-up as not completed, or when money arrives for a task that was
already resolved as not completed. `read_output.py` explains why a task that fails after its owner
has read partial output may keep a share of its price.
Entering `settling` asks for the effect SETTLE, and entering `refund_owed` asks for REFUND.

What the rules guarantee
------------------------

- A task launches at most once. Only `Claim` asks for LAUNCH. It sets `launched`, which nothing
  clears, and it is refused when `launched` is set. No event leads from RUNNING, or from any later
  phase, back to a phase in which a task can be claimed.
- A priced task is claimed only with a settled payment of its price, for the quote that the
  requester has proved (`_may_launch`).
- Money that has moved, or may have, is never forgotten. Until it has become finished work or a
  refund, or the operator has resolved the task, the admission is running or has a time at which
  it enters the unresolved queue (`_unresolved_since`). Such an admission is never retired.
- An interrupted task, and a result that its owner cannot download, wait for the operator only until
  `refund_at`. The terms of the reservation decide every refund, whatever the config says by then.
- A backup cannot know what happened after it was made. An admission that is `restored` therefore
  refuses every event that could launch work or move money, until the operator resolves it.

How to read `_transition`
-------------------------

The function is one `match` on the phase and the event, and the first case that fits wins. Each
case returns the note for the admission's history, the fields that change, and the effect. An event
that fits no case is refused. Afterwards `indexed` derives the three times that the journal indexes.
"""

import math
from fractions import Fraction
from typing import TypedDict

from attrs import frozen
from msgspec.structs import replace

from tallynode.journal.admissions import (
    Admission,
    ExternalRun,
    Origin,
    Payment,
    PaymentChanges,
    Phase,
    Terms,
)
from tallynode.journal.values import AT_ONCE, NEVER, SECOND, Money, Owner, noted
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
from tallynode.wire.payments.prepaid import TOP_UP
from tallynode.wire.trust import Trust

# A payment that is undecided for longer than this is shown to the operator, unless its settler
# expects to need more time.
SETTLING_GRACE_NS = 30 * SECOND

AWAITING_SUBMIT = (Phase.PAID, Phase.STRANDED)
OPEN = (Phase.RESERVED, Phase.SETTLING, *AWAITING_SUBMIT)  # In these phases a task may yet launch.
_ENDED_EARLY = (Phase.INTERRUPTED, Phase.REVOKED)


class AdmissionChanges(TypedDict, total=False):
    """The fields of an `Admission` that an event can change, in a form that mypy checks."""

    phase: Phase
    price: Money | None
    brief: Brief | None
    terms: Terms | None
    expires_at: int
    kept_until: int
    payment: Payment | None
    launched: bool
    external_run: ExternalRun | None
    outcome: State | None
    ended_as: str | None
    log: str
    undeliverable: bool
    owner_refused: bool
    refund_at: int | None
    unread_until: int | None
    restored: bool


@frozen
class AdmissionTransition:
    """What one event does to an admission."""

    note: str | None  # For the admission's history. None also leaves `updated_at` as it is.
    changes: AdmissionChanges
    effect: Effect | None = None


_INTERRUPTED: AdmissionChanges = {
    "phase": Phase.INTERRUPTED,
    "outcome": State("interrupted", detail=OUTCOME_UNKNOWN),
}
_STRANDED: AdmissionChanges = {
    "phase": Phase.STRANDED,
    "outcome": State("interrupted", detail=PAID_NOT_STARTED),
}
_REVOKED: AdmissionChanges = {
    "phase": Phase.REVOKED,
    "outcome": State("interrupted", detail=ADMISSION_REVOKED),
}
_RETIRED: AdmissionChanges = {
    "phase": Phase.RETIRED,
    "brief": None,
    "terms": None,
    "external_run": None,
    "outcome": None,
    "log": "",
    "unread_until": None,
}
_NO_DEADLINE: AdmissionChanges = {"undeliverable": False, "refund_at": None}
_DECIDED: PaymentChanges = {"overdue_at": 0, "doubt": None}


def reserve(
    owner: Owner,
    entity: bytes | None,
    brief: Brief,
    terms: Terms,
    admission_id: str,
    now: int,
    origin: Origin | None = None,
) -> Admission:
    """Return a new admission, which holds a slot until its reservation expires."""
    offer = terms.offer
    expires_at, kept_until = _reservation_times(terms, now)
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
            expires_at=expires_at,
            kept_until=kept_until,
            history=((now, "reserved"),),
        )
    )


def step(old: Admission, event: Event, now: int) -> tuple[Admission | None, Effect | None]:
    """Return the admission after `event`, or None if it is deleted, and the effect to start.

    Raises Refused if the event cannot happen to this admission.
    """
    if (transition := _transition(old, event, now)) is None:
        return None, None
    if transition.note is None:
        return indexed(replace(old, **transition.changes)), transition.effect
    history = noted(old.history, now, transition.note)
    new = replace(old, updated_at=now, history=history, **transition.changes)
    return indexed(new), transition.effect


def _transition(admission: Admission, event: Event, now: int) -> AdmissionTransition | None:
    if admission.restored and not isinstance(event, on.Resolve | on.NoteDelivered):
        raise Refused("restored", "this task comes from a backup; settle it with `task resolve`")
    payment, terms, run = admission.payment, admission.terms, admission.external_run
    money = payment.state if payment else None
    changes: AdmissionChanges

    match admission.phase, event:
        # Reserving.
        case Phase.RESERVED, on.Renew(still_offered) if terms:
            expires_at, kept_until = _reservation_times(terms, now)
            if not still_offered:
                kept_until = admission.kept_until
            changes = {"expires_at": min(expires_at, kept_until), "kept_until": kept_until}
            return AdmissionTransition("reserved again", changes)
        case Phase.RESERVED, on.Release() | on.Due():
            return None

        # Paying.
        case Phase.RESERVED, on.Pay(offered) if terms and offered.price in terms.prices:
            changes = {"phase": Phase.SETTLING, "payment": offered, "price": offered.price}
            return AdmissionTransition("payment received", changes, Effect.SETTLE)
        case Phase.RESERVED, on.Debit(debit) if terms and debit.price in terms.prices:
            changes = {"phase": Phase.PAID, "payment": debit, "price": debit.price}
            return AdmissionTransition(f"paid {debit.price} from the prepaid balance", changes)
        case _, on.Progressed(note, later) if pending_effect(admission) and later.state == money:
            return AdmissionTransition(note, {"payment": later})
        case _, on.Settled() as settled if payment and money == "settling":
            return _settle(admission, payment, settled, now)
        case phase, on.PaymentDeclined(reason) if money == "settling":
            changes = {"phase": Phase.RESERVED if phase is Phase.SETTLING else phase}
            return AdmissionTransition(f"payment declined: {reason}", changes | {"payment": None})

        # Running.
        case _, on.Claim(quote_id, new_run) if _may_launch(admission, quote_id):
            if admission.is_funding:
                return AdmissionTransition("credited", _credit(admission, now))
            changes = {
                "phase": Phase.RUNNING,
                "launched": True,
                "outcome": None,
                "external_run": new_run,
            }
            return AdmissionTransition("launched", changes, Effect.LAUNCH)
        case Phase.RUNNING, on.ClaimConfirmed():
            return AdmissionTransition("claim confirmed after a journal fault", {})
        case Phase.RUNNING, on.HandleReceived(named):
            return AdmissionTransition(f"goes on as {named.handle}", {"external_run": named})
        case Phase.RUNNING, on.CancelRequested() if run:
            changes = {"external_run": replace(run, cancelled=True)}
            return AdmissionTransition("cancel asked", changes)
        case Phase.RUNNING, on.Abort():
            changes = {"payment": payment and payment.changed(refund_asked=True)}
            return AdmissionTransition("operator: cancel", changes)
        case Phase.RUNNING, on.Ended(outcome) as ended if outcome.ended:
            return _end(admission, ended, now)

        # Handing over the result.
        case Phase.FINISHED, on.ResultRead() if admission.unread_until is not None:
            return AdmissionTransition(None, {"unread_until": None})
        case Phase.FINISHED, on.ResultDownloading() if admission.undeliverable:
            changes = _NO_DEADLINE | {"owner_refused": False}
            return AdmissionTransition("the buyer downloads the result", changes)
        case phase, on.OwnerRefused(refund_at) if is_owed_result(admission):
            changes = {"owner_refused": True}
            if phase is Phase.FINISHED:
                changes |= {"undeliverable": True, "refund_at": refund_at}
            return AdmissionTransition("a call from another address was refused", changes)

        # Restarting the daemon, and restoring a backup.
        case Phase.RUNNING, on.Restarted() if run:
            changes = {"external_run": replace(run, resumed=True)}
            return AdmissionTransition("re-attaching: the daemon stopped", changes)
        case Phase.RUNNING, on.Restarted():
            changes = _INTERRUPTED | {"refund_at": _refund_deadline(admission, now)}
            return AdmissionTransition("interrupted: the daemon stopped", changes)
        case Phase.PAID, on.Restarted():
            return AdmissionTransition("not started when the daemon stopped", _STRANDED)
        case phase, on.Restored() if is_unfinished(admission):
            changes = {"restored": True, "refund_at": None}
            if payment and money == "settling":
                # The payment may have been sent to the facilitator since the backup was made.
                changes["payment"] = payment.changed(sent=True)
            if phase in OPEN or phase is Phase.RUNNING:
                # The task may have run since the backup was made, so it must never launch again.
                changes |= _INTERRUPTED
            return AdmissionTransition("restored from a backup", changes)

        # Refunding.
        case Phase.RESERVED, on.Withdraw(debit) if debit.price == admission.price:
            outcome = State("completed", result_ref=f"withdrawn {debit.price}")
            return _owe_refund(debit, "withdrawn; refund owed", _finish(admission, outcome, now))
        case Phase.PAID | Phase.STRANDED, on.Revoke(reason) if payment:
            changes = _REVOKED | {"log": reason}
            return _owe_refund(payment, f"revoked: {reason}; refund owed", changes)
        case Phase.PAID | Phase.STRANDED, on.Due() if payment:
            return _owe_refund(payment, "never submitted; refund owed", _REVOKED)
        case _, on.DeadlineShortened(refund_at) if admission.refund_at is not None:
            return AdmissionTransition(None, {"refund_at": min(refund_at, admission.refund_at)})
        case _, on.Due() if admission.refund_at is not None and admission.outcome:
            if payment:
                return _owe_refund(payment, "unresolved at its deadline; refund owed", {})
            changes = _finish(admission, admission.outcome, now)
            return AdmissionTransition("unresolved at its deadline; closed", changes)
        case _, on.Refund() if admission.is_credited:
            command = "market withdraw" if admission.is_credited_to_market else "prepaid withdraw"
            why = f"this payment is in a balance; its owner takes it out by `{command}`"
            raise Refused("wrong_state", why)
        case phase, on.Refund() if payment and money == "settled" and phase is not Phase.RUNNING:
            changes = _REVOKED if phase in AWAITING_SUBMIT else {}
            return _owe_refund(payment.changed(refund_asked=True), "operator: refund", changes)
        case _, on.Refund() if payment and awaits_approval(payment):
            approved = payment.changed(refund_asked=True, doubt=None)
            return _owe_refund(approved, "operator: refund", {})
        case _, on.Refunded(note) if payment and money == "refund_owed":
            refunded = payment.changed(**_DECIDED | {"state": "refunded", "refund_note": note})
            return AdmissionTransition(f"refunded {payment.refund}", {"payment": refunded})
        case _, on.NoteDelivered() if payment and money == "refunded":
            changes = {"payment": payment.changed(note_delivered=True)}
            return AdmissionTransition("buyer has the note", changes)

        # Closing.
        case phase, on.Resolve(outcome) if (
            admission.restored
            or admission.undeliverable
            or phase in (*AWAITING_SUBMIT, *_ENDED_EARLY)
        ):
            return _resolve(admission, outcome, now)
        case _, on.Due() if _is_closed(admission):
            return AdmissionTransition("result retired", _retire(admission))
        case _, on.Forget() if _is_closed(admission):
            return AdmissionTransition("operator: result forgotten", _retire(admission))

    raise Refused("wrong_state", _explain_refusal(admission, event))


def _reservation_times(terms: Terms, now: int) -> tuple[int, int]:
    """Return `expires_at` and `kept_until` for a reservation that is made now."""
    ttl, retention = terms.offer.reservation_ttl_secs, terms.offer.reservation_retention_secs
    return now + min(ttl, retention) * SECOND, now + retention * SECOND


def _settle(
    admission: Admission, payment: Payment, event: on.Settled, now: int
) -> AdmissionTransition:
    receipt: PaymentChanges = {
        "state": "settled",
        "transaction": event.transaction,
        "billing_event": event.billing_event,
    }
    paid = payment.changed(**_DECIDED | receipt)
    note = f"paid {paid.price}"
    if admission.phase is Phase.SETTLING and admission.terms is not None:
        # The requester's time to submit the task starts again with the payment.
        kept_until = max(admission.expires_at, _reservation_times(admission.terms, now)[1])
        return AdmissionTransition(
            note, {"phase": Phase.PAID, "payment": paid, "kept_until": kept_until}
        )
    # The operator resolved the task before the money arrived.
    if admission.outcome is not None and admission.outcome.state == "completed":
        return AdmissionTransition(note, {"payment": paid})
    return _owe_refund(paid, f"{note} too late; refund owed", {})


def _may_launch(admission: Admission, quote_id: str | None) -> bool:
    if admission.launched:
        return False
    if admission.price is None:
        return admission.phase is Phase.RESERVED
    payment = admission.payment
    return (
        admission.phase in AWAITING_SUBMIT
        and payment is not None
        and payment.state == "settled"
        and payment.price == admission.price
        and payment.quote_id == quote_id
    )


def _end(admission: Admission, event: on.Ended, now: int) -> AdmissionTransition:
    """Record the outcome of a running task, and decide what becomes of its payment."""
    payment, outcome = admission.payment, event.outcome
    deadline = _refund_deadline(admission, now)
    changes: AdmissionChanges
    if outcome.state == "interrupted":
        changes = {"phase": Phase.INTERRUPTED, "outcome": outcome, "refund_at": deadline}
    else:
        changes = _finish(admission, outcome, now) | {"external_run": None}
    changes |= {"log": event.log, "owner_refused": False}
    if payment is None:
        return AdmissionTransition(outcome.state, changes)
    returned = event.refund_amount
    if _is_refunded_at_once(admission, event):
        if event.paid_share is None:
            return _owe_refund(payment, f"{outcome.state}; refund owed", changes)
        price = payment.price.units
        returned = max(returned, price - math.ceil(price * Fraction(str(event.paid_share))))
    was_refused = admission.owner_refused and outcome.state == "completed"
    if (event.undeliverable or was_refused) and deadline is not None:
        changes |= {"undeliverable": True, "refund_at": deadline}
        # A status reply can deliver the result only if the address is the one obstacle.
        changes["owner_refused"] = not event.undeliverable
        return AdmissionTransition("completed, but the buyer cannot receive the result", changes)
    if amount := min(returned, payment.price.units):
        part = payment.changed(refund_amount=str(amount))
        return _owe_refund(part, f"{outcome.state}; refund of {part.refund} owed", changes)
    return AdmissionTransition(outcome.state, changes)


def _is_refunded_at_once(admission: Admission, event: on.Ended) -> bool:
    if event.never_began:
        return True
    if admission.payment and admission.payment.refund_asked:  # The operator cancelled the task.
        return True
    if admission.terms is None:
        return False
    agreed = admission.terms.executor_spec
    if event.outcome.state == "interrupted":
        return event.stopped and agreed.refund_unresolved_after_secs is not None
    return (event.outcome.state == "failed" or event.given_up) and agreed.refund_on_failure


def _refund_deadline(admission: Admission, now: int) -> int | None:
    """Return the `refund_at` of work that becomes unresolved now, if its terms set a deadline."""
    terms = admission.terms
    secs = terms.executor_spec.refund_unresolved_after_secs if terms else None
    return None if secs is None else min(now + secs * SECOND, NEVER)


def _finish(admission: Admission, outcome: State, now: int) -> AdmissionChanges:
    changes = _NO_DEADLINE | {"phase": Phase.FINISHED, "outcome": outcome, "terms": None}
    kept_secs = admission.terms.offer.reservation_retention_secs if admission.terms else 0
    is_kept_longer = kept_secs > admission.retention_secs
    # An owner that proves nothing can lose its access, and is then refunded for an unread result.
    may_lose_access = admission.origin is not None and admission.origin.trust < Trust.PROVED
    if admission.owner.kind in ("peer", "wallet") and (
        is_kept_longer or (may_lose_access and admission.payment)
    ):
        changes["unread_until"] = min(now + kept_secs * SECOND, NEVER)
    return changes


def _retire(admission: Admission) -> AdmissionChanges:
    return _RETIRED | {"ended_as": admission.outcome.state if admission.outcome else None}


def _credit(admission: Admission, now: int) -> AdmissionChanges:
    """Finish a funding task. Its balance is credited in the same transaction."""
    if admission.payment is None or admission.payment.state != "settled":
        why = "this task has no settled payment to credit; resolve it as failed"
        raise Refused("wrong_state", why)
    outcome = State("completed", result_ref=f"credited {admission.payment.price}")
    return _finish(admission, outcome, now) | {"launched": True}


def _owe_refund(payment: Payment, note: str, changes: AdmissionChanges) -> AdmissionTransition:
    owed = payment.changed(state="refund_owed")
    return AdmissionTransition(note, changes | _NO_DEADLINE | {"payment": owed}, Effect.REFUND)


def _resolve(admission: Admission, outcome: State, now: int) -> AdmissionTransition:
    changes = _NO_DEADLINE | {"restored": False}
    if admission.phase not in (Phase.FINISHED, Phase.RETIRED):  # An outcome is never replaced.
        changes |= _finish(admission, outcome, now)
        if admission.is_funding and outcome.state == "completed":
            changes |= _credit(admission, now)
    # A transfer that was held back because the admission was restored now carries on.
    effect = _effect_for(admission.payment) if admission.restored else None
    text = outcome.result_ref if outcome.error is None else outcome.error
    note, payment = f"operator: resolved as {outcome.state}: {text}", admission.payment
    is_uncredited = admission.service == TOP_UP and not changes.get("launched", admission.launched)
    if is_uncredited and payment and payment.state == "settled" and not admission.restored:
        # This money would otherwise be in no balance and in no earnings.
        return _owe_refund(payment, f"{note}; refund owed", changes)
    return AdmissionTransition(note, changes, effect)


def _explain_refusal(admission: Admission, event: Event) -> str:
    money = admission.payment.state if admission.payment else None
    is_remainder = admission.payment is not None and admission.payment.refund_amount is not None
    if isinstance(event, on.Refund) and money == "refunded" and is_remainder:
        if admission.payment and not admission.payment.refund.units:
            return "this task's refund was ended without being sent, and a payment has one refund"
        return "this task was already refunded what it did not use, and a payment has one refund"
    if isinstance(event, on.Refund) and money != "settled":
        return {
            None: "nothing was paid for this task",
            "settling": "this task's payment is still being settled",
            "refund_owed": "this task's refund is already owed, and is sent until it is confirmed",
            "refunded": "this task was already refunded",
        }[money]
    if isinstance(event, on.Forget) and admission.queue_from is not None:
        return "this task is unresolved; settle it first"
    return f"cannot {type(event).__name__.lower()} a task that is {admission.phase}"


def is_owed_result(admission: Admission) -> bool:
    """Whether the owner has paid for a result that it has not read, and no refund is in sight."""
    payment, outcome = admission.payment, admission.outcome
    if payment is None or payment.state != "settled" or admission.is_funding:
        return False
    if admission.owner_refused or admission.undeliverable or admission.restored:
        return False
    if admission.phase is Phase.FINISHED and outcome is not None:
        return outcome.state == "completed" and admission.unread_until is not None
    return admission.phase is Phase.RUNNING


def awaits_approval(payment: Payment) -> bool:
    """Whether a refund is owed that the wallet will not send unless the operator asks for it."""
    is_held = payment.doubt is not None and not (payment.refund_asked or payment.refund_from)
    return payment.state == "refund_owed" and is_held


def pending_effect(admission: Admission) -> Effect | None:
    """Return the transfer that the admission has asked for and whose outcome is not recorded."""
    return None if admission.restored else _effect_for(admission.payment)


def _effect_for(payment: Payment | None) -> Effect | None:
    if payment is None:
        return None
    return {"settling": Effect.SETTLE, "refund_owed": Effect.REFUND}.get(payment.state)


def is_unfinished(admission: Admission) -> bool:
    """Whether anything but the deletion of its result can still happen to the admission."""
    if admission.phase is Phase.RETIRED:
        return _unresolved_since(admission) is not None
    return not _is_closed(admission)


def _is_closed(admission: Admission) -> bool:
    """Whether the task has ended and its money is accounted for, so that it can be retired."""
    has_ended = admission.phase is Phase.FINISHED or admission.phase in _ENDED_EARLY
    return has_ended and _unresolved_since(admission) is None


def _unresolved_since(admission: Admission) -> int | None:
    """Return when the admission enters the unresolved queue if nothing else happens to it."""
    payment, phase = admission.payment, admission.phase
    money = payment.state if payment else None
    if admission.restored or admission.undeliverable:
        return AT_ONCE
    if payment and payment.overdue_at:
        return payment.overdue_at
    if money == "refund_owed":
        return AT_ONCE
    if money == "settling":
        return admission.updated_at + SETTLING_GRACE_NS
    if phase is Phase.PAID:
        return admission.expires_at
    if (phase is Phase.STRANDED or phase in _ENDED_EARLY) and money != "refunded":
        return AT_ONCE
    return None


def indexed(admission: Admission) -> Admission:
    """Return the admission with `holds_until`, `due_at` and `queue_from` derived afresh."""
    phase, holds_until, due_at = admission.phase, None, None
    if phase is Phase.RUNNING:
        holds_until = NEVER
    elif phase in (Phase.RESERVED, Phase.SETTLING, Phase.PAID):
        holds_until = admission.expires_at
    if phase is Phase.RESERVED or phase in AWAITING_SUBMIT:
        due_at = admission.kept_until
    elif admission.refund_at is not None:
        due_at = admission.refund_at
    elif _is_closed(admission):
        due_at = min(admission.updated_at + admission.retention_secs * SECOND, NEVER)
        due_at = max(due_at, admission.unread_until or 0)
    queue_from = _unresolved_since(admission)
    return replace(admission, holds_until=holds_until, due_at=due_at, queue_from=queue_from)
