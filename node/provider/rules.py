"""How prepare and submit are answered, given what is on record. These functions do no I/O."""

from tallynode.journal.admissions import (
    Admission,
    ExecutorSpec,
    ExternalRun,
    Payment,
    Phase,
    SlotUsage,
    Terms,
)
from tallynode.journal.values import SECOND, Owner
from tallynode.node.provider.lifecycle import OPEN
from tallynode.wire.a2a import hashes, reasons, schematic
from tallynode.wire.a2a.documents import (
    Ack,
    Brief,
    Existing,
    PrepareReply,
    Reconciliation,
    Rejected,
    Reservation,
    Retired,
    capability,
    tool_id,
)
from tallynode.wire.a2a.schematic import Schematic
from tallynode.wire.identity import SIGNATURE_BYTES
from tallynode.wire.payments.proof import Proof

# A refusal repeats the quote id that the requester sent, and must still fit in a header.
_MAX_ECHOED_QUOTE_ID = 128


def reservation(admission: Admission, provider: int) -> Reservation:
    """Return the reply to a prepare that has reserved this admission."""
    return Reservation(
        task_id=admission.task_id,
        admission_id=admission.admission_id,
        commitment=admission.commitment,
        purchase_hash=hashes.purchase_hash(admission.admission_id, admission.commitment),
        capability=capability(provider, admission.service),
        pricing_terms=admission.terms.offer.pricing_terms if admission.terms else None,
        expires_at=admission.expires_at // SECOND,
    )


def _can_never_launch(admission: Admission) -> bool:
    return admission.restored or (admission.phase not in OPEN and not admission.launched)


def prepared_already(admission: Admission, brief: Brief, provider: int) -> PrepareReply | None:
    """Return the reply to a repeated prepare, or None if the task is still only reserved."""
    if admission.phase is Phase.RETIRED:
        return Retired(admission.task_id)
    if admission.brief != brief:
        return Rejected(reasons.id_reused(admission.task_id))
    if _can_never_launch(admission):
        return Reconciliation(admission.task_id)
    if admission.launched:
        return Existing(admission.task_id)
    return None if admission.phase is Phase.RESERVED else reservation(admission, provider)


def submitted_already(admission: Admission, brief: Brief) -> Ack | Schematic | None:
    """Return the reply to a submit if the record decides it, without a look at the proof."""
    if admission.phase is not Phase.RETIRED and admission.brief != brief:
        return Ack.refused(reasons.id_reused(admission.task_id))
    if _can_never_launch(admission):
        quote_id = admission.payment.quote_id if admission.payment else None
        return schematic.refusal("admission_revoked", tool_id(admission.service), quote_id)
    if admission.phase is Phase.RETIRED:
        if admission.price is None:
            return Ack.refused(reasons.retired(admission.task_id))
        return schematic.refusal("retired", tool_id(admission.service))
    return Ack(admission.task_id, True) if admission.launched else None


def proof_refusal(admission: Admission, proof: Proof, named: Payment | None) -> Schematic | None:
    """Return why `proof` does not pay for this admission, or None if it does.

    `named` is the payment whose quote the proof names. A payment belongs to one admission from the
    start, so a proof is never used up, and checking it again changes nothing.
    """
    tool, own = tool_id(admission.service), admission.payment
    if proof.quote_id is None:
        return schematic.refusal("missing_quote", tool)
    echoed = proof.quote_id[:_MAX_ECHOED_QUOTE_ID]

    def refuse(reason: str, message: str | None = None) -> Schematic:
        return schematic.refusal(reason, tool, echoed, message)

    if proof.signature is None:
        return refuse("binding_required")
    if named is None:
        if own is None or own.state == "settling":
            return refuse("unknown_quote")
        message = schematic.PAID_BY_ANOTHER_QUOTE
        return schematic.refusal("binding_rejected", tool, own.quote_id, message)
    if len(proof.signature) != SIGNATURE_BYTES:
        return refuse("binding_malformed")
    if not proof.is_signed_by(named.payer, tool):
        return refuse("binding_rejected")
    if named.state == "settling":
        return refuse("not_settled")
    if named.capability.partition("/")[2] != tool:
        return refuse("wrong_tool_binding", schematic.wrong_tool(named.capability, tool))
    if own is None or own.quote_id != named.quote_id:
        return refuse("input_binding_mismatch")
    return None


def has_free_slot(terms: Terms, usage: SlotUsage) -> bool:
    return usage.held < terms.offer.bounds.max_in_flight


def room_for_owner(terms: Terms, owner: Owner, held: int, unpaid: int) -> int:
    """Return how many more slots one owner may take, given its slots and the unpaid among them."""
    spec = terms.executor_spec
    room = terms.offer.bounds.max_in_flight
    if spec.max_slots_per_peer is not None and owner.kind in ("peer", "wallet"):
        room = spec.max_slots_per_peer - held
    if terms.price is not None:  # A free task can start without a reservation.
        room = min(room, spec.max_reservations_per_peer - unpaid)
    return max(0, room)


def has_room(terms: Terms, owner: Owner, usage: SlotUsage) -> bool:
    room = room_for_owner(terms, owner, usage.held_by_owner, usage.unpaid_by_owner)
    return room > 0 and has_free_slot(terms, usage)


def may_reserve(terms: Terms, owner: Owner, usage: SlotUsage) -> bool:
    limit = terms.executor_spec.max_reservations_per_peer
    return has_room(terms, owner, usage) and usage.unpaid_by_owner < limit


def holds_slot(admission: Admission, now: int) -> bool:
    return admission.holds_until is not None and admission.holds_until > now


def external_run_for(spec: ExecutorSpec, now: int) -> ExternalRun | None:
    """Return what is stored with a claim if the task's work will outlive the daemon."""
    if spec.worker is None or not spec.worker.reattach:
        return None
    return ExternalRun(executor_spec=spec, started_at=now)
