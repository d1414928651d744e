"""How prepare and submit are answered, given what is on record. Pure."""

from tallynode.journal.admissions import Admission, Payment, Phase, SlotUsage, Terms
from tallynode.journal.values import SECOND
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

_MAX_ECHOED_QUOTE_ID = 128  # A refusal repeats the id, and must still fit its header.


def reservation(it: Admission, provider: int) -> Reservation:
    return Reservation(
        task_id=it.task_id,
        admission_id=it.admission_id,
        commitment=it.commitment,
        purchase_hash=hashes.purchase_hash(it.admission_id, it.commitment),
        capability=capability(provider, it.service),
        pricing_terms=it.terms.offer.pricing_terms if it.terms else None,
        expires_at=it.expires_at // SECOND,
    )


def _is_barred(it: Admission) -> bool:
    return it.restored or (it.phase not in OPEN and not it.launched)


def prepared_already(it: Admission, brief: Brief, provider: int) -> PrepareReply | None:
    """The answer to a prepare that the record alone decides."""
    if it.phase is Phase.RETIRED:
        return Retired(it.task_id)
    if it.brief != brief:
        return Rejected(reasons.id_reused(it.task_id))
    if _is_barred(it):
        return Reconciliation(it.task_id)
    if it.launched:
        return Existing(it.task_id)
    return None if it.phase is Phase.RESERVED else reservation(it, provider)


def submitted_already(it: Admission, brief: Brief) -> Ack | Schematic | None:
    """The answer to a submit that the record alone decides. No proof is looked at."""
    if it.phase is not Phase.RETIRED and it.brief != brief:
        return Ack.refused(reasons.id_reused(it.task_id))
    if _is_barred(it):
        quote_id = it.payment.quote_id if it.payment else None
        return schematic.refusal("admission_revoked", tool_id(it.service), quote_id)
    if it.phase is Phase.RETIRED:
        if it.price is None:
            return Ack.refused(reasons.retired(it.task_id))
        return schematic.refusal("retired", tool_id(it.service))
    return Ack(it.task_id, True) if it.launched else None


def redeem(it: Admission, proof: Proof, shown: Payment | None) -> Schematic | None:
    """Why `proof` does not pay for this admission. `shown` is the payment that it names.

    A payment belongs to one admission from the start, so redeeming it again changes nothing.
    """
    tool = tool_id(it.service)
    if proof.quote_id is None:
        return schematic.refusal("missing_quote", tool)
    echoed = proof.quote_id[:_MAX_ECHOED_QUOTE_ID]

    def refuse(reason: str, message: str | None = None) -> Schematic:
        return schematic.refusal(reason, tool, echoed, message)

    if proof.signature is None:
        return refuse("binding_required")
    if shown is None:
        if it.payment is None or it.payment.state == "settling":
            return refuse("unknown_quote")
        message = schematic.PAID_BY_ANOTHER_QUOTE
        return schematic.refusal("binding_rejected", tool, it.payment.quote_id, message)
    if len(proof.signature) != SIGNATURE_BYTES:
        return refuse("binding_malformed")
    if not proof.is_signed_by(shown.payer, tool):
        return refuse("binding_rejected")
    if shown.state == "settling":
        return refuse("not_settled")
    if shown.capability.partition("/")[2] != tool:
        return refuse("wrong_tool_binding", schematic.wrong_tool(shown.capability, tool))
    if it.payment is None or it.payment.quote_id != shown.quote_id:
        return refuse("input_binding_mismatch")
    return None


def has_free_slot(terms: Terms, load: SlotUsage) -> bool:
    return load.held < terms.offer.bounds.max_in_flight


def may_reserve(terms: Terms, load: SlotUsage) -> bool:
    limit = terms.executor_spec.max_reservations_per_peer
    return has_free_slot(terms, load) and load.unpaid_by_owner < limit


def holds_slot(it: Admission, now: int) -> bool:
    return it.holds_until is not None and it.holds_until > now
