"""Net's purchase attempts as our orders, and its spend counter as ours. Pure."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from tallynode.journal.orders import Order, OrderPhase, Quoted, Refusal, hold_of
from tallynode.journal.values import NEVER, SECOND, Money, day_of
from tallynode.node.net_import.formats import Attempt, AttemptState, Hold, Prepared
from tallynode.node.net_import.sales import fingerprint
from tallynode.node.net_import.stores import Store
from tallynode.node.requester.lifecycle import indexed
from tallynode.wire.a2a.documents import Bounds, Offer, State
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import mock
from tallynode.wire.payments.billing import read_billing
from tallynode.wire.payments.quote import Quote, read_quote
from tallynode.wire.payments.x402 import read_requirements

# Net never records how a submitted task ended. Its providers keep a result for an hour by default,
# so asking after an older one would only put it in the queue as forgotten.
FOLLOWED_FOR_NS = 3600 * SECOND

_UNEXPOSED = ("preparing", "quoted", "awaiting_approval", "refused_unexposed")


def _quoted(it: Attempt, prepared: Prepared, quote: Quote) -> Quoted:
    if (quote.caller, quote.quote_id) != (it.key.caller_hex, it.quote_id):
        raise Malformed("its quote is not the one that it names")
    required = read_requirements(quote.requirements)
    payload = it.payload_bytes
    if payload is None:
        if it.state.state not in _UNEXPOSED:
            raise Malformed(f"it is {it.state.state}, yet has no `payload_bytes`")
        payload = mock.payload(required, quote.quote_id, bytes.fromhex(quote.caller))
    return Quoted(
        quote_id=quote.quote_id,
        quote=it.quote_bytes or b"",
        payload=payload,
        payee=bytes.fromhex(quote.provider),
        price=Money(required.network, required.asset, required.amount),
        expires_at=min(quote.expires_at_ns, NEVER),
        reserved_until=min(prepared.reservation.expires_at * SECOND, NEVER),
    )


def _offer(prepared: Prepared) -> Offer:
    """Net keeps only the offer's hash. No brief fits these bounds, so a new quote looks it up."""
    return Offer(
        service_id=prepared.brief.service or "",
        revision=prepared.brief.revision or "",
        pricing_terms=prepared.reservation.pricing_terms,
        bounds=Bounds(0, 0, 0, 0, 0),
        reservation_ttl_secs=0,
        reservation_retention_secs=0,
        retention_secs=0,
    )


def _standing(state: AttemptState, age: int) -> dict[str, Any]:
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
            said = state.refusal
            refusal = said and Refusal(said.reason or "rejected", said.message, False)
            return {"phase": OrderPhase.UNEXECUTABLE, "refusal": refusal}
        case "submitted":
            phase = OrderPhase.SUBMITTED if age < FOLLOWED_FOR_NS else OrderPhase.CLOSED
            return {"phase": phase, "accepted": True, "state": State("accepted")}
        case "resolved":
            return {"phase": OrderPhase.CLOSED}
    return {"phase": OrderPhase.PREPARED}


def _receipt(billing: Any, quote_id: str) -> dict[str, Any]:
    """An operator may have put anything there, so only a signed event of this quote is taken."""
    if isinstance(billing, dict) and isinstance(text := billing.get("billing_event"), str):
        with suppress(Malformed):
            if (event := read_billing(text)).quote_id == quote_id:
                return {"billing_event": text, "transaction": event.transaction}
    return {}


def order_of(it: Attempt, superseded: bool, holds: Mapping[str, Hold], now: int) -> Order | None:
    """None for an attempt that exposed no money and that cannot go on. Raises Malformed."""
    state, exposed = it.state, it.state.state not in _UNEXPOSED
    if not exposed and (superseded or state.state not in ("quoted", "awaiting_approval")):
        return None
    if it.prepared is None or it.quote_bytes is None:
        raise Malformed(f"it is {state.state}, yet lacks `prepared` or `quote_bytes`")
    if (brief := it.prepared.brief).task_id != it.key.task_id:
        raise Malformed("its brief is for another task")
    quote = read_quote(it.quote_bytes)
    quoted = _quoted(it, it.prepared, quote)
    if not exposed and quoted.price.network != mock.NETWORK:
        return None
    fields = _standing(state, now - it.updated_at_ns) | _receipt(state.billing, quoted.quote_id)
    if superseded:  # Evidence of money that is out. Its task id belongs to a later attempt.
        name = f"{brief.task_id}#superseded/{it.generation.seq}-{it.generation.incarnation}"
        brief = replace(brief, task_id=name)
        if fields["phase"] in (OrderPhase.PAYING, OrderPhase.PAID):
            paid = fields["phase"] is OrderPhase.PAID
            fields["phase"] = OrderPhase.UNEXECUTABLE if paid else OrderPhase.AMBIGUOUS
    if exposed:
        hold = holds.get(quoted.quote_id)
        fields["spent_on"] = hold.day if hold else day_of(quote.issued_at_ns)
    was = f"{state.state} under Net" + (f": {state.outcome}" if state.outcome else "")
    return indexed(
        Order(
            provider=it.key.provider_node,
            brief=brief,
            offer=_offer(it.prepared),
            quoted=quoted,
            updated_at=it.updated_at_ns,
            imported=fingerprint(it),
            history=((it.updated_at_ns, was), (now, "imported")),
            **fields,
        )
    )


def unaccounted(
    policy: Store, orders: Iterable[Order], others: Iterable[Hold], today: int
) -> list[Money]:
    """What Net counted today beyond these orders: tool calls, and attempts that it pruned."""
    left: Counter[tuple[str, str]] = Counter()
    for key, place, amount in policy.entries("counters", str):
        parts = re.fullmatch(r"([0-9]{1,19})\|([^|]+)\|(.+)", key)
        if parts is None or not re.fullmatch("[0-9]{1,39}", amount):
            raise place.refusal("is not an amount under a day, a network and an asset")
        if int(parts[1]) == today:
            left[parts[2], parts[3]] = int(amount)
    theirs = [(it.day, Money(it.network, it.asset, it.amount)) for it in others]
    for day, price in (*filter(None, map(hold_of, orders)), *theirs):
        if day == today:
            left[price.network, price.asset] -= price.units
    return [Money(network, asset, str(units)) for (network, asset), units in (+left).items()]
