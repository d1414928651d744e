"""Converts Net's purchase attempts to orders, and carries over Net's spend counters."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from tallynode.journal.orders import Order, OrderPhase, Quoted, Refusal, hold_of
from tallynode.journal.values import NEVER, SECOND, Money, day_of
from tallynode.node.net_import.formats import Attempt, AttemptState, PreparedAttempt, SpendHold
from tallynode.node.net_import.sales import fingerprint
from tallynode.node.net_import.stores import NetStore
from tallynode.node.requester.lifecycle import indexed
from tallynode.wire.a2a.documents import Bounds, Offer, State
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import mock
from tallynode.wire.payments.billing import read_billing
from tallynode.wire.payments.quote import Quote, read_quote
from tallynode.wire.payments.x402 import read_requirements

# Net never records how a submitted task ended. Its providers keep a result for an hour by default,
# so asking about an older task would only put its order in the unresolved queue.
FOLLOWED_FOR_NS = 3600 * SECOND

# The states of an attempt whose payment Net has certainly not sent.
_UNPAID_STATES = ("preparing", "quoted", "awaiting_approval", "refused_unexposed")


def _quoted(attempt: Attempt, prepared: PreparedAttempt, quote: Quote) -> Quoted:
    if (quote.caller, quote.quote_id) != (attempt.key.caller_hex, attempt.quote_id):
        raise Malformed("the stored quote does not match the attempt's quote id and caller")
    required = read_requirements(quote.requirements)
    payload = attempt.payload_bytes
    if payload is None:
        if attempt.state.state not in _UNPAID_STATES:
            raise Malformed(f"the attempt is {attempt.state.state}, but has no `payload_bytes`")
        payload = mock.payload(required, quote.quote_id, bytes.fromhex(quote.caller))
    return Quoted(
        quote_id=quote.quote_id,
        quote=attempt.quote_bytes or b"",
        payload=payload,
        payee=bytes.fromhex(quote.provider),
        price=Money(required.network, required.asset, required.amount),
        expires_at=min(quote.expires_at_ns, NEVER),
        reserved_until=min(prepared.reservation.expires_at * SECOND, NEVER),
    )


def _offer(prepared: PreparedAttempt) -> Offer:
    """Return a placeholder for the offer, of which Net keeps only the hash.

    No brief fits the placeholder's bounds, so the real offer is fetched if a new quote is needed.
    """
    return Offer(
        service_id=prepared.brief.service or "",
        revision=prepared.brief.revision or "",
        pricing_terms=prepared.reservation.pricing_terms,
        bounds=Bounds(0, 0, 0, 0, 0),
        reservation_ttl_secs=0,
        reservation_retention_secs=0,
        retention_secs=0,
    )


def _state_fields(state: AttemptState, age: int) -> dict[str, Any]:
    """Return the fields of an order that correspond to the state of an attempt."""
    match state.state:
        case "paying" | "unknown":
            why = state.last_error or "Net stopped while it was paying"
            return {"phase": OrderPhase.PAYING, "refusal": Refusal("unreachable", why, True)}
        case "refused_exposed":
            return {
                "phase": OrderPhase.AMBIGUOUS,
                "refusal": Refusal("rejected", state.reason, False),
            }
        case "paid":
            return {"phase": OrderPhase.PAID}
        case "paid_unexecutable":
            stored = state.refusal
            refusal = stored and Refusal(stored.reason or "rejected", stored.message, False)
            return {"phase": OrderPhase.UNEXECUTABLE, "refusal": refusal}
        case "submitted":
            phase = OrderPhase.SUBMITTED if age < FOLLOWED_FOR_NS else OrderPhase.CLOSED
            return {"phase": phase, "accepted": True, "state": State("accepted")}
        case "resolved":
            return {"phase": OrderPhase.CLOSED}
    return {"phase": OrderPhase.PREPARED}


def _billing_fields(billing: Any, quote_id: str) -> dict[str, Any]:
    """Accept only a signed billing event for this quote, since an operator can store anything."""
    if isinstance(billing, dict) and isinstance(text := billing.get("billing_event"), str):
        with suppress(Malformed):
            if (event := read_billing(text)).quote_id == quote_id:
                return {"billing_event": text, "transaction": event.transaction}
    return {}


def order_of(
    attempt: Attempt, superseded: bool, holds: Mapping[str, SpendHold], now: int
) -> Order | None:
    """Return None for an attempt that sent no payment and cannot continue. Raises Malformed."""
    state, payment_sent = attempt.state, attempt.state.state not in _UNPAID_STATES
    if not payment_sent and (superseded or state.state not in ("quoted", "awaiting_approval")):
        return None
    if attempt.prepared is None or attempt.quote_bytes is None:
        raise Malformed(f"the attempt is {state.state}, but lacks `prepared` or `quote_bytes`")
    if (brief := attempt.prepared.brief).task_id != attempt.key.task_id:
        raise Malformed("its brief is for another task")
    quote = read_quote(attempt.quote_bytes)
    quoted = _quoted(attempt, attempt.prepared, quote)
    if not payment_sent and quoted.price.network != mock.NETWORK:
        return None
    fields = _state_fields(state, now - attempt.updated_at_ns) | _billing_fields(
        state.billing, quoted.quote_id
    )
    if superseded:
        # The order is kept as evidence of a payment, but a later attempt has its task id.
        name = (
            f"{brief.task_id}#superseded/{attempt.generation.seq}-{attempt.generation.incarnation}"
        )
        brief = replace(brief, task_id=name)
        if fields["phase"] in (OrderPhase.PAYING, OrderPhase.PAID):
            paid = fields["phase"] is OrderPhase.PAID
            fields["phase"] = OrderPhase.UNEXECUTABLE if paid else OrderPhase.AMBIGUOUS
    if payment_sent:
        hold = holds.get(quoted.quote_id)
        fields["spent_on"] = hold.day if hold else day_of(quote.issued_at_ns)
    net_state = f"{state.state} under Net" + (f": {state.outcome}" if state.outcome else "")
    return indexed(
        Order(
            provider=attempt.key.provider_node,
            brief=brief,
            offer=_offer(attempt.prepared),
            quoted=quoted,
            updated_at=attempt.updated_at_ns,
            imported=fingerprint(attempt),
            history=((attempt.updated_at_ns, net_state), (now, "imported")),
            **fields,
        )
    )


def unaccounted(
    policy: NetStore, orders: Iterable[Order], others: Iterable[SpendHold], today: int
) -> list[Money]:
    """Return today's spend that is in no order, such as tool calls and attempts that Net pruned."""
    left: Counter[tuple[str, str]] = Counter()
    for key, location, amount in policy.entries("counters", str):
        parts = re.fullmatch(r"([0-9]{1,19})\|([^|]+)\|(.+)", key)
        if parts is None or not re.fullmatch("[0-9]{1,39}", amount):
            raise location.refusal("is not an amount under a day, a network and an asset")
        if int(parts[1]) == today:
            left[parts[2], parts[3]] = int(amount)
    foreign_holds = [(hold.day, Money(hold.network, hold.asset, hold.amount)) for hold in others]
    for day, price in (*filter(None, map(hold_of, orders)), *foreign_holds):
        if day == today:
            left[price.network, price.asset] -= price.units
    return [Money(network, asset, str(units)) for (network, asset), units in (+left).items()]
